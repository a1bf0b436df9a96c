"""The scheduler does continuous batching with chunked prefill, under one token budget for every step.

A step closes the gap between the tokens that a sequence has and those that it has computed: for running sequences
first, and then for waiting ones. The scheduler holds no tensors and does no I/O. Any method but `suspend` may be
called while a step executes.
"""

from bisect import insort
from collections.abc import Callable
from operator import attrgetter

from llm_engine.cache.allocator import BlockAllocator, BlockTables
from llm_engine.cache.recurrent import RecurrentAllocator
from llm_engine.config import EngineConfig
from llm_engine.core.sequence import KVReservation, Sequence
from llm_engine.core.step import (
    Admission,
    Draft,
    NewBlocks,
    SampledTokens,
    ScheduledTokens,
    SchedulerOutput,
    SequenceOutput,
    StartedSequence,
)
from llm_engine.spec.chain import TokenChain

by_order = attrgetter("order")


class Scheduler:
    """A scheduler admits and preempts sequences, and owns the KV blocks of those and of all reservations."""

    def __init__(self, config: EngineConfig) -> None:
        allocator = RecurrentAllocator if config.layout.state else BlockAllocator
        self.allocator = allocator(config.layout, config.num_blocks, config.prefix_cache)
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.prompt_slice: int | None = None  # the most prompt tokens in a step that also decodes
        self._layout, self._pool, self._budget = config.layout, self.allocator.pool, config.token_budget
        # Every running sequence is owed a token of each step.
        self._free_rows = list(reversed(range(min(config.max_num_seqs, config.token_budget))))
        self._reservations: dict[KVReservation, None] = {}  # oldest first
        self._short_of_blocks = False

    def add(self, sequence: Sequence) -> None:
        """Put a sequence into the waiting queue, by its order."""
        if sequence.reservation:
            sequence.reservation.imminent = False
            sequence.reservation.waiters += 1
        insort(self.waiting, sequence, key=by_order)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence in any state, and free what it holds."""
        if sequence.tables:
            self.allocator.release(self._free_row(sequence))
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
            self._leave_reservation(sequence)

    def suspend(self, sequence: Sequence) -> KVReservation:
        """End a sequence between two steps, and keep the KV that it has."""
        if sequence.tables:
            return self._add_reservation(self._free_row(sequence), imminent=True)
        # A waiting sequence has only what it was to start from.
        reservation = sequence.reservation or KVReservation(None)
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            reservation.waiters, reservation.imminent, sequence.reservation = reservation.waiters - 1, True, None
        return reservation

    def reserve(self, chain: TokenChain, length: int, imminent: bool) -> KVReservation | None:
        """Set aside blocks for the KV of `length` tokens, if all of them are free now."""
        if self._short_of_blocks and self.waiting:
            return None
        while True:
            need = self._layout.peak_blocks(length + 1) - self.allocator.shared_blocks(chain, length)
            reserved = sum(self._still_needs(h.tables, h.tables.computed + 1) for h in self._reservations if h.tables)
            if need + reserved + self._committed_blocks() <= self._pool.free:
                return self._add_reservation(self.allocator.take(chain, length), imminent)
            if not imminent or self.running or self.waiting or not self._evict_reservation(to_running=False):
                return None

    def drop(self, reservation: KVReservation) -> None:
        """Free a reservation's blocks, unless they have been taken or freed already."""
        if reservation.tables:
            self.allocator.release(self._take_tables(reservation))

    def schedule(self, alone: Sequence | None = None) -> SchedulerOutput:
        """Plan a step for the sequences that may share one, or else for `alone` by itself."""

        def eligible(sequences: list[Sequence]) -> list[Sequence]:
            if alone:
                return [s for s in sequences if s is alone and not s.awaits_mask]
            return [s for s in sequences if not (s.isolated_until and s.alone) and not (s.mask and s.awaits_mask)]

        step, runnable = SchedulerOutput(), eligible(self.running)
        if any(group.window for group in self._layout.groups):
            for sequence in runnable:
                assert sequence.tables
                self.allocator.trim(sequence.tables)
        waiting, spare = eligible(self.waiting), self._budget - len(runnable)
        # A stream that arrives with its KV gets its one token at once, and not after a prompt that is under way.
        resuming = min(sum(not s.is_prefill and bool(s.reservation) for s in waiting), len(self._free_rows), spare)
        spare -= resuming
        if self.prompt_slice and (resuming or not all(sequence.is_prefill for sequence in runnable)):
            spare = min(spare, self.prompt_slice)
        spare = self._continue(runnable, spare, step)
        if not step.preempted:
            self._admit(waiting, spare + resuming, step)
        return step

    def add_draft(self, step: SchedulerOutput, place: int, token_ids: list[int]) -> None:
        """Add a draft to the sequence at `place` in a planned step, as far as it fits into blocks that nobody needs."""
        sequence, scheduled = step.sequences[place], step.plan.scheduled[place]
        if not (tables := sequence.tables):
            return
        places, count = len(tables.blocks[0]), scheduled.end - scheduled.start
        token_ids = token_ids[: self.allocator.step_tokens(tables, count + len(token_ids)) - count]
        if self.allocator.growth(tables, scheduled.end + len(token_ids)) <= self._pool.free:
            self._grow(sequence, tables, scheduled.end + len(token_ids), step)
            self._pin([block for table in tables.blocks for block in table[places:]], step)
        if token_ids := token_ids[: len(tables.blocks[0]) * self._layout.block_size - scheduled.end]:
            scheduled.draft = Draft(token_ids, [])

    def update(
        self, step: SchedulerOutput, results: list[SampledTokens], on_computed: Callable[[Sequence], None]
    ) -> list[SequenceOutput]:
        """Apply a step. `on_computed` sees each prefill while it still has all the step's blocks."""
        outcomes = []
        for sequence, scheduled, sampled in zip(step.sequences, step.plan.scheduled, results, strict=True):
            if not sequence.tables:
                continue  # removed during the step
            if len(sampled.tokens) == 1 and not (sequence.is_prefill or scheduled.draft):
                # Nearly every row ends here: it has decoded one token.
                sequence.token_ids.append(sampled.tokens[0].id)
                self.allocator.advance(sequence.tables, scheduled.end)
                outcomes.append(self._conclude(sequence, sampled, None))
                continue
            if sampled.error:
                self.remove(sequence)
                outcomes.append(SequenceOutput(sequence, [], ended=True, error=sampled.error))
                continue
            concluded = scheduled.end == len(sequence.token_ids)
            if not sequence.is_prefill:
                sequence.token_ids += [token.id for token in sampled.tokens]
            # Logits are not kept, so a sequence whose mask was late computes its last token again.
            self.allocator.advance(sequence.tables, scheduled.end - sampled.deferred + sampled.accepted)
            if scheduled.draft:
                self.allocator.shrink(sequence.tables)
            if sequence.is_prefill:
                sequence.prompt_logprobs += sampled.prompt_logprobs
                on_computed(sequence)
            if sampled.deferred and sequence.mask:
                sequence.mask.missed = True
            elif concluded:
                outcomes.append(self._conclude(sequence, sampled, scheduled.draft))
        self._pool.release(step.pinned)
        return outcomes

    def _conclude(self, sequence: Sequence, sampled: SampledTokens, draft: Draft | None) -> SequenceOutput:
        """Report the tokens of a sequence that has computed all it had, and end it if it is finished."""
        if sequence.is_prefill:
            if sequence.keep:
                sequence.reservation = self.suspend(sequence)
            else:
                self.remove(sequence)
            return SequenceOutput(sequence, sampled.tokens, ended=True, embedding=sampled.embedding)
        sequence.mask = None
        reason = sequence.sampling.finish_reason(sequence.token_ids[-1], len(sequence.token_ids) - sequence.prompt_len)
        if reason:
            self.remove(sequence)
        drafted = len(draft.token_ids) if draft else 0
        return SequenceOutput(sequence, sampled.tokens, reason is not None, reason, None, drafted)

    def _continue(self, runnable: list[Sequence], spare: int, step: SchedulerOutput) -> int:
        """Give each running sequence a token, and prompts the `spare` ones too. Return how many of those are left."""
        size, last_blocks = self._layout.block_size, []
        for sequence in runnable:
            if not (tables := sequence.tables):
                continue  # It was preempted for one before it.
            start, end = tables.computed, len(sequence.token_ids)
            if end - start == 1 and start // size + 1 == len(tables.blocks[0]) and not tables.state:
                # Nearly every decode step ends here: the one token fits into the block that the sequence has.
                for table in tables.blocks:
                    last_blocks.append(table[-1])
                step.sequences.append(sequence)
                step.plan.scheduled.append(ScheduledTokens(sequence.row, start, end, start, sequence.mask))
                continue
            count = self.allocator.step_tokens(tables, min(end - start, 1 + spare))
            if self._make_room(sequence, tables, start + count, step) and self._own_state(sequence, count, step):
                self._assign(sequence, tables, count, step)
                spare -= count - 1
        self._pin(last_blocks, step)
        return spare

    def _make_room(self, sequence: Sequence, tables: BlockTables, length: int, step: SchedulerOutput) -> bool:
        """Free blocks for `length` tokens, by eviction and then preemption. Tell whether the sequence can run."""
        while self.allocator.growth(tables, length) > self._pool.free:
            if self._evict_reservation(to_running=True):
                continue
            victim = self.running[-1]
            if len(self.running) == 1:
                return False  # a sequence always fits by itself: transfers pin the rest for a moment
            assert victim.tables
            victim.computed_before = max(victim.computed_before, victim.tables.computed)
            self.remove(victim)
            self.add(victim)
            step.preempted.append(victim)
            if victim is sequence:
                return False
        return True

    def _admit(self, waiting: list[Sequence], spare: int, step: SchedulerOutput) -> None:
        """Start waiting sequences in order, while there are rows, blocks and `spare` tokens of the budget."""
        self._short_of_blocks = False
        for sequence in waiting:
            if not spare or not self._free_rows:
                break
            # Only a sequence that has its blocks may pass one that waits for blocks.
            if self._short_of_blocks and not (sequence.reservation and sequence.reservation.tables):
                continue
            tables = self._start(sequence, step)
            while not tables and not self.running and self._evict_reservation(to_running=False):
                tables = self._start(sequence, step)
            if tables:
                count = self.allocator.step_tokens(tables, min(len(sequence.token_ids) - tables.computed, spare))
                has_state = self._own_state(sequence, count, step)
                assert has_state, "a sequence starts only if there is room to copy its state"
                self._assign(sequence, tables, count, step)
                spare -= count
            else:
                self._short_of_blocks = True

    def _start(self, sequence: Sequence, step: SchedulerOutput) -> BlockTables | None:
        """Give a waiting sequence a row and the KV that exists of it, if there is room for the rest."""
        length, reservation = len(sequence.token_ids), sequence.reservation
        found = self.allocator.longest_hit(sequence.chain, sequence.first_unscored)
        source = (
            reservation.tables if reservation and reservation.tables and reservation.tables.computed >= found else None
        )
        if reservation and source:
            self.allocator.trim(source)
            found = source.computed
            copied = len(source.blocks) if reservation.waiters > 1 and found % self._layout.block_size else 0
            copies_state = reservation.waiters > 1 or self.allocator.must_copy_state(source)
            shared = source.held - copied - copies_state * len(source.state)
        else:
            shared = self.allocator.shared_blocks(sequence.chain, found)
        # The headroom covers a snapshot too, which a hit holds while it is copied.
        needs_headroom = length - found > 1 or (self._layout.state and not source)
        headroom = self._layout.step_blocks(length, self._budget) if needs_headroom else 0
        if self._layout.peak_blocks(length) - shared + headroom + self._committed_blocks() > self._pool.free:
            return None

        if not (reservation and source):
            tables = self.allocator.take(sequence.chain, found)
        elif reservation.waiters == 1:
            tables = self._take_tables(reservation)
            tables.chain = sequence.chain
        else:
            tables, copies = self.allocator.fork(source, sequence.chain)
            step.plan.copies += copies
            self._pin([block for block, _ in copies], step)
        self.waiting.remove(sequence)
        self._leave_reservation(sequence)
        sequence.tables, sequence.row = tables, self._free_rows.pop()
        insort(self.running, sequence, key=by_order)
        step.started.append(StartedSequence(sequence, found, max(0, sequence.computed_before - found)))
        token_ids, adapter = sequence.token_ids.copy(), sequence.request.adapter
        step.plan.admissions.append(
            Admission(sequence.row, token_ids, sequence.prompt_len, sequence.sampling, sequence.samples, adapter)
        )
        step.plan.new_blocks += [NewBlocks(sequence.row, g, 0, table.copy()) for g, table in enumerate(tables.blocks)]
        return tables

    def _own_state(self, sequence: Sequence, count: int, step: SchedulerOutput) -> bool:
        """Ready any recurrent state for `count` more tokens. Return False if the sequence must sit the step out."""
        tables = sequence.tables
        if not (tables and tables.state):
            return True
        needed = max(self._committed_blocks(), self.allocator.growth(tables, tables.computed + count))
        if (copies := self.allocator.own_state(tables, self._pool.free - needed)) is None:
            return False
        step.plan.copies += copies
        step.plan.new_states.append((sequence.row, tables.state))
        step.pinned += [source for source, _ in copies]
        self._pin(tables.state, step)
        return True

    def _assign(self, sequence: Sequence, tables: BlockTables, count: int, step: SchedulerOutput) -> None:
        """Schedule `count` more tokens of a running sequence, and allocate their blocks."""
        start, end = tables.computed, tables.computed + count
        self._grow(sequence, tables, end, step)
        for table in tables.blocks:
            self._pin(table[start // self._layout.block_size :], step)
        step.sequences.append(sequence)
        step.plan.scheduled.append(
            ScheduledTokens(sequence.row, start, end, max(start, sequence.first_unscored), sequence.mask)
        )

    def _grow(self, sequence: Sequence, tables: BlockTables, length: int, step: SchedulerOutput) -> None:
        """Allocate the blocks that `length` tokens need, and tell the runner of them."""
        if self.allocator.growth(tables, length):
            places = len(tables.blocks[0])
            self.allocator.grow(tables, length)
            step.plan.new_blocks += [
                NewBlocks(sequence.row, g, places, t[places:]) for g, t in enumerate(tables.blocks)
            ]

    def _pin(self, blocks: list[int], step: SchedulerOutput) -> None:
        """Keep blocks from being reused until the step is over, even if their sequence is removed."""
        self._pool.retain(blocks)
        step.pinned += blocks

    def _committed_blocks(self) -> int:
        """Count the blocks that running sequences will still take for the tokens that they have already."""
        return sum(self._still_needs(s.tables, len(s.token_ids)) for s in self.running if s.tables)

    def _still_needs(self, tables: BlockTables, length: int) -> int:
        return max(0, self._layout.peak_blocks(length) - tables.held)

    def _free_row(self, sequence: Sequence) -> BlockTables:
        """Take a sequence out of the running batch, and return its block tables."""
        tables, sequence.tables = sequence.tables, None
        assert tables
        self.running.remove(sequence)
        self._free_rows.append(sequence.row)
        return tables

    def _add_reservation(self, tables: BlockTables, imminent: bool) -> KVReservation:
        reservation = KVReservation(tables, imminent)
        self._reservations[reservation] = None
        return reservation

    def _take_tables(self, reservation: KVReservation) -> BlockTables:
        """End a reservation, and return its block tables."""
        tables, reservation.tables = reservation.tables, None
        assert tables
        del self._reservations[reservation]
        return tables

    def _leave_reservation(self, sequence: Sequence) -> None:
        """Detach a sequence from its reservation, which is dropped once nobody else wants it."""
        if reservation := sequence.reservation:
            sequence.reservation, reservation.waiters = None, reservation.waiters - 1
            if not reservation.waiters and not reservation.imminent:
                self.drop(reservation)

    def _evict_reservation(self, to_running: bool) -> bool:
        """Drop the reservation whose loss costs least: the newest of those that are furthest from being used."""
        candidates = [
            reservation for reservation in reversed(self._reservations) if to_running or not reservation.imminent
        ]
        if candidates:
            self.drop(min(candidates, key=lambda reservation: reservation.imminent or reservation.waiters > 0))
        return bool(candidates)
