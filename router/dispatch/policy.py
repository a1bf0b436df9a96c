"""The routing policy chooses a request's workers. It does no I/O, so it can be replayed without a cluster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from router.settings import DispatchSettings, Role

QUIET_STEPS = 2.0
"""Prompt tokens hardly disturb running streams if they add no more than this many of the fastest steps to one."""
CROWDED_STEPS = 5.0
"""A worker is crowded if its steps take this many times as long as the fastest."""
BACKED_UP_STEPS = 350.0
"""The prefill pool is backed up if a new prompt's TTFT there would be this many of the fastest steps."""
SLICED_SLOWDOWN = 1.5
"""A prompt takes this much longer in slices, beside running streams."""
LEAST_SLICE_TOKENS = 16
TYPICAL_OUTPUT_TOKENS = 64
"""A new stream is expected to share its worker's steps for this many tokens."""
SMOOTHING = 0.2


@dataclass
class Rates:
    """A worker's speeds, measured while it serves. The first guesses only have to be in proportion."""

    token_s: float = 5e-4  # computing one more token in a step
    step_s: float = 1e-2  # a step that decodes one stream, or as few as it has had
    gap_s: float = 0.0  # its recent steps, whatever they held, which is the ITL of its streams
    has_decoded: bool = False
    load_token_s: float = 1e-5  # loading one token's KV from the store

    def observe_step(self, tokens: int, sequences: int, seconds: float) -> None:
        self.gap_s += SMOOTHING * (seconds - self.gap_s)
        if tokens == sequences:
            if sequences == 1 or seconds < self.step_s or not self.has_decoded:
                self.step_s += (SMOOTHING if self.has_decoded else 1) * (seconds - self.step_s)
            self.has_decoded = True
        elif tokens >= sequences + 32:  # in a shorter step, reading the weights hides the tokens' cost
            self.token_s += SMOOTHING * (seconds / tokens - self.token_s)

    def observe_load(self, tokens: int, seconds: float) -> None:
        self.load_token_s += SMOOTHING * (seconds / tokens - self.load_token_s)


@dataclass(eq=False)
class WorkerLoad:
    """What the router has given one worker."""

    role: Role
    bit: int  # its mark in the prefix index
    free_slots: int  # of its batch, which has `max_num_seqs`
    free_blocks: int
    requests: int = 0
    streams: int = 0  # samples that decode here, or soon will
    queued_tokens: int = 0  # prompt tokens that it has yet to compute
    last_chosen: int = 0  # counts up over all the workers
    rates: Rates = field(default_factory=Rates)
    total_blocks: int = 0  # the size of its own pool, where that is known
    cpu_host: str | None = None  # Workers that compute on the same host's CPU lend each other its cores.


class Demand(NamedTuple):
    """What one request needs, and where its prefix is cached."""

    tokens: int
    streams: int  # the samples to decode; 0 if the request ends with its prefill
    blocks: int
    cached: dict[int, int]  # tokens, by worker's bit
    stored: int  # tokens that the store has
    obstacle: str | None = None  # why its KV cannot be handed off

    @property
    def slots(self) -> int:
        """Return the batch slots that it takes where it decodes or, if it has no stream, where it is prefilled."""
        return max(1, self.streams)


W = TypeVar("W", bound=WorkerLoad)


@dataclass(frozen=True)
class Placement(Generic[W]):
    """The two workers of a request, which may be the same, and the reason that users see."""

    prefill: W
    decode: W
    reason: str


