"""The figures of the last few seconds, for `status` and for autoscaling, and the bottleneck that they show."""

from dataclasses import dataclass
from typing import Literal

WINDOW_S = 10.0
SATURATED = 0.85
CROWDED = 0.7
"""At this decode load, a step takes over three times as long as it does for one stream."""
LONG_BACKLOG_S = 1.0


@dataclass(frozen=True)
class PoolLoad:
    """Means over one pool's workers. Shares are from 0 to 1."""

    workers: int
    busy: float  # the share of the time spent in steps; one stream is enough to make it 1
    load: float  # the same without each step's fixed cost; at 1, larger batches give no more tokens
    full: float  # the share of slots or of KV blocks that is taken now, whichever is larger
    backlog_s: float  # how long the prompts that a worker has been given will take
    streaming: float = 0.0  # the share of its load that streams cause, and not prompts


@dataclass(frozen=True)
class Recent:
    """The figures of the last WINDOW_S, which users see by name. A time is None if nothing was timed."""

    first_token_p90_s: float | None
    token_gap_mean_s: float | None
    fastest_step_s: float | None  # since the cluster started
    queued: int  # requests that wait for room now
    store_leased: float  # the share of the stores that hand-offs hold now
    prefill: PoolLoad
    decode: PoolLoad
    token_gap_slow_s: float | None = None  # the mean of the slowest tenth of the gaps
    met_share: float | None = None  # of the requests that ended, and had objectives


@dataclass(frozen=True)
class Bottleneck:
    """The part that holds the cluster back, if any does."""

    part: Literal["prefill", "decode", "store"] | None
    reason: str


def find_bottleneck(recent: Recent) -> Bottleneck:
    """Name the part that holds the cluster back. The first rule that applies decides."""
    prefill, decode = recent.prefill, recent.decode
    has_backlog = prefill.backlog_s >= LONG_BACKLOG_S
    backlog = f", and each worker has {prefill.backlog_s:.1f} s of prompts ahead" if prefill.backlog_s >= 0.05 else ""
    prompts = Bottleneck("prefill", f"it is {prefill.busy:.0%} busy{backlog}")
    # Prompts that wait for prefill hold their decode slots and store space, so those fill up too: it goes first.
    # Its workers may also be busy with streams for which the decode pool had no room.
    is_prefilling = prefill.load >= 0.5 and (prefill.streaming < 0.5 or has_backlog)
    has_only_prompts = not (decode.workers or prefill.streaming)  # as the one pool of an embedding model does
    if prefill.busy >= max(SATURATED, decode.load) and (is_prefilling or has_only_prompts):
        return prompts
    if recent.queued and prefill.full >= SATURATED > decode.full:  # requests for one token or none fill it
        return Bottleneck("prefill", f"{prefill.full:.0%} of its batch slots or KV blocks are taken")
    if recent.queued and recent.store_leased > decode.full:
        return Bottleneck("store", f"requests wait, and hand-offs hold {recent.store_leased:.0%} of it")
    if decode.full >= SATURATED or (recent.queued and decode.workers):
        reason = f"{decode.full:.0%} of its batch slots or KV blocks are taken, and {recent.queued} wait"
        awaited = "" if decode.full >= SATURATED else " for more of those, or for time within the objectives"
        return Bottleneck("decode", reason + awaited)
    if decode.load >= CROWDED:
        return Bottleneck("decode", f"its batches are large enough to take {decode.load:.0%} of its time")
    if has_backlog:  # A burst shows here before it does in the window's means.
        return prompts
    room = "both pools have room" if decode.workers and prefill.workers else "its workers have room"
    return Bottleneck(None, "requests wait for a worker to start" if recent.queued else room)
