"""Continuous batching with chunked prefill, under one budget of tokens and time for each step.

A sequence has tokens, and KV for the first `tables.computed` of them. `schedule` plans a step that closes this gap:

1. Each running sequence gets one token. One that has more to compute, such as a prompt, takes them from the budget.
   Prompts get them by their `Precedence`, so one that waits may pass one that is under way.
2. If the blocks run out, reservations are evicted, and then running sequences are preempted: those of the tenant that
   holds the most for its weight, and the last in order first.
3. Unless one was preempted, waiting sequences start in order, while there are rows, blocks and budget.

A prompt stops before an image until its owner has given it the embeddings, which are asked for once it has started.

While a tenant under its share has an urgent prompt, the steps are that tenant's alone. If an urgent sequence lacks
blocks, running sequences of a tenant that holds more are preempted for it.

`update` then applies the step's results. The scheduler holds no tensors and does no I/O. Any method but `suspend` may
be called while a step executes.
"""

from bisect import insort
from collections.abc import Callable, Hashable
from dataclasses import replace
from math import inf
from operator import attrgetter

from llm_engine.cache.allocator import BlockAllocator, BlockTables
from llm_engine.cache.recurrent import RecurrentAllocator
from llm_engine.config import EngineConfig
from llm_engine.core.budget import StepBudget
from llm_engine.core.ordering import by_precedence, of_tenants, sort_for_preemption, victim_for
from llm_engine.core.sequence import KVReservation, Sequence
from llm_engine.core.step import (
    Draft,
    NewBlocks,
    RowState,
    SampledTokens,
    ScheduledTokens,
    SchedulerOutput,
    SequenceOutput,
    StartedSequence,
)
from llm_engine.spec.chain import TokenChain
from llm_engine.spec.costs import StepCosts


