"""A dispatcher serves one deployment: it gets requests from the router, and workers from the supervisor."""

import asyncio
import secrets
from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol

from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from router.catalog import Deployment
from router.dispatch.admission import AdmissionQueue
from router.dispatch.context import DispatchContext, SharedParts
from router.dispatch.images import ImageSupply
from router.dispatch.lifecycle import RequestLifecycle
from router.dispatch.placement.policy import RoutingPolicy
from router.dispatch.seats import Seating
from router.dispatch.state import ConnectedFrontend, RequestState
from router.dispatch.tenants.shares import Tenants
from router.dispatch.window import Window
from router.dispatch.worker import AttachedWorker
from router.dispatch.worker_registry import WorkerRegistry
from router.messages import QueueState, RequestFailed, Submit, ToFrontend
from router.settings import Role
from router.stats.recent import Recent, find_bottleneck
from router.stats.requests import num_held_back
from router.stats.status import ObjectivesStatus, Status
from router.stats.totals import Totals, TotalsBoard
from worker_link import messages as m
from worker_link.rpc import CallError
from worker_link.stream import Link

WAKE_RETRY_S = 0.5
RESUME_WAIT_S = 20.0
"""The clients of a frontend that has died try to resume their streams for this long."""
TRIAL_TOKENS = 8


class Supervisor(Protocol):
    """What a dispatcher asks of the process that owns the workers."""

    def replace_worker(self, worker_id: str, cause: str) -> None: ...

    async def wake(self, deployment_id: str) -> None:
        """Start a sleeping deployment's workers, if there is room for them now. Raise CallError if they fail."""


