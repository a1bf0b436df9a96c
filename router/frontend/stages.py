"""Divide a sample's time into stages, from its route and the arrival of its tokens.

Routes and tokens come on different links, in either order. So a stage begins at the time that was measured for it, and
not when word of it arrives. All times are in seconds since the request's arrival.
"""

from collections.abc import Iterable
from dataclasses import replace
from math import inf

from router.route import Route
from router.stats.requests import Stage, StageKind

PAUSES = ("migration", "preemption")
MAX_STAGES = 128


class SampleStages:
    """The stages of one sample. The last is under way until `end` is called."""

    def __init__(self, is_resumed: bool) -> None:
        """`is_resumed` says that its client has brought tokens along, so that it needs no first one."""
        self.stages = [Stage("queue", None, 0.0)]
        self._is_resumed = is_resumed
        self._first_token_s = self._last_token_s = self._ended_s = inf
        self._num_tokens = self._num_events = 0

    @property
    def current(self) -> Stage:
        return self.stages[-1]

    def on_token(self, route: Route, now_s: float) -> None:
        """Take note of an output. A pause lasts until the first one from the worker that took the sample over."""
        self._num_tokens += 1
        self._last_token_s = now_s
        if (stage := self.stages[-1]).kind == "decode":
            return
        self._first_token_s = min(self._first_token_s, now_s)
        if stage.kind in PAUSES and stage.worker:
            self._begin("decode", stage.worker, now_s)
        self.on_route(route, now_s)

    def on_route(self, route: Route, now_s: float) -> None:
        """Go through every stage that the route and the tokens show by now."""
        if self.current.kind == "queue" and route.prefill_worker:
            placed_s = min(route.queue_ms / 1e3, self._first_token_s, now_s)
            if self._is_resumed:
                self._begin("migration", route.decode_worker, placed_s, "its client resumed it")
            else:
                self._begin("prefill", route.prefill_worker, placed_s)
        if self.current.kind == "prefill" and self._first_token_s < self._ended_s and route.decode_worker:
            self._begin("handoff" if route.disaggregated else "decode", route.decode_worker, self._first_token_s)
        if (stage := self.current).kind == "handoff" and (route.handoff_ms or self._num_tokens > 1):
            self._begin("decode", stage.worker, min(stage.start_s + route.handoff_ms / 1e3, now_s))
        if self._ended_s == inf:
            self._follow_events(route, now_s)

    def end(self, now_s: float) -> None:
        if self._ended_s == inf:
            self._ended_s = self.current.end_s = max(now_s, self.current.start_s)

    def _follow_events(self, route: Route, now_s: float) -> None:
        for event in route.events[self._num_events :]:
            if event.kind != "recompute" and self.current.kind not in PAUSES:
                # A stream stops with its last token, which for a worker that hangs is long before anyone knows.
                paused_s = min(self._last_token_s, now_s) if self.current.kind != "handoff" else now_s
                self._begin(event.kind, None, paused_s, f"{event.worker}: {event.cause}")
        self._num_events = len(route.events)
        if self.current.kind in PAUSES and (self._num_tokens or self._is_resumed):
            self.current.worker = route.decode_worker
        elif self.current.kind in PAUSES and route.decode_worker:
            self._begin("prefill", route.prefill_worker, now_s)

    def _begin(self, kind: StageKind, worker: str | None, start_s: float, cause: str = "") -> None:
        last = self.current
        start_s = min(max(start_s, last.start_s), self._ended_s)
        self.stages.append(Stage(kind, worker, start_s, last.end_s, cause))
        last.end_s = start_s


def merge_stages(stages: Iterable[Stage]) -> list[Stage]:
    """Return the stages of a request's samples in order. Those of one kind and worker that overlap become one."""
    merged: list[Stage] = []
    latest: dict[tuple[StageKind, str | None], Stage] = {}
    for stage in sorted(stages, key=lambda each: each.start_s):
        end_s = None if stage.end_s is None else round(stage.end_s, 3)
        earlier = latest.get((stage.kind, stage.worker))
        if earlier is None or (earlier.end_s is not None and earlier.end_s < round(stage.start_s, 3)):
            merged.append(replace(stage, start_s=round(stage.start_s, 3), end_s=end_s))
            latest[stage.kind, stage.worker] = merged[-1]
        elif earlier.end_s is not None:
            earlier.end_s = None if end_s is None else max(earlier.end_s, end_s)
    return merged[:MAX_STAGES]