class RoutingPolicy:
    """The choice of whether to disaggregate a request, and of the workers that serve it."""

    def __init__(self, settings: DispatchSettings, token_budget: int, block_size: int) -> None:
        self._settings, self._token_budget, self._block_size = settings, token_budget, block_size
        self.objectives = settings.objectives

    def place(self, workers: Sequence[W], demand: Demand) -> Placement[W] | None:
        """Choose a prefill worker and a decode worker, or return None if the request must wait for room."""
        prefills = [worker for worker in workers if worker.role == "prefill"]
        decodes = [worker for worker in workers if worker.role == "decode"]
        if self._settings.disaggregate == "never":
            return self._colocate(workers, demand, "disaggregation is off")
        if not prefills or not decodes:
            return self._colocate(workers, demand, f"the {'decode' if prefills else 'prefill'} pool is empty")
        if demand.obstacle:
            return self._colocate(decodes, demand, demand.obstacle)

        with_room = [worker for worker in decodes if self._has_room(worker, demand)]
        reason = "disaggregation is always on"
        if self._settings.disaggregate == "auto":
            if placement := self._keep_together(prefills, decodes, demand):
                return placement
            reason = "its uncached part is too long to compute on a decode worker"
        if not demand.streams:  # it needs nothing of a decode worker, so the prefill pool's room must bound it
            prefills, with_room = [worker for worker in prefills if self._has_room(worker, demand)], decodes
        if not prefills or not with_room:
            return None
        # Any other prompt holds a prefill worker's blocks only while it is computed, so there is always room in turn.
        prefill = self._best(prefills, lambda worker: self._first_token_s(worker, demand))
        return Placement(prefill, self._best(with_room, lambda worker: self._decode_s(worker, demand)), reason)

    def place_migration(self, workers: Sequence[W], demand: Demand) -> W | None:
        """Choose a worker for a stream that has lost its own. It was admitted once, so it does not wait for room."""
        pool = [w for w in workers if w.role == "decode" or self._settings.disaggregate == "never"] or workers
        candidates = [worker for worker in pool if self._has_room(worker, demand)] or pool
        return self._best(candidates, lambda worker: self._colocated_s(worker, demand)) if candidates else None

    def prompt_slice(self, worker: WorkerLoad, workers: Sequence[WorkerLoad]) -> int | None:
        """Return how many prompt tokens the worker may compute in a step that also decodes, if that is limited."""
        roles = {each.role for each in workers}
        if self._settings.disaggregate != "auto" or len(roles) < 2:
            return None
        step_s = min(each.rates.step_s for each in workers if each.role == "decode")
        return max(LEAST_SLICE_TOKENS, round(QUIET_STEPS * step_s / worker.rates.token_s))

    def uncached_tokens(self, worker: WorkerLoad, demand: Demand) -> int:
        """Return how many tokens the worker would have to compute. The last one always is computed."""
        return max(1, demand.tokens - max(demand.cached.get(worker.bit, 0), demand.stored))

    def new_blocks(self, worker: WorkerLoad, demand: Demand) -> int:
        """Return how many KV blocks the request would take beyond those that the worker caches for it."""
        return demand.blocks - demand.cached.get(worker.bit, 0) // self._block_size

    def _keep_together(self, prefills: Sequence[W], decodes: Sequence[W], demand: Demand) -> Placement[W] | None:
        """Colocate a request for `auto`, if its prompt is short or if one pool has time that the other lacks."""
        step_s = min(worker.rates.step_s for worker in decodes)
        uncrowded = [w for w in decodes if self._has_room(w, demand) and not self._crowded(w, step_s)]
        if quiet := [worker for worker in uncrowded if self._undisturbed(worker, demand, step_s)]:
            return self._colocate(quiet, demand, "its uncached part disturbs no running stream")
        if (host := prefills[0].cpu_host) and all(worker.cpu_host == host for worker in (*prefills, *decodes)):
            return None  # An idle pool lends its cores to the other already.
        wait_s = min(self._first_token_s(worker, demand) for worker in prefills)
        sooner = [worker for worker in uncrowded if SLICED_SLOWDOWN * self._first_token_s(worker, demand) < wait_s]
        if wait_s > BACKED_UP_STEPS * step_s and sooner:
            return self._colocate(sooner, demand, "the prefill pool is backed up")
        if demand.streams and all(self._crowded(worker, step_s) for worker in decodes):
            streams, gap_s = min(w.streams for w in decodes), min(w.rates.gap_s for w in decodes)
            roomier = [w for w in prefills if w.streams < streams and (not w.streams or w.rates.gap_s < gap_s)]
            if idle := [worker for worker in roomier if worker.queued_tokens <= self._token_budget]:
                return self._colocate(idle, demand, "the decode pool is crowded")
        return None

    def _crowded(self, worker: WorkerLoad, step_s: float) -> bool:
        return worker.streams > 0 and worker.rates.gap_s > CROWDED_STEPS * step_s

    def _colocate(self, workers: Sequence[W], demand: Demand, reason: str) -> Placement[W] | None:
        """Choose one worker for both jobs."""
        if not (with_room := [worker for worker in workers if self._has_room(worker, demand)]):
            return None
        worker = self._best(with_room, lambda worker: self._colocated_s(worker, demand))
        return Placement(worker, worker, reason)

    def _best(self, workers: Sequence[W], expected_s: Callable[[W], float]) -> W:
        """Choose among workers as `--routing` says."""
        match self._settings.routing:
            case "round-robin":
                return min(workers, key=lambda worker: worker.last_chosen)
            case "least-loaded":
                return min(workers, key=lambda worker: (worker.queued_tokens + worker.streams, worker.last_chosen))
        return min(workers, key=lambda worker: (expected_s(worker), -worker.free_blocks, worker.last_chosen))

    def _has_room(self, worker: WorkerLoad, demand: Demand) -> bool:
        """Tell whether the request fits. An idle worker takes any, so that one with many samples can run at all."""
        fits = demand.slots <= worker.free_slots and self.new_blocks(worker, demand) <= worker.free_blocks
        return fits or not worker.requests

    def _undisturbed(self, worker: WorkerLoad, demand: Demand, step_s: float) -> bool:
        """Tell whether a decode worker can prefill the prompt with no marked pause in its streams."""
        tokens = worker.queued_tokens + self.uncached_tokens(worker, demand)
        if not worker.streams:
            return tokens <= self._token_budget  # a longer one would hold up the streams that come next
        return tokens * worker.rates.token_s <= QUIET_STEPS * step_s

    def _first_token_s(self, worker: WorkerLoad, demand: Demand) -> float:
        """Estimate the time to first token (TTFT) on a worker."""
        loaded = max(0, demand.stored - demand.cached.get(worker.bit, 0))
        computed = worker.queued_tokens + self.uncached_tokens(worker, demand)
        return computed * worker.rates.token_s + loaded * worker.rates.load_token_s

    def _decode_s(self, worker: WorkerLoad, demand: Demand) -> float:
        """Estimate the time that loading the KV, and sharing the worker's steps, would add."""
        loaded = demand.tokens - demand.cached.get(worker.bit, 0)
        queued_s = worker.queued_tokens * worker.rates.token_s
        return loaded * worker.rates.load_token_s + self._crowding_s(worker) + queued_s

    def _colocated_s(self, worker: WorkerLoad, demand: Demand) -> float:
        return self._first_token_s(worker, demand) + self._crowding_s(worker)

    def _crowding_s(self, worker: WorkerLoad) -> float:
        """Estimate the time that the worker's other streams would add to an answer."""
        return TYPICAL_OUTPUT_TOKENS * worker.streams * worker.rates.token_s
