"""How far a request has come, and how long each part took, as its frontend has seen it."""

import asyncio
import time
from array import array
from dataclasses import dataclass, field
from itertools import groupby

from llm_engine.spec.errors import ErrorCode
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import FinishReason, Output
from router.frontend.stages import SampleStages, merge_stages
from router.route import Route
from router.stats.attainment import Latencies
from router.stats.requests import RequestRecord, State


@dataclass(slots=True)
class SampleProgress:
    """The times of one of the request's answers."""

    stages: SampleStages
    finish_reason: FinishReason | None = None
    last_token_s: float | None = None
    gaps_s: "array[float]" = field(default_factory=lambda: array("d"))


@dataclass(frozen=True)
class Ending:
    """How a request ended, once that is counted."""

    error: ErrorCode | None
    latencies: Latencies
    met_objectives: bool | None  # None if it was not judged


class Progress:
    """One request's measurements. Times are in seconds since its arrival."""

    def __init__(self, request: EngineRequest, model: str, resumed_tokens: list[int]) -> None:
        """`resumed_tokens` has, for each sample, how many tokens its client has brought along."""
        self.request, self.model = request, model
        self.routes = [Route() for _ in resumed_tokens]
        self.samples = [SampleProgress(SampleStages(is_resumed=count > 0)) for count in resumed_tokens]
        self.input_tokens = len(request.prompt_token_ids) + sum(resumed_tokens)
        self.delivered_tokens = 0
        self.first_token_s: float | None = None
        self.ending: Ending | None = None
        self._clock = asyncio.get_running_loop().time
        self._arrived_at, self._arrived_at_unix = self._clock(), time.time()
        self._ended_at: float | None = None

    @property
    def age_s(self) -> float:
        """The time until now, or until its end."""
        return (self._clock() if self._ended_at is None else self._ended_at) - self._arrived_at

    @property
    def admitted(self) -> bool:
        """Whether it has ever been given a worker."""
        return any(route.prefill_worker for route in self.routes)

    @property
    def is_complete(self) -> bool:
        """Whether every sample has its last token."""
        return all(sample.finish_reason for sample in self.samples)

    @property
    def state(self) -> State:
        if not self.ending:
            has_worker = any(sample.stages.current.worker and not sample.finish_reason for sample in self.samples)
            return "running" if has_worker or self.is_complete else "queued"
        if not self.ending.error:
            return "finished"
        return "cancelled" if self.ending.error == "cancelled" else "failed"

    def follow_routes(self) -> None:
        now_s = self.age_s
        for sample, route in zip(self.samples, self.routes, strict=True):
            sample.stages.on_route(route, now_s)

    def add_output(self, output: Output) -> float | None:
        """Time a sample's next output, and return the gap since its last token. An embedding is an output too."""
        now_s, sample, gap_s = self._clock() - self._arrived_at, self.samples[output.sample], None
        if self.first_token_s is None:
            self.first_token_s = now_s
        if output.token and sample.last_token_s is not None:
            sample.gaps_s.append(gap_s := now_s - sample.last_token_s)
        sample.last_token_s = now_s
        if output.finish_reason:
            sample.stages.end(now_s)
        sample.stages.on_token(self.routes[output.sample], now_s)
        return gap_s

    def finish(self, index: int, reason: FinishReason) -> None:
        self.samples[index].finish_reason = reason
        self.samples[index].stages.end(self.age_s)

    def end(self) -> None:
        """Stop the clock. A route gets the time so far of the queue or the prefill, if it has ended in either."""
        self._ended_at = self._clock()
        elapsed_ms = self.age_s * 1e3
        for sample, route in zip(self.samples, self.routes, strict=True):
            sample.stages.end(self.age_s)
            if sample.finish_reason:
                continue
            if not route.prefill_worker:
                route.queue_ms = round(elapsed_ms, 1)
            elif sample.stages.current.kind == "prefill" and not route.prefill_ms:
                route.prefill_ms = round(elapsed_ms - route.queue_ms, 1)

    def record(self) -> RequestRecord:
        request, ending = self.request, self.ending
        stages = merge_stages(stage for sample in self.samples for stage in sample.stages.stages)
        times = ending.latencies if ending else Latencies(self.first_token_s, None, None)
        ttft_s, tpot_s, itl_s = (None if time_s is None else round(time_s, 4) for time_s in times)
        return RequestRecord(
            id=request.id,
            label=request.label,
            tenant=request.tenant,
            model=self.model,
            state=self.state,
            error=ending.error if ending else None,
            workers=[worker for worker, _ in groupby(stage.worker for stage in stages if stage.worker)],
            prompt_tokens=len(request.prompt_token_ids),
            cached_tokens=self.routes[0].cached_tokens,
            output_tokens=self.delivered_tokens,
            arrived_at=self._arrived_at_unix,
            age_s=round(self.age_s, 3),
            ttft_s=ttft_s,
            tpot_s=tpot_s,
            itl_s=itl_s,
            met_objectives=ending.met_objectives if ending else None,
            stages=stages,
        )