class Dispatcher:
    """The owner of one deployment's queue and workers. It starts a `RequestLifecycle` for each submission."""

    def __init__(self, deployment: Deployment, shared: SharedParts, totals: Totals, supervisor: Supervisor) -> None:
        config, settings = deployment.config, deployment.dispatch
        self.deployment, self._shared, self._supervisor = deployment, shared, supervisor
        admission = AdmissionQueue(settings, shared.announce)
        callbacks = self._on_worker_lost, self.on_change, admission.retry_after_report, self._on_step
        self.registry = WorkerRegistry(config, shared.tiers, settings.worker_timeout_s, shared.tasks, *callbacks)
        policy = RoutingPolicy(settings, config.token_budget, config.layout.block_size)
        seating = Seating(config.layout, admission.retry)
        images = ImageSupply(config, self.registry, shared.tiers, totals.meters, admission.retry)
        parts = self.registry, shared.tiers, admission, seating, Tenants(shared.limits), policy, totals, images
        self.context = DispatchContext(config, settings, *parts)
        self._window = Window(totals.meters, config.max_num_seqs, config.num_blocks)
        self._keep_adapters = m.KeepAdapters([])
        self._states: dict[RequestState, None] = {}
        self._is_asleep = deployment.is_asleep
        self._waking: asyncio.Task[None] | None = None
        self._clock = asyncio.get_running_loop().time
        self._used_until_s = self._clock()

    @property
    def ready(self) -> bool:
        """Whether it takes new requests, which a sleeping deployment does too."""
        return self.deployment.is_current and (self._is_asleep or bool(self.registry.workers))

    @property
    def queue_state(self) -> QueueState:
        return QueueState(self.context.admission.refusals, self.context.policy.objectives)

    @property
    def num_waiting(self) -> int:
        """The requests in its queue, and the inputs that their calls have yet to submit."""
        held_back = num_held_back(state.request for state in self._states) if self.context.config.pooling else 0
        return len(self.context.admission) + held_back

    @property
    def idle_s(self) -> float | None:
        """For how long it has had no request, or None if it has one or expects one."""
        idle_s = self._clock() - self._used_until_s
        return None if self._states or idle_s < 0 else idle_s

    def follow(self, deployment: Deployment) -> None:
        """Take a later record of the deployment, whose settings, adapters or state may have changed."""
        context, config = self.context, self.context.config
        self.deployment, self._is_asleep = deployment, deployment.is_asleep
        if deployment.dispatch != context.settings:
            context.settings = context.admission.settings = deployment.dispatch
            context.policy = RoutingPolicy(deployment.dispatch, config.token_budget, config.layout.block_size)
        served_ids = [adapter.id for adapter in deployment.config.all_adapters]
        keep_adapters = m.KeepAdapters([*served_ids, *deployment.unnamed_adapter_ids])
        if keep_adapters != self._keep_adapters:
            self._keep_adapters = keep_adapters
            for worker in self.registry.workers.values():
                worker.send(keep_adapters)
        context.tenants.follow_settings()
        context.policy.update(self.registry.ready, self._clock())
        context.admission.reconsider()

    def close(self, error: RequestError) -> None:
        """End every request with this error, and let go of the workers."""
        self._end_requests(error)
        for worker_id in list(self.registry.workers):
            self.registry.remove(worker_id, "its deployment has ended")

    def launch(self, submit: Submit, frontend: ConnectedFrontend) -> RequestState:
        """Start a request, or start it again from what its frontend has. Raises RequestError if it is refused."""
        state = frontend.requests.get(submit.earlier.ticket) if submit.earlier else None
        if not state:
            request, now_s = submit.request, self._clock()
            if not submit.earlier:
                self.context.tenants.get(request.tenant, now_s).limits.check(request, submit.input_tokens, now_s)
                self.context.admission.check_room(request)
            if request.cache_tenant:
                request = replace(request, shared_tokens=self._shared.shared_tokens(request))
            state = RequestState(request, submit, frontend, self.context, self._on_end)
        return self._start(state, submit)

    async def compute(self, request: EngineRequest, is_counted: bool = True) -> RequestState:
        """Run a request of the cluster's own, whose tokens go nowhere. Raise RequestError if it fails."""
        context = self.context if is_counted else replace(self.context, totals=Totals("", TotalsBoard()))
        request = replace(request, deployment=self.deployment.id)
        received: list[ToFrontend] = []
        submit = Submit(0, request, [[]], [])
        context.admission.check_room(request)
        state = RequestState(request, submit, ConnectedFrontend(received.append), context, self._on_end)
        context.totals.counters.requests += 1
        await self._start(state, submit).ended.wait()
        if received and isinstance(failed := received[-1], RequestFailed):
            raise RequestError(failed.code, failed.message)
        return state

    async def try_out(self) -> None:
        """Raise RequestError unless the model answers a short prompt with finite numbers."""
        config = self.context.config
        prompt = list(range(min(TRIAL_TOKENS, config.max_model_len - 1)))
        request = EngineRequest(f"trial-{secrets.token_hex(8)}", prompt, Sampling(1, temperature=0.0))
        if config.pooling:
            request = replace(request, sampling=Sampling(0), pool_from=0)
        await self.compute(
            replace(request, adapter=self.deployment.adapter_ids[self.deployment.name]), is_counted=False
        )

    async def idle(self) -> None:
        """Wait until no request is under way."""
        while self._states:
            await next(iter(self._states)).ended.wait()

    def expect_resumes(self) -> None:
        """Count as in use for as long as the clients of a dead frontend may come back."""
        self._used_until_s = self._clock() + RESUME_WAIT_S

    def sleep(self, after_idle_s: float) -> bool:
        """Let go of all the workers, if no request has come for so long. Return whether it has."""
        if self.idle_s is None or self.idle_s < after_idle_s:
            return False
        self._is_asleep = True
        for worker_id in [*self.registry.workers, *self.registry.absent]:
            self.retire(worker_id)
        return True

    def attach(
        self,
        worker_id: str,
        role: Role,
        link: Link[m.ToRouter, m.ToWorker],
        address: tuple[str, int],
        unreachable: Iterable[int] = (),
    ) -> None:
        """Start to use a worker. `unreachable` holds the indexes of the stores that its host lacks."""
        if not self.registry.workers:
            self._mark_used()
        self.registry.add(worker_id, role, link, unreachable, address)
        self.registry.workers[worker_id].send(self._keep_adapters)

    def detach(self, worker_id: str, cause: str) -> None:
        """Stop using a worker at once. Its streams migrate."""
        if worker_id in self.registry.workers:  # The supervisor has noticed its loss first.
            self.context.totals.meters.lost_processes["worker"] += 1
        self.registry.detach(worker_id, cause)

    async def drain(self, worker_id: str) -> None:
        """Move a worker's streams away, and detach it. With nowhere to go, they finish where they are."""
        worker = self._serving(worker_id)
        worker.draining = True
        worker.migrate_streams()
        if worker.remotes:
            await worker.emptied.wait()
        if not worker.lost:
            self.registry.remove(worker_id, "it was drained")

    def retire(self, worker_id: str) -> None:
        """Forget a worker that is gone for good, so that its absence is no fault."""
        self.registry.remove(worker_id, "it was retired", is_missed=False)
        self.registry.absent.discard(worker_id)
        self.on_change()

    def reassign(self, worker_id: str, new_id: str, role: Role) -> None:
        """Put a worker in the other pool, under a name that says so. Its streams move if prompts will come."""
        worker = self._serving(worker_id)
        worker.id, worker.role, worker.works_as = new_id, role, role
        self.registry.workers[new_id] = self.registry.workers.pop(worker_id)
        if role == "prefill" and any(other.role == "decode" for other in self.registry.ready):
            worker.migrate_streams()
        self.on_change()

    def status(self) -> Status:
        context, recent = self.context, self.recent()
        counters, meters = context.totals.whole()
        policy, given = context.policy, context.settings.objectives
        in_force = (
            replace(policy.objectives, itl_s=given.itl_s) if self.deployment.config.pooling else policy.objectives
        )
        return Status(
            [worker.status() for worker in self.registry.workers.values()],
            [tier.status(meters.hit_tokens[tier.index], counters.prompt_tokens) for tier in context.tiers],
            counters,
            len(context.admission),
            recent,
            find_bottleneck(recent),
            ObjectivesStatus.of(in_force, given, meters.verdicts, policy.lone_step_s),
            self._is_asleep,
        )

    def queued_of(self, tenant: str) -> int:
        share = self.context.tenants.active.get(tenant)
        return share.num_waiting if share else 0

    def recent(self) -> Recent:
        """Return the figures of the last few seconds."""
        ledgers = [tier.ledger for tier in self.context.tiers]
        leased = max((ledger.leased_bytes / ledger.capacity_bytes for ledger in ledgers), default=0.0)
        return self._window.read(self.registry.ready, len(self.context.admission), leased)

    def tick(self) -> None:
        """Move the window of recent figures on. Call this every TICK_S."""
        if self._is_asleep and not self._states:
            self._window.clear()
        else:
            self._window.tick(self._clock(), self.context.totals.whole()[1])
            self.on_change()

    def on_change(self) -> None:
        """React to a worker or a store that has come or gone, or to the time that has passed."""
        self.context.policy.update(self.registry.ready, self._clock())
        self.context.admission.retry()
        self._wake_if_needed()
        self._shared.announce()

    def _start(self, state: RequestState, submit: Submit) -> RequestState:
        self._states[state] = None
        lifecycle = RequestLifecycle(state, submit)
        state.take_submission(submit)
        state.spawn(lifecycle.run())
        self._wake_if_needed()
        return state

    def _on_end(self, state: RequestState) -> None:
        del self._states[state]
        self._mark_used()

    def _mark_used(self) -> None:
        self._used_until_s = max(self._used_until_s, self._clock())

    def _end_requests(self, error: RequestError) -> None:
        for state in list(self._states):
            state.end(error)

    def _wake_if_needed(self) -> None:
        if self._is_asleep and self._states and (not self._waking or self._waking.done()):
            self._waking = self._shared.tasks.start("wake a model", self._wake)

    async def _wake(self) -> None:
        """Ask for workers for as long as requests wait, since the memory may be another model's for a while."""
        while self._is_asleep and self._states:
            try:
                await self._supervisor.wake(self.deployment.id)
            except CallError:
                message = f"the model {self.deployment.name!r} could not be woken; `clusterctl model list` says why"
                self._end_requests(RequestError("internal_error", message))
                return
            await asyncio.sleep(WAKE_RETRY_S)

    def _serving(self, worker_id: str) -> AttachedWorker:
        if worker_id not in self.registry.workers:
            raise ValueError(
                f"no worker {worker_id!r} is serving; choose from {', '.join(sorted(self.registry.workers))}"
            )
        return self.registry.workers[worker_id]

    def _on_worker_lost(self, worker_id: str, cause: str) -> None:
        self.context.totals.meters.lost_processes["worker"] += 1
        self._supervisor.replace_worker(worker_id, cause)

    def _on_step(self, worker: AttachedWorker, step: m.Stepped) -> None:
        self.context.totals.meters.stepped(worker.works_as, step.seconds, step.prompts_s, step.streams_s)
        self.context.policy.balance.observe_step(worker, step.prompts_s, step.streams_s)
