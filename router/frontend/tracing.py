"""Turn each call that has ended into OpenTelemetry spans. This module is imported only if tracing is on.

The spans are made from times that the frontend takes anyway, so tracing adds nothing to a token. No span holds any
text of a prompt or an answer, nor an error's message, which may quote them.
"""

import asyncio
import threading
import time
from collections.abc import Sequence
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from llm_engine.spec.errors import ErrorCode
from router.frontend.client_call import ClientCall
from router.frontend.progress import Progress
from router.stats.requests import RequestRecord

SERVICE = "clusterctl"
MAX_PROMPTS_TRACED = 16
"""A call may have thousands of inputs, whose stages would overflow the exporter's queue."""
FLUSH_S = 1.0
Attributes = dict[str, Any]


class Tracing:
    """A tracer with the named exporters, each of which sends from a thread of its own and drops what it cannot send."""

    def __init__(self, exporters: Sequence[str]) -> None:
        own = Resource({"service.name": SERVICE, "service.version": version("clusterctl")})
        given = Resource.create()
        if str(given.attributes["service.name"]).startswith("unknown_service"):
            given = given.merge(own)
        self._provider = TracerProvider(resource=own.merge(given), shutdown_on_exit=False)
        for class_path in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(resolve_name(class_path)()))
        self._tracer = self._provider.get_tracer(SERVICE, version("clusterctl"))

    async def close(self) -> None:
        """Send the spans that are left. The SDK would wait half a minute for a dead collector."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, FLUSH_S)

    def export(self, call: ClientCall, error: ErrorCode | None) -> None:
        """Make the span of a call that has just ended, under its client's, with a child for each stage."""
        name = f"{call.operation} {call.model}".strip()
        parent = propagate.extract(call.headers)
        span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, start_time=_ns(call.arrived_at))
        if not span.is_recording():
            return
        prompts = list(call.prompts.values())
        error = error or _error_of(prompts)
        span.set_attributes(_present(_call_attributes(call) | _usage(prompts) | {"error.type": error}))
        if error and error != "cancelled":
            span.set_status(trace.StatusCode.ERROR, error)
        inside, ended_at = trace.set_span_in_context(span, parent), time.time()
        records = [progress.record() for progress in prompts[:MAX_PROMPTS_TRACED]]
        if records:
            self._add_span("prepare", inside, call.arrived_at, records[0].arrived_at, {})
        for record in records:
            self._add_stages(record, inside, ended_at)
        span.end(_ns(ended_at))

    def _add_stages(self, record: RequestRecord, parent: Context, ended_at: float) -> None:
        for stage in record.stages:
            start = record.arrived_at + stage.start_s
            end = ended_at if stage.end_s is None else record.arrived_at + stage.end_s
            attributes = {
                "clusterctl.request.id": record.id,
                "clusterctl.worker": stage.worker,
                "clusterctl.cause": stage.cause or None,
            }
            self._add_span(stage.kind, parent, min(start, ended_at), min(end, ended_at), attributes)

    def _add_span(self, name: str, parent: Context, start: float, end: float, attributes: Attributes) -> None:
        self._tracer.start_span(name, parent, attributes=_present(attributes), start_time=_ns(start)).end(_ns(end))


def _error_of(prompts: list[Progress]) -> ErrorCode | None:
    """Return what ended a call that raised nothing: the error of a stream that had begun, or its client's hang-up."""
    errors: list[ErrorCode | None] = [each.ending.error if each.ending else "cancelled" for each in prompts]
    failures = (error for error in errors if error not in (None, "cancelled"))
    return next(failures, "cancelled" if "cancelled" in errors or not prompts else None)


def _call_attributes(call: ClientCall) -> Attributes:
    return {
        "gen_ai.operation.name": call.operation,
        "gen_ai.provider.name": SERVICE,
        "gen_ai.request.model": call.model or None,
        "gen_ai.response.id": call.id,
        "clusterctl.tenant": call.caller.name,
        "clusterctl.request.label": call.label,
    }


def _usage(prompts: list[Progress]) -> Attributes:
    """Return the attributes of a call whose prompts were submitted. They share their model and their sampling."""
    if not prompts:
        return {}
    request, sampling = prompts[0].request, prompts[0].request.sampling
    routes = [route for each in prompts for route in each.routes]
    attributes: Attributes = {
        "gen_ai.response.model": prompts[0].model,
        "gen_ai.usage.input_tokens": sum(len(each.request.prompt_token_ids) for each in prompts),
        "gen_ai.usage.cache_read.input_tokens": sum(each.routes[0].cached_tokens for each in prompts),
        "clusterctl.prompts": len(prompts),
        "clusterctl.system_fingerprint": routes[0].system_fingerprint,
        "clusterctl.transferred_bytes": sum(route.transferred_bytes for route in routes),
        "clusterctl.recomputed_tokens": sum(route.recomputed_tokens for route in routes),
    }
    if request.pool_from is not None:
        return attributes
    reasons = [sample.finish_reason for each in prompts for sample in each.samples if sample.finish_reason]
    first_token_times_s = [round(each.first_token_s, 3) for each in prompts if each.first_token_s is not None]
    return attributes | {
        "gen_ai.request.max_tokens": sampling.max_tokens,
        "gen_ai.request.temperature": float(sampling.temperature),
        "gen_ai.request.top_p": float(sampling.top_p),
        "gen_ai.request.choice.count": request.n,
        "gen_ai.usage.output_tokens": sum(each.delivered_tokens for each in prompts),
        "gen_ai.response.finish_reasons": reasons or None,
        "gen_ai.response.time_to_first_chunk": min(first_token_times_s, default=None),
    }


def _present(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def _ns(unix_time: float) -> int:
    return int(unix_time * 1e9)
