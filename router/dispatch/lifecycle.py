"""The life of one submission of a request: it is admitted, prefilled, handed off and decoded.

It runs in the routing process, which sees few of the tokens: a worker sends them straight to the request's frontend.
If a worker is lost, `RemoteRequestEnded` ends the submission, and the frontend submits what it has.
"""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from typing import NamedTuple, TypeVar

from router.dispatch.admission import Standing
from router.dispatch.kv.transfer_plan import ChunkNames, KVTransferPlan
from router.dispatch.placement.forecast import Demand
from router.dispatch.placement.policy import Placement, Wait
from router.dispatch.preemption import take_back
from router.dispatch.seats import SampleState
from router.dispatch.state import RequestState
from router.dispatch.worker import AttachedWorker, RemoteRequest, RemoteRequestEnded
from router.messages import Submit
from worker_link import messages as m

T = TypeVar("T")


class RemotePair(NamedTuple):
    """The request as it is open on its prefill worker and on its decode worker."""

    prefill: RemoteRequest
    decode: RemoteRequest  # the same object, unless the KV is handed off
    placement: Placement[AttachedWorker]


class RequestLifecycle:
    """The driver of one submission. Whatever it takes belongs to the `RequestState`, which frees it at the end."""

    def __init__(self, state: RequestState, submit: Submit) -> None:
        self._state, self._request, self._context = state, state.request, state.context
        self._queued_before, self._admitted_before = submit.earlier is not None, state.recorder.admitted
        self._clock = asyncio.get_running_loop().time
        self._lost_worker = state.lost_worker

    async def run(self) -> None:
        """Prefill the request and decode its samples. A sample that has tokens already goes on from them."""
        state = self._state
        for sample in state.unfinished:
            if sample.token_ids:
                self._start_resume(sample)
        if not (samples := state.unstarted):
            return
        plan = state.transfer_plan(state.names, len(self._request.prompt_token_ids))
        await plan.look_up()
        standing = self._standing(samples[0], Standing.ADMITTED)
        place, lacks_room = partial(self._place, plan, samples), partial(self._lacks_room, plan, num_samples=1)
        pair = await self._admit(standing, plan, place, lacks_room)
        await self._prefill(pair, plan, samples)
        if pair.decode is not pair.prefill:
            state.handoff_plan = plan
        state.spawn(self._finish_handoff(pair, plan))
        await self._await_chunks(pair.prefill)
        await self._decode(pair.decode, samples)

    def _start_resume(self, sample: SampleState) -> None:
        async def resume() -> None:
            await self._decode(await self._migrate(sample, source=None), [sample])

        sample.waiting = self._state.spawn(resume())

    def _standing(self, sample: SampleState, if_admitted: Standing) -> Standing:
        if sample.preempted:
            return Standing.PREEMPTED
        if self._admitted_before:
            return if_admitted
        return Standing.QUEUED if self._queued_before else Standing.NEW

    async def _admit(
        self,
        standing: Standing,
        plan: KVTransferPlan,
        place: Callable[[bool], T | None],
        lacks_room: Callable[[], bool],
    ) -> T:
        """Wait in the queue until `place` succeeds. It is told whether it may seat only some of the samples.

        `lacks_room` asks about one stream, which is as much as a request takes by preemption at a time.
        """
        claim, blocks = self._state.claim, self._context.config.layout.peak_blocks(plan.length + 1)
        preempt = partial(take_back, self._context, claim, blocks, lacks_room, partial(place, True))
        return await self._context.admission.admit(claim, standing, lambda: place(claim.has_other_tenants), preempt)

    def _choose(self, plan: KVTransferPlan, demand: Demand) -> Placement[AttachedWorker] | Wait:
        """Ask the policy for the prompt's workers. This changes nothing."""
        policy, workers = self._context.policy, self._context.registry.ready
        placement = policy.place(workers, demand, self._clock())
        if isinstance(placement, Placement) and demand.streams and placement.prefill is not placement.decode:
            obstacle = plan.obstacle(placement.prefill, placement.decode)
            if obstacle:
                return policy.place(workers, replace(demand, obstacle=obstacle), self._clock())
        return placement

    def _lacks_room(self, plan: KVTransferPlan, num_samples: int) -> bool:
        return self._choose(plan, replace(self._prompt_demand(plan, num_samples), is_late=True)) is Wait.ROOM

    def _place(self, plan: KVTransferPlan, samples: list[SampleState], in_part: bool) -> RemotePair | None:
        """Choose the workers, and reserve batch slots, KV blocks and store space; if one is lacking, reserve none.

        If it is placed `in_part`, the samples that find no slot get their first token, and then wait for one.
        """
        state, policy = self._state, self._context.policy
        demand = self._prompt_demand(plan, len(samples))
        if in_part and demand.streams > 1 and self._lacks_room(plan, demand.streams):
            num_fitting = bisect_left(range(1, demand.streams), True, key=partial(self._lacks_room, plan))
            demand = replace(demand, streams=max(1, num_fitting))
        placement = self._choose(plan, demand)
        if isinstance(placement, Placement) and not self._lease(plan, placement):
            if not demand.precedence.urgent:
                return None
            placement = self._choose(plan, replace(demand, obstacle="the store is full of other hand-offs"))
        if isinstance(placement, Wait):
            if placement is Wait.TURN and not state.is_late:
                state.set_due(is_late=True)
            return None
        prefill = decode = state.open_remote(placement.prefill, samples, placement, placement.prompt_limit_s)
        prefill.charge_prompt(placement.prompt)
        if placement.streams and placement.decode is not placement.prefill:
            decode = state.open_remote(placement.decode, samples, placement, placement.streams.limit_s)
        decode.charge(blocks=policy.new_blocks(decode.worker, demand))
        if not state.recorder.admitted:
            state.claim.charge_prompt(placement.prompt.end - placement.prompt.start)
        if placement.streams:
            policy.balance.observe_request(placement.shares)
        state.recorder.placed(placement, None if decode is prefill else decode)
        num_seated = demand.streams or len(samples)
        self._context.seating.seat(state, samples[:num_seated], decode, placement.streams)
        for sample in samples[num_seated:]:
            state.leave_waiting(sample, decode, "there was no room for all of the request's choices at once")
        return RemotePair(prefill, decode, placement)

    def _lease(self, plan: KVTransferPlan, placement: Placement[AttachedWorker]) -> bool:
        """Take the room in a store that the placement needs, if any. Return whether it has that."""
        hands_off = placement.streams and placement.decode is not placement.prefill
        return not hands_off or plan.lease_handoff(placement.prefill, placement.decode)

    async def _prefill(self, pair: RemotePair, plan: KVTransferPlan, samples: list[SampleState]) -> None:
        """Have the prompt computed from its longest stored prefix, up to the first token of each sample."""
        prefill, decode, placement = pair
        if stored := plan.prompt_hit(prefill.worker, at_most=placement.load_tokens):
            prefill.send(m.Reserve(prefill.id, min(stored, plan.length - 1)))  # the last token's logits are needed
            prefill.send(m.LoadChunks(prefill.id, plan.fetch(prefill.worker, stored)))
        missing = [] if decode is prefill else await self._prepare_handoff(prefill, decode, plan)
        publish = prefill.expect(missing + plan.cache_fills(prefill.worker, 0, besides=missing))
        prefill.working = True
        staying = [sample for sample in samples if prefill.streams and sample.seat]
        for sample in staying:
            sample.remote = prefill
        limit_s = prefill.streams.limit_s if prefill.streams else inf
        prefill.send(m.Prefill(prefill.id, [sample.index for sample in staying], publish, limit_s))
        await prefill.until(lambda: prefill.prefilled)

    async def _prepare_handoff(
        self, source: RemoteRequest, target: RemoteRequest, plan: KVTransferPlan
    ) -> list[m.Transfer]:
        """Have `target` reserve blocks and start loading. Return the chunks that `source` must publish for it."""
        target.send(m.Reserve(target.id, plan.length))
        await plan.make_room()
        with suppress(RemoteRequestEnded):  # the chunks will serve whichever worker takes its place
            await target.until(lambda: target.lacks is not None)
        everything = self._context.config.layout.needed_rois(plan.length)
        present, missing = plan.split(target.worker, everything if target.lacks is None else target.lacks)
        target.send(m.LoadChunks(target.id, present))
        source.recipient = target
        return missing

    async def _await_chunks(self, source: RemoteRequest) -> None:
        """Wait until the recipient has been told of every chunk that it is going to get."""
        try:
            await source.until(lambda: not any(transfer.urgent for transfer in source.unpublished))
        except RemoteRequestEnded:
            if source.recipient:
                source.recipient.recompute_cause = f"{source.worker.id} was lost before it had published the KV"

    async def _finish_handoff(self, pair: RemotePair, plan: KVTransferPlan) -> None:
        """End the prompt's leases once all is published and loaded. If the decode worker is lost, they stay."""
        prefill, decode, _ = pair
        with suppress(RemoteRequestEnded):
            await prefill.until(lambda: not prefill.unpublished)
        with suppress(RemoteRequestEnded):
            if decode is not prefill:
                prefill.close()
                await decode.until(lambda: decode.loaded)
        if decode is prefill or not decode.worker.lost:  # Preempted samples leave before they have loaded.
            self._state.release(plan)
        await plan.look_up()

    async def _decode(self, remote: RemoteRequest, samples: list[SampleState]) -> None:
        """Stream samples from one worker until each has finished, is preempted, or moves on because of a drain."""

        def running() -> list[SampleState]:
            return [sample for sample in samples if sample.remote is remote and not sample.finished]

        def preempted() -> list[SampleState]:
            return [sample for sample in running() if not sample.is_seated_at(remote)]

        self._start_samples(remote, samples)
        remote.working = bool(running()) and not remote.worker.lost
        while running() and not remote.suspended:
            await remote.until(
                lambda: not running() or preempted() or (remote.asked_to_leave and self._context.registry.ready)
            )
            if leaving := preempted():
                await self._stop_samples(remote, leaving)
            elif running():
                remote.send(m.Suspend(remote.id))
                await remote.until(lambda: remote.suspended)
        remote.working = False
        for sample in running():
            self._state.spawn(self._decode(await self._migrate(sample, remote), [sample]))
        with suppress(RemoteRequestEnded):
            await remote.until(lambda: not remote.unpublished)
        remote.close()

    def _start_samples(self, remote: RemoteRequest, samples: list[SampleState]) -> None:
        """Resume the samples that the worker has not resumed by itself. One that has lost its seat waits for room."""
        resumed = []
        for sample in samples:
            if sample.finished or sample.remote is remote:
                continue
            if sample.is_seated_at(remote):
                sample.remote = remote
                resumed.append((sample.index, sample.token_ids[-1]))
            else:
                self._start_resume(sample)
        if resumed:
            remote.send(m.Resume(remote.id, resumed))

    async def _stop_samples(self, remote: RemoteRequest, samples: list[SampleState]) -> None:
        """Stop preempted samples. They wait for room once the worker has reported all their tokens."""
        for sample in samples:
            remote.send(m.StopSample(remote.id, sample.index))
        await remote.until(lambda: all(sample.finished or not sample.remote for sample in samples))
        for sample in samples:
            if not sample.finished:
                self._start_resume(sample)

    async def _migrate(self, sample: SampleState, source: RemoteRequest | None) -> RemoteRequest:
        """Open the sample on another worker, with its KV from `source` if that lives, or else from the stores."""
        state, names = self._state, self._state.names_of(sample)
        prompt_len = len(self._request.prompt_token_ids)
        plan = state.transfer_plan(names, len(sample.token_ids) - 1)
        standing = Standing.DISPLACED if source else self._standing(sample, Standing.DISPLACED)
        policy, must_fit = self._context.policy, standing is not Standing.DISPLACED
        current_demand = partial(self._demand, names, plan, streams=1, has_begun=True)

        def choose(demand: Demand) -> Placement[AttachedWorker] | None:
            return policy.place_resume(self._context.registry.ready, demand, self._clock(), must_fit)

        def place(_in_part: bool) -> tuple[RemoteRequest, Placement[AttachedWorker]] | None:
            if not (placement := choose(demand := current_demand())) or not placement.streams:
                return None
            worker, output = placement.decode, sample.token_ids[prompt_len:-1]
            remote = state.open_remote(worker, [sample], placement, placement.streams.limit_s, output)
            remote.charge(blocks=policy.new_blocks(worker, demand))
            self._context.seating.seat(state, [sample], remote, placement.streams)
            sample.waiting = None
            if standing in (Standing.NEW, Standing.QUEUED):  # Its client resumes it.
                state.claim.charge_prompt(placement.prompt.end - placement.prompt.start)
            if source:
                state.recorder.migrated(sample.index, source.worker, worker)
            else:
                state.recorder.resumed(sample.index, worker, was_preempted=standing is Standing.PREEMPTED)
            return remote, placement

        target, placement = await self._admit(standing, plan, place, lambda: not choose(current_demand()))
        if source and placement.loads and not source.worker.lost and plan.lease_handoff(source.worker, target.worker):
            missing = await self._prepare_handoff(source, target, plan)
            source.send(m.Publish(source.id, sample.index, source.expect(missing)))
            await self._await_chunks(source)
        else:
            left = source.worker if source else self._lost_worker
            target.recompute_cause = f"{left.id} could not hand over its KV" if left else "it was resumed"
            if placement.loads:
                stored = plan.stored_length(target.worker, ends=(plan.length, prompt_len))
            else:
                target.recompute_cause = "computing its KV was quicker than loading it"
                stored = plan.prompt_hit(target.worker, at_most=placement.load_tokens)
            if standing is Standing.PREEMPTED:
                target.recompute_cause = "it was preempted"
            target.send(m.Reserve(target.id, stored))
            target.send(m.LoadChunks(target.id, plan.fetch(target.worker, stored)))
        state.spawn(self._release_once_loaded(plan, target))
        return target

    async def _release_once_loaded(self, plan: KVTransferPlan, remote: RemoteRequest) -> None:
        with suppress(RemoteRequestEnded):
            await remote.until(lambda: remote.loaded)
        self._state.release(plan)

    def _prompt_demand(self, plan: KVTransferPlan, num_samples: int) -> Demand:
        request = self._request
        demand = self._demand(self._state.names, plan, streams=num_samples if request.sampling.max_tokens > 1 else 0)
        return demand if request.takes_prefix_hits else replace(demand, cached={}, stored=())

    def _demand(self, names: ChunkNames, plan: KVTransferPlan, streams: int, has_begun: bool = False) -> Demand:
        """Describe to the routing policy what the plan's tokens need, and where they are cached."""
        state, context, length = self._state, self._context, plan.length
        request, now_s = self._request, self._clock()
        publish_token_s, load_token_s = plan.handoff_token_s(now_s)
        return Demand(
            tokens=length,
            streams=streams,
            blocks=context.config.layout.peak_blocks(length + 1),
            cached=context.registry.index.match(names.chain, length),
            stored=plan.stored_prefixes(now_s) if context.caching else (),
            output_tokens=len(request.prompt_token_ids) + request.sampling.max_tokens - length,
            objectives=request.objectives,
            precedence=state.precedence,
            waited_s=now_s - state.claim.arrived_at_s,
            is_late=state.is_late,
            is_contended=context.tenants.is_contended(state.claim.tenant, now_s, has_begun),
            lighter_prompt_tokens=context.tenants.lighter_prompt_tokens(state.claim.tenant, now_s),
            publish_token_s=publish_token_s,
            load_token_s=load_token_s,
        )
