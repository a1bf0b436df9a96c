"""A frontend keeps one record for each call, so that it is counted and logged once, under its caller's name."""

import asyncio
import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

from llm_engine.spec.errors import REFUSALS, ErrorCode, RequestError
from llm_engine.spec.objectives import Objectives
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.request_ids import new_id
from llm_engine.text.limits import MAX_LABEL_CHARS
from router.frontend.access import Caller
from router.frontend.accounting import request_log
from router.frontend.body_budget import BodyShare
from router.frontend.llm_d_headers import read_headers
from router.frontend.progress import Progress
from router.frontend.router_client import RouterClient

# What follows one of our names may be a key of the client's own.
_OUR_PARAMETER = re.compile(r"x-llm-d-[a-z-]{1,40}$|[a-z_]{1,40}(\[\d{1,9}\])?")
OperationName = Literal["chat", "text_completion", "embeddings", "rerank"]  # as OpenTelemetry names them
ExportTrace = Callable[["ClientCall", ErrorCode | None], None]


class ClientCall:
    """One HTTP or gRPC request. `label` is the client's own id for it."""

    def __init__(self, label: str | None, share: BodyShare) -> None:
        self.id, self.arrived_at = new_id(), time.time()
        self.label = label[:MAX_LABEL_CHARS] if label else None
        self.share = share  # The images that are fetched for it count as a part of its body.
        self.caller = Caller()  # It is known once the key has been checked.
        self.deployment_id: str | None = None  # This and the model's name are known once that has been found.
        self.model = ""
        self.operation: OperationName | None = None  # Only a call that runs the model has one, and these headers.
        self.headers: dict[str, str] = {}
        self.prompts: dict[str, Progress] = {}  # by request id. Once it has any, they count and log how it ends.
        self.fairness_id = ""
        self._objectives = Objectives()

    def begin(self, operation: OperationName, headers: Sequence[tuple[str, str]]) -> None:
        """Take the headers of a call that runs the model. Only such a call is judged by objectives, and traced."""
        self.operation, self.headers = operation, dict(headers)
        self._objectives, self.fairness_id = read_headers(headers)

    def check_room(self, router: RouterClient, priority: int | None = None) -> None:
        """Refuse what the router would, so that a frontend need not read or tokenize a request in vain."""
        bounded = None if priority is None else self._priority(priority, router)
        router.check_room(self.caller.tenant, self.fairness_id, bounded, self.deployment_id)

    def _priority(self, asked: int, router: RouterClient) -> int:
        """Return the priority that a request gets, which is no more urgent than its tenant's `min-priority`."""
        bound = router.catalog.tenant(self.caller.tenant).min_priority
        return asked if bound is None else max(asked, bound)

    def own(self, requests: Sequence[EngineRequest], cache_tenant: str, router: RouterClient) -> list[EngineRequest]:
        """Name the requests after this call, and give them its deployment, its tenant and its headers."""
        call_tokens = sum(len(request.prompt_token_ids) for request in requests)
        is_alone = len(requests) == 1
        return [
            replace(
                request,
                id=self.id if is_alone else f"{self.id}-{place}",
                call_id="" if is_alone else self.id,
                call_tokens=0 if is_alone else call_tokens,
                label=self.label,
                key_name=self.caller.name,
                cache_tenant=cache_tenant,
                tenant=self.caller.tenant,
                fairness_id=self.fairness_id,
                objectives=self._objectives,
                priority=self._priority(request.priority, router),
                deployment=self.deployment_id or "",
            )
            for place, request in enumerate(requests)
        ]

    @contextmanager
    def recording(self, router: RouterClient, export_trace: ExportTrace | None) -> Iterator[None]:
        """Record an error that comes before the call is submitted, and export the call's trace as it ends."""
        code: ErrorCode | None = "internal_error"
        try:
            yield
            code = None
        except asyncio.CancelledError:
            code = "cancelled"
            raise
        except RequestError as error:
            code = error.code
            if not self.prompts:
                self.record_rejection(error, router)
            raise
        finally:
            if export_trace and self.operation:
                export_trace(self, code)

    def record_rejection(self, error: RequestError, router: RouterClient) -> None:
        """Count and log an error. Its message may quote the prompt, so that is left out."""
        view = router.view(self.deployment_id)
        totals = view.totals
        totals.meters.rejections[error.code] += 1
        if error.code in REFUSALS:
            if self.caller.name:
                totals.tenant(self.caller.name).refusals[error.code] += 1
            if self.operation and self._objectives.over(view.queue.objectives) != Objectives():
                totals.count_verdict(self.caller.name, met=False)
        totals.save()
        param = _OUR_PARAMETER.match(error.param or "")
        model = None if self.deployment_id is None else view.deployment.name
        line = {"id": self.id, "label": self.label, "key": self.caller.name, "model": model, "error": error.code}
        request_log.info("%s", json.dumps(line | {"param": param and param[0]}))
