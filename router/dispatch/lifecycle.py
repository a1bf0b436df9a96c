"""The life of one submission of a request: it is admitted, prefilled, handed off and decoded.

It runs in the routing process, which sees few of the tokens: a worker sends them straight to the request's frontend.
If a worker is lost, `RemoteRequestEnded` ends the submission, and the frontend submits what it has.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from typing import NamedTuple

from router.dispatch.forecast import Demand
from router.dispatch.kv.transfer_plan import ChunkNames, KVTransferPlan
from router.dispatch.policy import Placement, Wait
from router.dispatch.state import RequestState, SampleState
from router.dispatch.worker import AttachedWorker, RemoteRequest, RemoteRequestEnded
from router.messages import Submit
from worker_link import messages as m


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
        self._lost_worker = state.lost_worker

    async def run(self) -> None:
        """Prefill the request and decode its samples. A sample that has tokens already goes on from them."""
        state = self._state
        for sample in state.unfinished:
            if sample.token_ids:
                state.spawn(self._resume(sample))
        if not (samples := state.unstarted):
            return
        plan = state.transfer_plan(state.names, len(self._request.prompt_token_ids))
        await plan.look_up()
        place = partial(self._place, plan, samples)
        pair = await self._context.admission.admit(self._order, place, self._admitted_before, self._queued_before)
        await self._prefill(pair, plan, samples)
        if pair.decode is not pair.prefill:
            state.handoff_plan = plan
        state.spawn(self._finish_handoff(pair, plan))
        await self._await_chunks(pair.prefill)
        await self._decode(pair.decode, samples)

    def _order(self) -> tuple[int, float]:
        return self._state.precedence.order

    async def _resume(self, sample: SampleState) -> None:
        await self._decode(await self._migrate(sample, source=None), [sample])

    def _place(self, plan: KVTransferPlan, samples: list[SampleState]) -> RemotePair | None:
        """Choose the workers, and reserve batch slots, KV blocks and store space; if one is lacking, reserve none."""
        state, request, policy = self._state, self._request, self._context.policy
        streams = len(samples) if request.sampling.max_tokens > 1 else 0
        demand = self._demand(state.names, plan, streams)
        if not request.takes_prefix_hits:
            demand = replace(demand, cached={}, stored=())  # every position must be computed
        workers, now_s = self._context.registry.ready, asyncio.get_running_loop().time()
        placement = policy.place(workers, demand, now_s)
        if isinstance(placement, Placement) and streams and placement.prefill is not placement.decode:
            obstacle = plan.obstacle(placement.prefill, placement.decode)
            if obstacle:
                placement = policy.place(workers, replace(demand, obstacle=obstacle), now_s)
        if isinstance(placement, Wait):
            state.is_late |= placement is Wait.TURN
            return None
        hands_off = streams > 0 and placement.prefill is not placement.decode
        if hands_off and not plan.lease_handoff(placement.prefill, placement.decode):
            return None
        prefill = decode = state.open_remote(placement.prefill, samples, placement, placement.prompt_limit_s)
        prefill.charge_prompt(placement.prompt)
        if hands_off and placement.streams:
            decode = state.open_remote(placement.decode, samples, placement, placement.streams.limit_s)
        decode.charge(slots=demand.slots, blocks=policy.new_blocks(decode.worker, demand))
        decode.charge_streams(placement.streams)
        state.recorder.placed(placement, decode if hands_off else None)
        return RemotePair(prefill, decode, placement)

    async def _prefill(self, pair: RemotePair, plan: KVTransferPlan, samples: list[SampleState]) -> None:
        """Have the prompt computed from its longest stored prefix, up to the first token of each sample."""
        prefill, decode, placement = pair
        if stored := plan.prompt_hit(prefill.worker, at_most=placement.load_tokens):
            prefill.send(m.Reserve(prefill.id, min(stored, plan.length - 1)))  # the last token's logits are needed
            prefill.send(m.LoadChunks(prefill.id, plan.fetch(prefill.worker, stored)))
        missing = [] if decode is prefill else await self._prepare_handoff(prefill, decode, plan)
        publish = prefill.expect(missing + plan.cache_fills(prefill.worker, 0, besides=missing))
        prefill.working = True
        staying = [sample.index for sample in samples] if prefill.streams else []
        prefill.send(m.Prefill(prefill.id, staying, publish, prefill.streams.limit_s if prefill.streams else inf))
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
            self._state.release(plan)
        await plan.look_up()

    async def _decode(self, remote: RemoteRequest, samples: list[SampleState]) -> None:
        """Stream samples from one worker until they finish, or move on because it is drained."""

        def unfinished() -> list[SampleState]:
            return [sample for sample in samples if not sample.finished]

        if unfinished():
            remote.working = not remote.worker.lost
            if not remote.prefilled:  # else the worker has resumed them by itself
                remote.send(m.Resume(remote.id, [(sample.index, sample.token_ids[-1]) for sample in unfinished()]))
            for sample in samples:
                sample.remote = remote
                if sample.finished and remote.prefilled:
                    remote.send(m.StopSample(remote.id, sample.index))  # Its first token may have met a stop string.
        await remote.until(lambda: not unfinished() or (remote.asked_to_leave and self._context.registry.ready))
        if unfinished():
            remote.send(m.Suspend(remote.id))
            await remote.until(lambda: remote.suspended)
        remote.working = False
        for sample in unfinished():
            self._state.spawn(self._decode(await self._migrate(sample, remote), [sample]))
        remote.charge(slots=0)
        remote.charge_streams(None)
        with suppress(RemoteRequestEnded):
            await remote.until(lambda: not remote.unpublished)
        remote.close()

    async def _migrate(self, sample: SampleState, source: RemoteRequest | None) -> RemoteRequest:
        """Open the sample on another worker, with its KV from `source` if that lives, or else from the stores."""
        state, names = self._state, self._state.names_of(sample)
        prompt_len = len(self._request.prompt_token_ids)
        plan = state.transfer_plan(names, len(sample.token_ids) - 1)
        admitted = source is not None or self._admitted_before  # A client that resumes waits for room like any other.

        def place() -> tuple[RemoteRequest, Placement[AttachedWorker]] | None:
            demand = self._demand(names, plan, streams=1)
            policy, workers = self._context.policy, self._context.registry.ready
            placement = policy.place_resume(workers, demand, asyncio.get_running_loop().time(), must_fit=not admitted)
            if not placement or not placement.streams:
                return None
            output = sample.token_ids[prompt_len:-1]
            remote = state.open_remote(placement.decode, [sample], placement, placement.streams.limit_s, output)
            remote.charge(slots=1, blocks=policy.new_blocks(placement.decode, demand))
            remote.charge_streams(placement.streams)
            return remote, placement

        target, placement = await self._context.admission.admit(self._order, place, admitted, self._queued_before)
        if source:
            state.recorder.migrated(sample.index, source.worker, target.worker)
        else:
            state.recorder.resumed(sample.index, target.worker)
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
            target.send(m.Reserve(target.id, stored))
            target.send(m.LoadChunks(target.id, plan.fetch(target.worker, stored)))
        state.spawn(self._release_once_loaded(plan, target))
        return target

    async def _release_once_loaded(self, plan: KVTransferPlan, remote: RemoteRequest) -> None:
        with suppress(RemoteRequestEnded):
            await remote.until(lambda: remote.loaded)
        self._state.release(plan)

    def _demand(self, names: ChunkNames, plan: KVTransferPlan, streams: int) -> Demand:
        """Describe to the routing policy what the plan's tokens need, and where they are cached."""
        context, length = self._context, plan.length
        request, now_s = self._request, asyncio.get_running_loop().time()
        publish_token_s, load_token_s = plan.handoff_token_s(now_s)
        return Demand(
            tokens=length,
            streams=streams,
            blocks=context.config.layout.peak_blocks(length + 1),
            cached=context.registry.index.match(names.chain, length),
            stored=plan.stored_prefixes(now_s) if context.caching else (),
            output_tokens=len(request.prompt_token_ids) + request.sampling.max_tokens - length,
            objectives=request.objectives,
            precedence=self._state.precedence,
            waited_s=now_s - self._state.arrived_at,
            is_late=self._state.is_late,
            publish_token_s=publish_token_s,
            load_token_s=load_token_s,
        )
