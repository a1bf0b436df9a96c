"""The life of a request: admitted, prefilled, handed over, decoded, and moved if its worker goes."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from router.kv.transfer_plan import ChunkNames, KVTransferPlan
from router.requests.state import RequestState, Sample
from router.routing.policy import Demand
from router.routing.worker import RemoteRequest, RemoteRequestEnded
from worker_link import messages as m


class Pair(NamedTuple):
    prefill: RemoteRequest
    decode: RemoteRequest  # the same leg, unless the KV is handed over


class RequestLifecycle:
    def __init__(self, state: RequestState) -> None:
        self._state, self._job, self._context = state, state.job, state.context

    async def run(self) -> None:
        state, retrying = self._state, False
        while True:
            transfer_plan = state.transfer_plan(state.names, len(self._job.prompt_token_ids))
            await transfer_plan.look_up()
            pair = await self._context.admission.turn(state.order, partial(self._place, transfer_plan), retrying)
            try:
                await self._prefill(pair, transfer_plan)
                break
            except RemoteRequestEnded:
                state.note_death(pair.prefill)
                state.recorder.moved(range(self._job.n), pair.prefill.worker)
                pair.prefill.close()
                pair.decode.close()
                state.release(transfer_plan)
                retrying = True
        state.spawn(self._settle(pair, transfer_plan))
        await self._await_chunks(pair.prefill)
        await self._decode(pair.decode, state.unfinished)

    def _place(self, transfer_plan: KVTransferPlan) -> Pair | None:
        """Take seats on a pair and room in the store, all or nothing."""
        state, job, policy = self._state, self._job, self._context.policy
        if state.ended.is_set():
            return None
        seats = job.n if job.sampling.max_tokens > 1 else 0
        demand = self._demand(state.names, transfer_plan, seats)
        if job.sampling.prompt_logprobs is not None:
            demand = demand._replace(cached={}, stored=0)  # every position's logits must be computed
        placement = policy.place(self._context.registry.ready, demand)
        if placement and seats and placement.prefill is not placement.decode:
            obstacle = transfer_plan.obstacle(placement.prefill, placement.decode)
            if obstacle:
                placement = policy.place(self._context.registry.ready, demand._replace(obstacle=obstacle))
        if not placement:
            return None
        hands_over = seats > 0 and placement.prefill is not placement.decode
        if hands_over and not transfer_plan.lease_handoff(placement.prefill, placement.decode):
            return None
        prefill = state.open_remote(placement.prefill, state.samples, job.prompt_token_ids)
        prefill.charge(tokens=policy.uncached_tokens(placement.prefill, demand))
        decode = state.open_remote(placement.decode, state.samples, job.prompt_token_ids) if hands_over else prefill
        decode.charge(seats, policy.new_blocks(decode.worker, demand))
        state.recorder.placed(placement, decode if hands_over else None)
        return Pair(prefill, decode)

    async def _prefill(self, pair: Pair, transfer_plan: KVTransferPlan) -> None:
        prefill, decode = pair
        job = self._job
        takes_hits = self._context.caching and job.sampling.prompt_logprobs is None
        if takes_hits and (stored := transfer_plan.stored_length(prefill.worker)):
            prefill.send(m.Reserve, min(stored, transfer_plan.length - 1))  # the last token's logits are needed
            prefill.send(m.Load, transfer_plan.fetch(prefill.worker, stored))
        missing = [] if decode is prefill else await self._prepare_handoff(prefill, decode, transfer_plan)
        publish = prefill.expect(missing + transfer_plan.cache_fills(prefill.worker, 0, besides=missing))
        prefill.working = True
        prefill.send(m.Prefill, decode is prefill and job.sampling.max_tokens > 1, publish)
        await prefill.until(lambda: prefill.prefilled)
        assert prefill.prefilled
        self._state.generation.prompt_logprobs = prefill.prefilled.prompt_logprobs
        for output in job.sampling.first_outputs(prefill.prefilled.tokens, job.n):
            self._state.emit(output)

    async def _prepare_handoff(
        self, source: RemoteRequest, target: RemoteRequest, transfer_plan: KVTransferPlan
    ) -> list[m.Transfer]:
        """Have `target` reserve and start loading. Returns what `source` must publish for it."""
        target.send(m.Reserve, transfer_plan.length)
        await transfer_plan.make_room()
        with suppress(RemoteRequestEnded):  # the chunks will serve whichever worker takes its place
            await target.until(lambda: target.lacks is not None)
        everything = self._context.config.layout.needed_rois(transfer_plan.length)
        present, missing = transfer_plan.split(target.worker, everything if target.lacks is None else target.lacks)
        target.send(m.Load, present)
        source.recipient = target
        return missing

    async def _await_chunks(self, source: RemoteRequest) -> None:
        """Wait until the recipient has been told of every chunk that it is going to get."""
        try:
            await source.until(lambda: not any(transfer.urgent for transfer in source.unpublished))
        except RemoteRequestEnded:
            if source.recipient:
                source.recipient.trouble = f"{source.worker.id} was lost before it had published the KV"

    async def _settle(self, pair: Pair, transfer_plan: KVTransferPlan) -> None:
        """End the prompt's leases once all is published and loaded. If the decode worker is lost, they stay."""
        prefill, decode = pair
        with suppress(RemoteRequestEnded):
            await prefill.until(lambda: not prefill.unpublished)
        with suppress(RemoteRequestEnded):
            if decode is not prefill:
                prefill.close()
                await decode.until(lambda: decode.loaded)
            self._state.release(transfer_plan)
        await transfer_plan.look_up()

    async def _decode(self, remote: RemoteRequest, samples: list[Sample]) -> None:
        """Stream samples from one worker until they finish, or must go on elsewhere."""

        def unfinished() -> list[Sample]:
            return [sample for sample in samples if not sample.finish_reason]

        try:
            if unfinished():
                remote.working = not remote.worker.lost
                remote.send(m.Resume, [(sample.index, sample.token_ids[-1]) for sample in unfinished()])
                for sample in samples:
                    sample.remote = remote
            await remote.until(lambda: not unfinished() or (remote.asked_to_leave and self._context.registry.ready))
            if unfinished():
                remote.send(m.Suspend)
                await remote.until(lambda: remote.suspended)
        except RemoteRequestEnded:
            self._state.note_death(remote)
        for sample in unfinished():
            self._state.spawn(self._decode(await self._move(sample, remote), [sample]))
        remote.charge(seats=0)
        with suppress(RemoteRequestEnded):
            await remote.until(lambda: not remote.unpublished)
        remote.close()

    async def _move(self, sample: Sample, source: RemoteRequest) -> RemoteRequest:
        """Open a leg elsewhere, with the sample's KV from `source` if that lives, or else from the stores."""
        state, names = self._state, self._state.names_of(sample)
        transfer_plan = state.transfer_plan(names, len(sample.token_ids) - 1)

        def place() -> RemoteRequest | None:
            demand = self._demand(names, transfer_plan, seats=1)
            worker = self._context.policy.rehouse(self._context.registry.ready, demand)
            if not worker or state.ended.is_set():
                return None
            remote = state.open_remote(worker, [sample], sample.token_ids[:-1])
            remote.charge(1, self._context.policy.new_blocks(worker, demand))
            return remote

        target = await self._context.admission.turn(state.order, place, admitted_before=True)
        state.recorder.moved([sample.index], source.worker, target.worker)
        if not source.worker.lost and transfer_plan.lease_handoff(source.worker, target.worker):
            missing = await self._prepare_handoff(source, target, transfer_plan)
            source.send(m.Publish, sample.index, source.expect(missing))
            await self._await_chunks(source)
        else:
            target.trouble = f"{source.worker.id} could not hand over its KV"
            stored = transfer_plan.stored_length(
                target.worker, ends=(transfer_plan.length, len(self._job.prompt_token_ids))
            )
            target.send(m.Reserve, stored)
            target.send(m.Load, transfer_plan.fetch(target.worker, stored))
        state.spawn(self._release_once_loaded(transfer_plan, target))
        return target

    async def _release_once_loaded(self, transfer_plan: KVTransferPlan, remote: RemoteRequest) -> None:
        with suppress(RemoteRequestEnded):
            await remote.until(lambda: remote.loaded)
        self._state.release(transfer_plan)

    def _demand(self, names: ChunkNames, transfer_plan: KVTransferPlan, seats: int) -> Demand:
        context, length = self._context, transfer_plan.length
        blocks = context.config.layout.peak_blocks(length + 1)
        stored = transfer_plan.stored_length() if context.caching else 0
        return Demand(length, seats, blocks, context.registry.index.match(names.chain, length), stored)