class Scheduler:
    """The running and the waiting sequences, and the owner of their KV blocks and of all reservations."""

    def __init__(self, config: EngineConfig) -> None:
        allocator_class = RecurrentAllocator if config.layout.state else BlockAllocator
        self.allocator = allocator_class(config.layout, config.num_blocks, config.prefix_cache)
        self.running: list[Sequence] = []  # The last is preempted first.
        self.waiting: list[Sequence] = []  # sorted by `order`
        self.step_limits_s: dict[Hashable, float] = {}  # by owner. Prompts and drafts fill a step up to the least.
        self.costs = StepCosts()
        self._layout = config.layout
        self._pool = self.allocator.pool
        self._token_budget = config.token_budget
        # The planner leaves room in the budget for such an image beside all the rows.
        self._image_in_one_step = config.vision is not None and config.vision.bidirectional != "never"
        # Every running sequence is owed a token of each step, so the budget limits the rows too.
        self._free_rows = list(reversed(range(min(config.max_num_seqs, config.token_budget))))
        self._reservations: dict[KVReservation, None] = {}  # oldest first
        self._short_of_blocks = False  # In the last step, a waiting sequence did not fit.
        self._urgent_without_blocks: Sequence | None = None  # that sequence, if it is urgent

    @property
    def has_urgent_prompt(self) -> bool:
        return any(each.precedence.urgent and each.is_prefill for each in self.running + self.waiting)

    def add(self, sequence: Sequence) -> None:
        """Put a sequence into the waiting queue, by its order."""
        if sequence.reservation:
            sequence.reservation.imminent = False
            sequence.reservation.num_waiting += 1
        insort(self.waiting, sequence, key=attrgetter("order"))

    def remove(self, sequence: Sequence) -> None:
        """End a sequence in any state, and free what it holds."""
        if sequence.tables:
            self.allocator.release(self._leave_running(sequence))
        elif sequence in self.waiting:
            self._leave_waiting(sequence)

    def suspend(self, sequence: Sequence) -> KVReservation:
        """End a sequence between two steps, and keep the KV that it has."""
        if sequence.tables:
            return self._add_reservation(self._leave_running(sequence), imminent=True)
        reservation = sequence.reservation or KVReservation(None)  # A waiting one has only what it was to start from.
        reservation.imminent = True
        self.remove(sequence)
        return reservation

    # Planning a step

    def schedule(self, alone: Sequence | None = None) -> SchedulerOutput:
        """Plan a step for the sequences that may share one, or else for `alone` by itself."""
        if self._pool.free < self._pool.size // 2:
            sort_for_preemption(self.running)
        blocked, self._urgent_without_blocks = self._urgent_without_blocks, None
        if (
            blocked
            and self.running
            and blocked in self.waiting
            and (victim := victim_for(blocked, self.running, self.waiting))
        ):
            step = SchedulerOutput()
            self._preempt(victim, step)
            return step
        running, waiting = _eligible(self.running, alone), _eligible(self.waiting, alone)
        if any(group.window for group in self._layout.groups):
            for sequence in running:
                assert sequence.tables
                self.allocator.trim(sequence.tables)
        startable = waiting if self._free_rows and not self._short_of_blocks else []
        if urgent := [each for each in running + startable if each.precedence.urgent and each.is_prefill]:
            tenants = {each.precedence.tenant for each in urgent}
            step = self._schedule(of_tenants(running, tenants), of_tenants(waiting, tenants))
            step.is_urgent = True
            if step.has_plan or step.preempted:
                return step
        return self._schedule(running, waiting)

    def _schedule(self, running: list[Sequence], waiting: list[Sequence]) -> SchedulerOutput:
        # A stream that arrives with its KV gets its one token at once, and not after a prompt that is under way.
        resuming = [each for each in waiting if each.reservation and each.reservation.tables and not each.is_prefill]
        del resuming[len(self._free_rows) :]
        budget = self._budget_beside(running + resuming)
        prompts = [each for each in running if each.tables and len(each.token_ids) - each.tables.computed > 1]
        starting = [each for each in waiting if each not in resuming] if resuming else waiting
        starting = by_precedence(starting) if self._free_rows else []

        step = SchedulerOutput()
        self._schedule_running(running, self._slices(prompts, starting, budget), budget, step)
        if not step.preempted:
            self._schedule_waiting(resuming, starting, budget, step)
        step.draft_rows = budget.draft_rows
        return step

    def _budget_beside(self, sequences: list[Sequence]) -> StepBudget:
        """Return what is left of a step once each of these has one token."""
        seconds = min(self.step_limits_s.values(), default=inf)
        if seconds < inf:
            seconds -= self.costs.decode_s(len(sequences), sum([len(each.token_ids) for each in sequences]))
        return StepBudget(self._token_budget - len(sequences), seconds, self.costs)

    def _slices(self, prompts: list[Sequence], waiting: list[Sequence], budget: StepBudget) -> dict[Sequence, int]:
        """Return the further tokens of each running prompt, which leave room for waiting prompts that go before it."""
        if not prompts:
            return {}
        slices: dict[Sequence, int] = {}
        left = replace(budget)
        startable = [] if self._short_of_blocks else waiting[: len(self._free_rows)]
        for sequence in by_precedence(prompts + startable):
            if sequence.tables:
                start = sequence.tables.computed + 1
                count = slices[sequence] = left.slice(sequence, start)
            else:
                start = self._known_tokens(sequence)
                count = left.slice(sequence, start)
            left.spend(sequence, start, count)
            if len(slices) == len(prompts):
                break
        return slices

    def _known_tokens(self, sequence: Sequence) -> int:
        """Count the tokens of a waiting sequence whose KV is here."""
        reserved = sequence.reservation.tables if sequence.reservation else None
        num_cached_tokens = self.allocator.longest_hit(sequence.chain, sequence.first_needed_logits)
        return max(num_cached_tokens, reserved.computed if reserved else 0)

    def _schedule_running(
        self, running: list[Sequence], slices: dict[Sequence, int], budget: StepBudget, step: SchedulerOutput
    ) -> None:
        """Give each running sequence one token, and each prompt its slice besides."""
        block_size = self._layout.block_size
        last_blocks = []
        for sequence in running:
            if not (tables := sequence.tables):
                continue  # It was preempted for one before it.
            start, end = tables.computed, len(sequence.token_ids)
            fits_last_block = end - start == 1 and start // block_size + 1 == len(tables.blocks[0])
            if fits_last_block and not (tables.state or sequence.embeddings):
                # The fast path of nearly every decode: its one token fits into its last block.
                for table in tables.blocks:
                    last_blocks.append(table[-1])
                step.sequences.append(sequence)
                step.plan.scheduled.append(ScheduledTokens(sequence.row, start, end, start, sequence.mask))
                continue
            count = 1 + min(slices.get(sequence, 0), budget.tokens)  # An image may have taken more than its slice.
            if not (num_scheduled_tokens := self._step_tokens(sequence, count, budget)):
                continue
            end = start + num_scheduled_tokens
            has_room = self._make_room(sequence, tables, end, step)
            if has_room and self._schedule_tokens(sequence, tables, end, step) and num_scheduled_tokens > 1:
                budget.spend(sequence, start + 1, num_scheduled_tokens - 1)
        self._pin(last_blocks, step)

    def _step_tokens(self, sequence: Sequence, count: int, budget: StepBudget) -> int:
        """Return how many tokens a running sequence computes in place of `count`, given its snapshots and images."""
        assert sequence.tables
        count = self.allocator.step_tokens(sequence.tables, count)
        return budget.fit_to_images(sequence, sequence.tables.computed, count, self._image_in_one_step)

    def _make_room(self, sequence: Sequence, tables: BlockTables, length: int, step: SchedulerOutput) -> bool:
        """Free blocks for `length` tokens, by eviction and then preemption. Return whether the sequence can run."""
        while self.allocator.growth(tables, length) > self._pool.free:
            if self._evict_reservation(even_imminent=True):
                continue
            if len(self.running) == 1:
                return False  # A sequence always fits by itself, so transfers must be pinning blocks for a moment.
            victim = self.running[-1]
            self._preempt(victim, step)
            if victim is sequence:
                return False
        return True

    def _preempt(self, victim: Sequence, step: SchedulerOutput) -> None:
        assert victim.tables
        victim.computed_before = max(victim.computed_before, victim.tables.computed)
        self.remove(victim)
        self.add(victim)
        step.preempted.append(victim)

    def _schedule_waiting(
        self, resuming: list[Sequence], starting: list[Sequence], budget: StepBudget, step: SchedulerOutput
    ) -> None:
        """Start waiting sequences in order, while there are rows, blocks and budget. The resuming ones need none."""
        self._short_of_blocks = False
        for index, sequence in enumerate(resuming + starting):
            is_resuming = index < len(resuming)
            if not self._free_rows or not (is_resuming or budget.slice(sequence, 0)):
                break
            if self._short_of_blocks and not (sequence.reservation and sequence.reservation.tables):
                continue  # Only a sequence that has its blocks may pass one that waits for blocks.
            tables = self._allocate(sequence, step)
            while not tables and not self.running and self._evict_reservation(even_imminent=False):
                tables = self._allocate(sequence, step)
            if not tables:
                self._short_of_blocks = True
                if sequence.precedence.urgent:
                    self._urgent_without_blocks = sequence
                continue
            self._start(sequence, tables, step)
            start = tables.computed
            count = 1 if is_resuming else max(1, budget.slice(sequence, start))
            if not (num_scheduled_tokens := self._step_tokens(sequence, count, budget)):
                continue
            if not is_resuming or num_scheduled_tokens > 1:
                budget.spend(sequence, start, num_scheduled_tokens)
            is_scheduled = self._schedule_tokens(sequence, tables, start + num_scheduled_tokens, step)
            assert is_scheduled, "a sequence starts only if there is room to copy its state"

    def _allocate(self, sequence: Sequence, step: SchedulerOutput) -> BlockTables | None:
        """Return tables with the KV that exists of a waiting sequence, or None if there is no room for the rest."""
        num_cached_tokens = self.allocator.longest_hit(sequence.chain, sequence.first_needed_logits)
        reservation = sequence.reservation
        if reservation and reservation.tables and reservation.tables.computed >= num_cached_tokens:
            return self._allocate_from(reservation, sequence, step)
        num_shared_blocks = self.allocator.shared_blocks(sequence.chain, num_cached_tokens)
        # A hit holds its snapshot of recurrent state while that is copied, which the headroom covers too.
        needs_headroom = len(sequence.token_ids) - num_cached_tokens > 1 or bool(self._layout.state)
        if not self._fits(sequence, num_shared_blocks, needs_headroom):
            return None
        return self.allocator.take(sequence.chain, num_cached_tokens)

    def _allocate_from(self, reserved: KVReservation, sequence: Sequence, step: SchedulerOutput) -> BlockTables | None:
        """Fork a reservation's tables, or take them over for the last sequence that waits for them."""
        source = reserved.tables
        assert source
        self.allocator.trim(source)
        must_fork = reserved.num_waiting > 1
        num_copied_blocks = 0
        if must_fork and source.computed % self._layout.block_size:
            num_copied_blocks += len(source.blocks)  # the part-filled last block of each layer group
        if must_fork or self.allocator.must_copy_state(source):
            num_copied_blocks += len(source.state)
        needs_headroom = len(sequence.token_ids) - source.computed > 1
        if not self._fits(sequence, source.held - num_copied_blocks, needs_headroom):
            return None
        if not must_fork:
            source.chain = sequence.chain
            return self._end_reservation(reserved)
        tables, copies = self.allocator.fork(source, sequence.chain)
        step.plan.copies += copies
        self._pin([block for block, _ in copies], step)
        return tables

    def _fits(self, sequence: Sequence, num_shared_blocks: int, needs_headroom: bool) -> bool:
        """Return whether the free blocks suffice for all of a sequence's tokens, beside the running sequences."""
        length = len(sequence.token_ids)
        num_blocks = self._layout.peak_blocks(length) - num_shared_blocks
        if needs_headroom:  # A step of many tokens holds more of each sliding window than a step of one.
            num_blocks += self._layout.step_blocks(length, self._token_budget)
        return num_blocks + self._committed_blocks() <= self._pool.free

    def _start(self, sequence: Sequence, tables: BlockTables, step: SchedulerOutput) -> None:
        """Move a sequence from the waiting queue into a row of the batch, and tell the runner of it."""
        self._leave_waiting(sequence)
        insort(self.running, sequence, key=attrgetter("order"))
        sequence.tables = tables
        sequence.row = self._free_rows.pop()
        num_recomputed_tokens = max(0, sequence.computed_before - tables.computed)
        step.started.append(StartedSequence(sequence, tables.computed, num_recomputed_tokens))
        token_ids = sequence.token_ids.copy()  # The runner has its own, on another thread.
        step.plan.admissions.append(RowState(sequence.row, sequence.request, token_ids, sequence.samples, []))
        for group, table in enumerate(tables.blocks):
            step.plan.new_blocks.append(NewBlocks(sequence.row, group, 0, table.copy()))

    def _schedule_tokens(self, sequence: Sequence, tables: BlockTables, end: int, step: SchedulerOutput) -> bool:
        """Schedule a sequence's tokens up to `end`. Return False if it must wait for room to copy its state."""
        if tables.state:
            num_spare_blocks = self._pool.free - max(self._committed_blocks(), self.allocator.growth(tables, end))
            if (copies := self.allocator.own_state(tables, num_spare_blocks)) is None:
                return False
            step.plan.copies += copies
            step.plan.new_states.append((sequence.row, tables.state))
            step.pinned += [source for source, _ in copies]  # The step takes over the sequence's references.
            self._pin(tables.state, step)
        start = tables.computed
        self._grow(sequence, tables, end, step)
        for table in tables.blocks:
            self._pin(table[start // self._layout.block_size :], step)
        logits_from = max(start, sequence.first_needed_logits)
        step.sequences.append(sequence)
        embeddings = sequence.embeddings.copy() or None
        step.plan.scheduled.append(
            ScheduledTokens(sequence.row, start, end, logits_from, sequence.mask, None, embeddings)
        )
        return True

    def add_draft(self, step: SchedulerOutput, index: int, token_ids: list[int]) -> None:
        """Add a draft to the sequence at `index` in a planned step, as far as it fits into blocks that nobody needs."""
        sequence, scheduled = step.sequences[index], step.plan.scheduled[index]
        if not (tables := sequence.tables):
            return
        num_tokens = self.allocator.step_tokens(tables, scheduled.end - scheduled.start + len(token_ids))
        end = scheduled.start + num_tokens
        if self.allocator.growth(tables, end) <= self._pool.free:
            num_old_blocks = len(tables.blocks[0])
            self._grow(sequence, tables, end, step)
            self._pin([block for table in tables.blocks for block in table[num_old_blocks:]], step)
        end = min(end, len(tables.blocks[0]) * self._layout.block_size)
        if end > scheduled.end:
            scheduled.draft = Draft(token_ids[: end - scheduled.end], [])

    # Applying a step

    def update(
        self, step: SchedulerOutput, results: list[SampledTokens], on_computed: Callable[[Sequence], None]
    ) -> list[SequenceOutput]:
        """Apply a step's results. `on_computed` sees each prefill while it still has all the step's blocks."""
        outputs = []
        for sequence, scheduled, sampled in zip(step.sequences, step.plan.scheduled, results, strict=True):
            if not sequence.tables:
                continue  # It was removed during the step.
            if scheduled.embeddings and scheduled.end >= sequence.request.images[-1].end:
                sequence.embeddings = {}
            if len(sampled.tokens) == 1 and not (sequence.is_prefill or scheduled.draft):
                # The fast path of nearly every row: it has decoded one token.
                sequence.token_ids.append(sampled.tokens[0].id)
                self.allocator.advance(sequence.tables, scheduled.end)
                outputs.append(self._output(sequence, sampled, 0))
                continue
            if sampled.error:
                self.remove(sequence)
                outputs.append(SequenceOutput(sequence, [], ended=True, error=sampled.error))
                continue
            has_caught_up = scheduled.end == len(sequence.token_ids)
            if not sequence.is_prefill:
                sequence.token_ids += [token.id for token in sampled.tokens]
            self.allocator.advance(sequence.tables, scheduled.computed_after(sampled))
            if scheduled.draft:
                self.allocator.shrink(sequence.tables)
            if sequence.is_prefill:
                sequence.prompt_logprobs += sampled.prompt_logprobs
                on_computed(sequence)
            if sampled.deferred and sequence.mask:
                sequence.mask.missed = True
            elif has_caught_up:
                outputs.append(self._output(sequence, sampled, scheduled.num_drafted))
        self.unpin(step)
        return outputs

    def _output(self, sequence: Sequence, sampled: SampledTokens, num_drafted: int) -> SequenceOutput:
        """Return the new tokens of a sequence that has computed all it had, and end it if it is finished."""
        if sequence.is_prefill:
            if sequence.keep_kv:
                sequence.reservation = self.suspend(sequence)
            else:
                self.remove(sequence)
            return SequenceOutput(sequence, sampled.tokens, ended=True, embedding=sampled.embedding)
        sequence.mask = None
        reason = sequence.sampling.finish_reason(sequence.token_ids[-1], len(sequence.token_ids) - sequence.prompt_len)
        if reason:
            self.remove(sequence)
        return SequenceOutput(sequence, sampled.tokens, reason is not None, reason, num_drafted)

    # Reservations

    def reserve(self, chain: TokenChain, length: int, imminent: bool) -> KVReservation | None:
        """Set aside blocks for the KV of `length` tokens, if they are free now, with room for one more token."""
        if self._short_of_blocks and self.waiting:
            return None
        while True:
            num_blocks = self._layout.peak_blocks(length + 1) - self.allocator.shared_blocks(chain, length)
            reserved = [reservation.tables for reservation in self._reservations if reservation.tables]
            num_blocks += sum(self._missing_blocks(tables, tables.computed + 1) for tables in reserved)
            if num_blocks + self._committed_blocks() <= self._pool.free:
                return self._add_reservation(self.allocator.take(chain, length), imminent)
            if not imminent or self.running or self.waiting or not self._evict_reservation(even_imminent=False):
                return None

    def drop(self, reservation: KVReservation) -> None:
        """Free a reservation's blocks, unless they have been taken or freed already."""
        if reservation.tables:
            self.allocator.release(self._end_reservation(reservation))

    def _add_reservation(self, tables: BlockTables, imminent: bool) -> KVReservation:
        reservation = KVReservation(tables, imminent)
        self._reservations[reservation] = None
        return reservation

    def _end_reservation(self, reservation: KVReservation) -> BlockTables:
        tables, reservation.tables = reservation.tables, None
        assert tables
        del self._reservations[reservation]
        return tables

    def _evict_reservation(self, even_imminent: bool) -> bool:
        """Drop the newest reservation, if possible of those not about to be used. Return whether there was one."""
        candidates = [each for each in reversed(self._reservations) if even_imminent or not each.imminent]
        if candidates:
            self.drop(min(candidates, key=lambda each: each.imminent or each.num_waiting > 0))
        return bool(candidates)

    # Rows and blocks

    def _leave_waiting(self, sequence: Sequence) -> None:
        """Take a sequence out of the waiting queue, and drop its reservation if nobody else wants that."""
        self.waiting.remove(sequence)
        if reservation := sequence.reservation:
            sequence.reservation = None
            reservation.num_waiting -= 1
            if not reservation.num_waiting and not reservation.imminent:
                self.drop(reservation)

    def _leave_running(self, sequence: Sequence) -> BlockTables:
        """Take a sequence out of the batch, and return its block tables."""
        tables, sequence.tables = sequence.tables, None
        assert tables
        self.running.remove(sequence)
        self._free_rows.append(sequence.row)
        return tables

    def _grow(self, sequence: Sequence, tables: BlockTables, length: int, step: SchedulerOutput) -> None:
        """Allocate the blocks that `length` tokens need, and tell the runner of them."""
        if self.allocator.growth(tables, length):
            num_old_blocks = len(tables.blocks[0])
            self.allocator.grow(tables, length)
            for group, table in enumerate(tables.blocks):
                step.plan.new_blocks.append(NewBlocks(sequence.row, group, num_old_blocks, table[num_old_blocks:]))

    def _pin(self, blocks: list[int], step: SchedulerOutput) -> None:
        """Keep blocks from being reused until the step is over, even if their sequence is removed."""
        self._pool.retain(blocks)
        step.pinned += blocks

    def unpin(self, step: SchedulerOutput) -> None:
        self._pool.release(step.pinned)
        step.pinned = []

    def _committed_blocks(self) -> int:
        """Count the blocks that running sequences will still take for the tokens that they have already."""
        return sum(self._missing_blocks(each.tables, len(each.token_ids)) for each in self.running if each.tables)

    def _missing_blocks(self, tables: BlockTables, length: int) -> int:
        return max(0, self._layout.peak_blocks(length) - tables.held)


def _eligible(sequences: list[Sequence], alone: Sequence | None) -> list[Sequence]:
    """Return the sequences that may take part in the step of `alone`, or else in a shared step."""
    if alone:
        return [alone] if alone in sequences and not (alone.awaits_mask or alone.awaits_image) else []
    # Testing each field first spares nearly every sequence the call of a property.
    return [
        each
        for each in sequences
        if not (each.isolated_until and each.is_isolated)
        and not (each.mask and each.awaits_mask)
        and not (each.request.images and each.awaits_image)
    ]
