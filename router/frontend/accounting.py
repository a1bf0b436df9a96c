"""Count how a request has ended, judge it by its objectives, and write its line of the log."""

import json
import logging
from dataclasses import dataclass

import msgspec

from llm_engine.spec.errors import OVER_OWN_LIMIT, REFUSALS, ErrorCode
from llm_engine.spec.objectives import Objectives
from router.catalog import Deployment
from router.frontend.progress import Ending, Progress
from router.messages import EMPTY_QUEUE, QueueState
from router.stats.attainment import Latencies, latencies
from router.stats.tenants import TenantMeters
from router.stats.totals import Totals

request_log = logging.getLogger("clusterctl.requests")
DEADLINE_SLACK_S = 0.1
"""gRPC cancels a call at its deadline, before our own timer runs out. A cancel this close to it is a timeout."""


@dataclass
class DeploymentView:
    """What a frontend knows of one deployment by now."""

    deployment: Deployment
    totals: Totals  # of its model
    queue: QueueState = EMPTY_QUEUE


def account_for(progress: Progress, error: ErrorCode | None, view: DeploymentView) -> None:
    """Set the request's ending, and save the totals, so that any frontend shows them by the time that a client asks."""
    totals, key_name = view.totals, progress.request.key_name
    times = latencies(progress.first_token_s, [sample.gaps_s for sample in progress.samples])
    progress.ending = ending = Ending(error, times, _verdict(progress, error, times, view))
    _count(progress, error, totals)
    if ending.met_objectives is not None:
        totals.count_verdict(key_name, ending.met_objectives)
    if key_name:
        _count_for_tenant(progress, ending, totals.tenant(key_name))
    totals.save()
    _log(progress, error)


def _verdict(progress: Progress, error: ErrorCode | None, times: Latencies, view: DeploymentView) -> bool | None:
    """Tell whether it met its objectives, if it has any. An error is a miss, unless the client has caused it."""
    objectives = progress.request.objectives.over(view.queue.objectives)
    timed_out = progress.age_s >= view.deployment.dispatch.timeout_s(progress.request) - DEADLINE_SLACK_S
    if objectives == Objectives() or error in OVER_OWN_LIMIT or (error == "cancelled" and not timed_out):
        return None
    return not error and times.meet(objectives)


def _count(progress: Progress, error: ErrorCode | None, totals: Totals) -> None:
    counters, meters = totals.counters, totals.meters
    if error == "cancelled":
        counters.cancelled += 1
    elif error in REFUSALS:
        counters.refused += 1
        if error not in OVER_OWN_LIMIT:
            meters.shed += 1
    elif error in OVER_OWN_LIMIT:
        meters.rejections[error] += 1
    elif error:
        counters.failed += 1
    else:
        meters.whole.add(progress.age_s)
        for sample in progress.samples:
            meters.finish_reasons[sample.finish_reason or "stop"] += 1
            if sample.gaps_s:
                meters.per_output_token.add(sum(sample.gaps_s) / len(sample.gaps_s))


def _count_for_tenant(progress: Progress, ending: Ending, tenant: TenantMeters) -> None:
    tenant.requests += ending.error not in OVER_OWN_LIMIT
    if progress.admitted:
        tenant.prompt_tokens += progress.input_tokens
    tenant.generated_tokens += progress.delivered_tokens
    tenant.add_latencies(ending.latencies)
    if ending.error in REFUSALS:
        tenant.refusals[ending.error] += 1


def _log(progress: Progress, error: ErrorCode | None) -> None:
    request = progress.request
    line = {
        "id": request.id,
        "label": request.label,
        "key": request.key_name,
        "model": progress.model,
        "error": error,
        "prompt_tokens": len(request.prompt_token_ids),
        "completion_tokens": progress.delivered_tokens,
        "total_ms": round(progress.age_s * 1e3, 1),
        "choices": [
            {"finish_reason": sample.finish_reason, "route": msgspec.to_builtins(route)}
            for sample, route in zip(progress.samples, progress.routes, strict=True)
        ],
    }
    request_log.info("%s", json.dumps(line))
