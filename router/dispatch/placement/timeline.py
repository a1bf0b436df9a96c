"""Play a worker's prompts and streams forward in time, with one more request among them."""

from collections import deque
from heapq import heapify, heappop, heappush
from math import inf
from typing import NamedTuple

from llm_engine.spec.costs import StepCosts
from router.dispatch.placement.load import QueuedPrompt, Streams, WorkerLoad

_NEW = object()  # the owner of the new request's prompt and streams


class Outlook(NamedTuple):
    """What a timeline shows."""

    first_token_s: float  # of the new prompt, from now
    longest_decode_s: float  # the longest step, without prompts and drafts, while the new streams live
    makes_late: bool  # A prompt that was timely would now miss its TTFT.


_Change = tuple[float, int, int, int, bool]
"""A time, and what comes or goes then: rows, context, requests that limit the steps, and whether it is the new one.

A timeline has dozens of these, and named tuples are slow to make.
"""


def play(
    worker: WorkerLoad, costs: StepCosts, slices: range, now_s: float, prompt: QueuedPrompt | None, new: Streams | None
) -> Outlook:
    """Predict how a new prompt, new streams or both would fare, until nothing more is to start.

    A step has as many prompt tokens as fit in the streams' limit, within the bounds of `slices`.
    """
    streams = worker.streams | {_NEW: new} if new else worker.streams
    queue = _queue(worker, prompt)
    changes: list[_Change] = []
    rows = context = limits = awaited = 0
    queued = {owner for owner, _ in queue}
    for owner, each in streams.items():
        if owner in queued:
            continue
        if each.lead_s is None and owner is not _NEW:
            rows, context, limits = rows + each.rows, context + each.context, limits + 1
            if now_s < (ends_s := each.starts_s + each.lasts_s) < inf:  # If it should have ended, its end is unknown.
                changes.append((ends_s, -each.rows, -each.context, -1, False))
        else:
            awaited += 1
            changes += _life(each, max(now_s, each.starts_s), owner is _NEW)
    heapify(changes)

    limit_s = min(worker.limit_s, new.limit_s if new else inf)
    least_s, most_s = slices.start * costs.token_s, slices.stop * costs.token_s
    work_s = costs.prompt_s(queue[0][1].start, queue[0][1].end) if queue else 0.0
    at_s = now_s
    if queue and queue[0][0] is not _NEW:  # Some of the first prompt has been computed since it was last reported.
        at_s -= max(0.0, min(now_s - worker.progress_at_s, work_s))
    first_token_s, longest_decode_s, makes_late, new_rows = 0.0, 0.0, False, 0
    while queue or awaited:
        decode_s = costs.decode_s(rows, context)
        slice_s = max(least_s, min(limit_s - decode_s, most_s)) if limits else most_s
        speed = slice_s / (slice_s + decode_s)
        if queue and not (changes and changes[0][0] < at_s + work_s / speed):
            at_s += work_s / speed
            owner, done = queue.popleft()
            work_s = costs.prompt_s(queue[0][1].start, queue[0][1].end) if queue else 0.0
            makes_late |= done.is_timely and at_s > done.precedence.due_s
            if owner is _NEW:
                first_token_s = at_s - now_s + decode_s  # The last step is rarely full.
                if not new:
                    break
            if staying := streams.get(owner):
                awaited += 1
                for change in _life(staying, at_s, owner is _NEW):
                    heappush(changes, change)
        else:
            change_s, more_rows, more_context, more_limits, is_new = heappop(changes)
            if change_s > at_s:
                work_s -= speed * (change_s - at_s)
                at_s = change_s
            rows, context, limits = rows + more_rows, context + more_context, limits + more_limits
            awaited -= more_rows > 0
            new_rows += more_rows if is_new else 0
            if new_rows:
                longest_decode_s = max(longest_decode_s, costs.decode_s(rows, context))
    return Outlook(first_token_s, longest_decode_s, makes_late)


def _queue(worker: WorkerLoad, new: QueuedPrompt | None) -> deque[tuple[object, QueuedPrompt]]:
    """Return the worker's prompts with their owners, in about the order in which it will compute them."""
    queue = sorted(worker.prompts.items(), key=lambda item: item[1].precedence.order)
    if not new:
        return deque(queue)
    ahead: list[tuple[object, QueuedPrompt]] = []
    passed: list[tuple[object, QueuedPrompt]] = []
    for item in queue:
        if new.precedence.goes_before(item[1].precedence):
            passed.append(item)
        else:
            ahead.append(item)
    return deque([*ahead, (_NEW, new), *passed])


def _life(streams: Streams, starts_s: float, is_new: bool) -> list[_Change]:
    return [
        (starts_s - (streams.lead_s or 0.0), 0, 0, 1, False),
        (starts_s, streams.rows, streams.context, 0, is_new),
        (starts_s + streams.lasts_s, -streams.rows, -streams.context, -1, is_new),
    ]
