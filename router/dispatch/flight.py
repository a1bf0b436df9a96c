"""The life of a request: admitted, prefilled, handed over, decoded, and moved if its worker goes."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from router.dispatch.policy import Demand
from router.dispatch.shipment import ChunkNames, Shipment
from router.dispatch.trip import Sample, Trip
from router.dispatch.worker import Leg, LegEnded
from worker_link import messages as m


class Pair(NamedTuple):
    prefill: Leg
    decode: Leg  # the same leg, unless the KV is handed over


class Flight:
    def __init__(self, trip: Trip) -> None:
        self._trip, self._job, self._context = trip, trip.job, trip.context

    async def run(self) -> None:
        trip, retrying = self._trip, False
        while True:
            shipment = trip.shipment(trip.names, len(self._job.token_ids))
            await shipment.look_up()
            pair = await self._context.admission.turn(trip.order, partial(self._place, shipment), retrying)
            try:
                await self._prefill(pair, shipment)
                break
            except LegEnded:
                trip.note_death(pair.prefill)
                trip.journal.moved(range(self._job.n), pair.prefill.worker)
                pair.prefill.close()
                pair.decode.close()
                trip.release(shipment)
                retrying = True
        trip.spawn(self._settle(pair, shipment))
        await self._await_chunks(pair.prefill)
        await self._decode(pair.decode, trip.unfinished)

    def _place(self, shipment: Shipment) -> Pair | None:
        """Take seats on a pair and room in the store, all or nothing."""
        trip, job, policy = self._trip, self._job, self._context.policy
        if trip.ended.is_set():
            return None
        seats = job.n if job.sampling.max_tokens > 1 else 0
        demand = self._demand(trip.names, shipment, seats)
        if job.sampling.prompt_logprobs is not None:
            demand = demand._replace(cached={}, stored=0)  # every position's logits must be computed
        placement = policy.place(self._context.fleet.ready, demand)
        if placement and seats and placement.prefill is not placement.decode:
            obstacle = shipment.obstacle(placement.prefill, placement.decode)
            if obstacle:
                placement = policy.place(self._context.fleet.ready, demand._replace(obstacle=obstacle))
        if not placement:
            return None
        hands_over = seats > 0 and placement.prefill is not placement.decode
        if hands_over and not shipment.lease_handoff(placement.prefill, placement.decode):
            return None
        prefill = trip.open_leg(placement.prefill, trip.samples, job.token_ids)
        prefill.charge(tokens=policy.uncached_tokens(placement.prefill, demand))
        decode = trip.open_leg(placement.decode, trip.samples, job.token_ids) if hands_over else prefill
        decode.charge(seats, policy.new_blocks(decode.worker, demand))
        trip.journal.placed(placement, decode if hands_over else None)
        return Pair(prefill, decode)

    async def _prefill(self, pair: Pair, shipment: Shipment) -> None:
        prefill, decode = pair
        job = self._job
        takes_hits = self._context.caching and job.sampling.prompt_logprobs is None
        if takes_hits and (stored := shipment.stored_length(prefill.worker)):
            prefill.send(m.Reserve, min(stored, shipment.length - 1))  # the last token's logits are needed
            prefill.send(m.Load, shipment.fetch(prefill.worker, stored))
        missing = [] if decode is prefill else await self._prepare_handoff(prefill, decode, shipment)
        publish = prefill.expect(missing + shipment.cache_fills(prefill.worker, 0, besides=missing))
        prefill.working = True
        prefill.send(m.Prefill, job.n, decode is prefill and job.sampling.max_tokens > 1, publish)
        await prefill.until(lambda: prefill.prefilled)
        assert prefill.prefilled
        self._trip.generation.prompt_logprobs = prefill.prefilled.prompt_logprobs
        for output in job.sampling.first_outputs(prefill.prefilled.tokens, job.n):
            self._trip.emit(output)

    async def _prepare_handoff(self, source: Leg, target: Leg, shipment: Shipment) -> list[m.Transfer]:
        """Have `target` reserve and start loading. Returns what `source` must publish for it."""
        target.send(m.Reserve, shipment.length)
        await shipment.make_room()
        with suppress(LegEnded):  # the chunks will serve whichever worker takes its place
            await target.until(lambda: target.lacks is not None)
        everything = self._context.config.layout.needed_rois(shipment.length)
        present, missing = shipment.split(target.worker, everything if target.lacks is None else target.lacks)
        target.send(m.Load, present)
        source.recipient = target
        return missing

    async def _await_chunks(self, source: Leg) -> None:
        """Wait until the recipient has been told of every chunk that it is going to get."""
        try:
            await source.until(lambda: not any(transfer.urgent for transfer in source.unpublished))
        except LegEnded:
            if source.recipient:
                source.recipient.trouble = f"{source.worker.id} was lost before it had published the KV"

    async def _settle(self, pair: Pair, shipment: Shipment) -> None:
        """End the prompt's leases once all is published and loaded. If the decode worker is lost, they stay."""
        prefill, decode = pair
        with suppress(LegEnded):
            await prefill.until(lambda: not prefill.unpublished)
        with suppress(LegEnded):
            if decode is not prefill:
                prefill.close()
                await decode.until(lambda: decode.loaded)
            self._trip.release(shipment)
        await shipment.look_up()

    async def _decode(self, leg: Leg, samples: list[Sample]) -> None:
        """Stream samples from one worker until they finish, or must go on elsewhere."""

        def unfinished() -> list[Sample]:
            return [sample for sample in samples if not sample.finish_reason]

        try:
            if unfinished():
                leg.working = not leg.worker.lost
                leg.send(m.Resume, [(sample.index, sample.token_ids[-1]) for sample in unfinished()])
                for sample in samples:
                    sample.leg = leg
            await leg.until(lambda: not unfinished() or (leg.asked_to_leave and self._context.fleet.ready))
            if unfinished():
                leg.send(m.Suspend)
                await leg.until(lambda: leg.suspended)
        except LegEnded:
            self._trip.note_death(leg)
        for sample in unfinished():
            self._trip.spawn(self._decode(await self._move(sample, leg), [sample]))
        leg.charge(seats=0)
        with suppress(LegEnded):
            await leg.until(lambda: not leg.unpublished)
        leg.close()

    async def _move(self, sample: Sample, source: Leg) -> Leg:
        """Open a leg elsewhere, with the sample's KV from `source` if that lives, or else from the stores."""
        trip, names = self._trip, self._trip.names_of(sample)
        shipment = trip.shipment(names, len(sample.token_ids) - 1)

        def place() -> Leg | None:
            demand = self._demand(names, shipment, seats=1)
            worker = self._context.policy.rehouse(self._context.fleet.ready, demand)
            if not worker or trip.ended.is_set():
                return None
            leg = trip.open_leg(worker, [sample], sample.token_ids[:-1])
            leg.charge(1, self._context.policy.new_blocks(worker, demand))
            return leg

        target = await self._context.admission.turn(trip.order, place, admitted_before=True)
        trip.journal.moved([sample.index], source.worker, target.worker)
        if not source.worker.lost and shipment.lease_handoff(source.worker, target.worker):
            missing = await self._prepare_handoff(source, target, shipment)
            source.send(m.Publish, sample.index, source.expect(missing))
            await self._await_chunks(source)
        else:
            target.trouble = f"{source.worker.id} could not hand over its KV"
            stored = shipment.stored_length(target.worker, ends=(shipment.length, len(self._job.token_ids)))
            target.send(m.Reserve, stored)
            target.send(m.Load, shipment.fetch(target.worker, stored))
        trip.spawn(self._release_once_loaded(shipment, target))
        return target

    async def _release_once_loaded(self, shipment: Shipment, leg: Leg) -> None:
        with suppress(LegEnded):
            await leg.until(lambda: leg.loaded)
        self._trip.release(shipment)

    def _demand(self, names: ChunkNames, shipment: Shipment, seats: int) -> Demand:
        context, length = self._context, shipment.length
        blocks = context.config.layout.peak_blocks(length + 1)
        stored = shipment.stored_length() if context.caching else 0
        return Demand(length, seats, blocks, context.fleet.index.match(names.chain, length), stored)
