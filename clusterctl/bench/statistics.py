"""Compute a run's figures from its replies: TTFT, inter-token latency (ITL), throughput and cache hits."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from clusterctl.bench.client import TimedReply
from clusterctl.bench.results import LatencySlos, OfferedLoad, RequestRecord, Run, Spread
from clusterctl.bench.workloads import BenchRequest, ceiling_tokens


def summarize(
    load: OfferedLoad, requests: Sequence[BenchRequest], replies: Sequence[TimedReply], objectives: LatencySlos | None
) -> Run:
    start_s = min(reply.sent_s for reply in replies)
    duration_s = max(reply.ended_s for reply in replies) - start_s
    records = [record_of(reply, start_s) for reply in replies]
    served = [record for record in records if record.error is None]
    cached = [record.cached_tokens for record in served if record.cached_tokens is not None]
    return Run(
        load=load,
        duration_s=duration_s,
        requests=len(records),
        failed=len(records) - len(served),
        failures=dict(Counter(record.error for record in records if record.error is not None).most_common()),
        short=sum(
            reply.error is None and not request.text and reply.output_tokens < request.output_tokens
            for request, reply in zip(requests, replies, strict=True)
        ),
        met_share=sum(meets(record, objectives) for record in records) / len(records) if objectives else None,
        requests_per_s=len(served) / duration_s,
        output_tokens_per_s=sum(record.output_tokens for record in served) / duration_s,
        prompt_tokens=sum(record.prompt_tokens for record in served),
        cached_tokens=sum(cached) if cached else None,
        ceiling_tokens=ceiling_tokens(requests),
        ttft_ms=spread(record.ttft_ms for record in served),
        token_ms=spread(record.token_ms for record in served),
        slow_gap_ms=spread(record.slow_gap_ms for record in served),
        gap_ms=spread(gap for reply in replies if reply.error is None for gap in _gaps_ms(reply)),
        latency_ms=spread(record.latency_ms for record in served),
        late_ms=max(reply.late_s for reply in replies) * 1e3,
        records=records,
    )


def record_of(reply: TimedReply, start_s: float) -> RequestRecord:
    """Compute one request's times from the moments at which its tokens came."""
    if reply.error is not None:
        return RequestRecord(reply.sent_s - start_s, reply.prompt_tokens, error=reply.error)
    gaps_ms = sorted(_gaps_ms(reply))
    slowest_ms = gaps_ms[-max(1, len(gaps_ms) // 10) :]
    return RequestRecord(
        sent_s=reply.sent_s - start_s,
        prompt_tokens=reply.prompt_tokens,
        output_tokens=reply.output_tokens,
        cached_tokens=reply.cached_tokens,
        ttft_ms=(reply.token_times_s[0] - reply.sent_s) * 1e3,
        # Some servers put several tokens in one event, so there can be fewer gaps than tokens.
        token_ms=sum(gaps_ms) / max(len(gaps_ms), reply.output_tokens - 1) if gaps_ms else None,
        slow_gap_ms=sum(slowest_ms) / len(slowest_ms) if gaps_ms else None,
        latency_ms=(reply.token_times_s[-1] - reply.sent_s) * 1e3,
    )


def meets(record: RequestRecord, objectives: LatencySlos) -> bool:
    pairs = (
        (record.ttft_ms, objectives.ttft_ms),
        (record.token_ms, objectives.tpot_ms),
        (record.slow_gap_ms, objectives.itl_ms),
    )
    return record.error is None and all(time is None or limit is None or time <= limit for time, limit in pairs)


def spread(values: Iterable[float | None]) -> Spread | None:
    """Summarise the values that are known. Percentiles are by nearest rank, so each is a value that was seen."""
    known = np.fromiter((value for value in values if value is not None), dtype=float)
    if not len(known):
        return None
    return Spread(float(known.mean()), *np.percentile(known, [50, 90, 99, 100], method="inverted_cdf").tolist())


def _gaps_ms(reply: TimedReply) -> list[float]:
    return [(later - earlier) * 1e3 for earlier, later in pairwise(reply.token_times_s)]
