"""One token budget for every step. Holds no tensors and does no I/O.

A step closes the gap between the tokens that a sequence has and those that it has computed: for
running sequences first, then for waiting ones. But for `suspend`, any method may be called
while a step executes.
"""

from bisect import insort
from collections.abc import Callable
from operator import attrgetter

from llm_engine.cache.allocator import Allocator, Tables
from llm_engine.core.sequence import Hold, Sequence
from llm_engine.core.step import Admission, Drawn, NewBlocks, Outcome, Start, Step, Work
from llm_engine.spec.chain import TokenChain
from llm_engine.spec.config import EngineConfig

by_order = attrgetter("order")


class Scheduler:
    def __init__(self, config: EngineConfig) -> None:
        self.allocator = Allocator(config.layout, config.num_blocks, config.prefix_cache)
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self._layout, self._pool, self._budget = config.layout, self.allocator.pool, config.token_budget
        # Every running sequence is owed a token of each step.
        self._free_rows = list(reversed(range(min(config.max_num_seqs, config.token_budget))))
        self._holds: dict[Hold, None] = {}  # oldest first
        self._short_of_blocks = False

    def add(self, sequence: Sequence) -> None:
        if sequence.hold:
            sequence.hold.imminent = False
            sequence.hold.waiters += 1
        insort(self.waiting, sequence, key=by_order)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence in any state, and free what it holds."""
        if sequence.tables:
            self.allocator.release(self._vacate(sequence))
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
            self._leave_hold(sequence)

    def suspend(self, sequence: Sequence) -> Hold:
        """End a sequence between two steps, and keep the KV that it has."""
        if sequence.tables:
            return self._add_hold(self._vacate(sequence), imminent=True)
        # A waiting sequence has only what it was to start from.
        hold = sequence.hold or Hold(None)
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            hold.waiters, hold.imminent, sequence.hold = hold.waiters - 1, True, None
        return hold

    def reserve(self, chain: TokenChain, length: int, imminent: bool) -> Hold | None:
        """Set aside blocks for the KV of `length` tokens, if all of them are free now."""
        if self._short_of_blocks and self.waiting:
            return None
        while True:
            need = self._layout.peak_blocks(length + 1) - self.allocator.shared_blocks(chain, length)
            reserved = sum(self._still_needs(h.tables, h.tables.computed + 1) for h in self._holds if h.tables)
            if need + reserved + self._promised() <= self._pool.free:
                return self._add_hold(self.allocator.take(chain, length), imminent)
            if not imminent or self.running or self.waiting or not self._yield_hold(to_running=False):
                return None

    def drop(self, hold: Hold) -> None:
        if hold.tables:
            self.allocator.release(self._use_up(hold))

    def schedule(self, alone: Sequence | None = None) -> Step:
        """Plan a step for the sequences that may share one, or else for `alone` by itself."""

        def eligible(sequences: list[Sequence]) -> list[Sequence]:
            return [s for s in sequences if (s is alone if alone else not s.alone) and not s.awaits_mask]

        step, runnable = Step(), eligible(self.running)
        for sequence in runnable:
            assert sequence.tables
            self.allocator.trim(sequence.tables)
        spare = self._budget - len(runnable)
        for sequence in runnable:
            if tables := sequence.tables:  # else it was preempted for one before it
                count = min(len(sequence.token_ids) - tables.computed, 1 + spare)
                if self._make_room(sequence, tables, tables.computed + count, step):
                    self._assign(sequence, tables, count, step)
                    spare -= count - 1
        if not step.preempted:
            self._admit(eligible(self.waiting), spare, step)
        return step

    def update(self, step: Step, results: list[Drawn], on_computed: Callable[[Sequence], None]) -> list[Outcome]:
        """Apply a step. `on_computed` sees each prefill while it still has all the step's blocks."""
        outcomes = []
        for sequence, work, drawn in zip(step.sequences, step.plan.work, results, strict=True):
            if not sequence.tables:
                continue  # removed during the step
            if drawn.error:
                self.remove(sequence)
                outcomes.append(Outcome(sequence, [], ended=True, error=drawn.error))
                continue
            # Logits are not kept, so a sequence whose mask was late computes its last token again.
            self.allocator.advance(sequence.tables, work.end - drawn.deferred)
            if sequence.is_prefill:
                sequence.prompt_logprobs += drawn.prompt_logprobs
                on_computed(sequence)
            if drawn.deferred and sequence.mask:
                sequence.mask.missed = True
            elif work.end == len(sequence.token_ids):
                outcomes.append(self._conclude(sequence, drawn))
        self._pool.release(step.pinned)
        return outcomes

    def _conclude(self, sequence: Sequence, drawn: Drawn) -> Outcome:
        if sequence.is_prefill:
            if sequence.keep:
                sequence.hold = self.suspend(sequence)
            else:
                self.remove(sequence)
            return Outcome(sequence, drawn.tokens, ended=True)
        token_id = drawn.tokens[0].id
        sequence.token_ids.append(token_id)
        sequence.mask = None
        reason = sequence.sampling.finish_reason(token_id, len(sequence.token_ids) - sequence.prompt_len)
        if reason:
            self.remove(sequence)
        return Outcome(sequence, drawn.tokens, reason is not None, reason)

    def _make_room(self, sequence: Sequence, tables: Tables, length: int, step: Step) -> bool:
        while self.allocator.growth(tables, length) > self._pool.free:
            if self._yield_hold(to_running=True):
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

    def _admit(self, waiting: list[Sequence], spare: int, step: Step) -> None:
        self._short_of_blocks = False
        for sequence in waiting:
            if not spare or not self._free_rows:
                break
            # Only a sequence that has its blocks may pass one that waits for blocks.
            if self._short_of_blocks and not (sequence.hold and sequence.hold.tables):
                continue
            tables = self._start(sequence, step)
            while not tables and not self.running and self._yield_hold(to_running=False):
                tables = self._start(sequence, step)
            if tables:
                count = min(len(sequence.token_ids) - tables.computed, spare)
                self._assign(sequence, tables, count, step)
                spare -= count
            else:
                self._short_of_blocks = True

    def _start(self, sequence: Sequence, step: Step) -> Tables | None:
        """Give a waiting sequence a row and the KV that exists of it, if there is room for the rest."""
        length, hold = len(sequence.token_ids), sequence.hold
        found = self.allocator.longest_hit(sequence.chain, sequence.first_unscored)
        source = hold.tables if hold and hold.tables and hold.tables.computed >= found else None
        if hold and source:
            self.allocator.trim(source)
            found = source.computed
            copied = len(source.blocks) if hold.waiters > 1 and found % self._layout.block_size else 0
            shared = source.held - copied
        else:
            shared = self.allocator.shared_blocks(sequence.chain, found)
        headroom = self._layout.step_blocks(length, self._budget) if length - found > 1 else 0
        if self._layout.peak_blocks(length) - shared + headroom + self._promised() > self._pool.free:
            return None

        if not (hold and source):
            tables = self.allocator.take(sequence.chain, found)
        elif hold.waiters == 1:
            tables = self._use_up(hold)
            tables.chain = sequence.chain
        else:
            tables, copies = self.allocator.fork(source, sequence.chain)
            step.plan.copies += copies
            self._pin([block for block, _ in copies], step)
        self.waiting.remove(sequence)
        self._leave_hold(sequence)
        sequence.tables, sequence.row = tables, self._free_rows.pop()
        insort(self.running, sequence, key=by_order)
        step.started.append(Start(sequence, found, max(0, sequence.computed_before - found)))
        step.plan.admissions.append(
            Admission(sequence.row, sequence.token_ids.copy(), sequence.prompt_len, sequence.sampling, sequence.samples)
        )
        step.plan.new_blocks += [NewBlocks(sequence.row, g, 0, table.copy()) for g, table in enumerate(tables.blocks)]
        return tables

    def _assign(self, sequence: Sequence, tables: Tables, count: int, step: Step) -> None:
        start, end, places = tables.computed, tables.computed + count, len(tables.blocks[0])
        if self.allocator.growth(tables, end):
            self.allocator.grow(tables, end)
            step.plan.new_blocks += [
                NewBlocks(sequence.row, g, places, t[places:]) for g, t in enumerate(tables.blocks)
            ]
        for table in tables.blocks:
            self._pin(table[start // self._layout.block_size :], step)
        step.sequences.append(sequence)
        step.plan.work.append(Work(sequence.row, start, end, max(start, sequence.first_unscored), sequence.mask))

    def _pin(self, blocks: list[int], step: Step) -> None:
        self._pool.hold(blocks)
        step.pinned += blocks

    def _promised(self) -> int:
        """The blocks that running sequences will take for the tokens that they have already."""
        return sum(self._still_needs(s.tables, len(s.token_ids)) for s in self.running if s.tables)

    def _still_needs(self, tables: Tables, length: int) -> int:
        return max(0, self._layout.peak_blocks(length) - tables.held)

    def _vacate(self, sequence: Sequence) -> Tables:
        tables, sequence.tables = sequence.tables, None
        assert tables
        self.running.remove(sequence)
        self._free_rows.append(sequence.row)
        return tables

    def _add_hold(self, tables: Tables, imminent: bool) -> Hold:
        hold = Hold(tables, imminent)
        self._holds[hold] = None
        return hold

    def _use_up(self, hold: Hold) -> Tables:
        tables, hold.tables = hold.tables, None
        assert tables
        del self._holds[hold]
        return tables

    def _leave_hold(self, sequence: Sequence) -> None:
        if hold := sequence.hold:
            sequence.hold, hold.waiters = None, hold.waiters - 1
            if not hold.waiters and not hold.imminent:
                self.drop(hold)

    def _yield_hold(self, to_running: bool) -> bool:
        """Drop the hold whose loss costs least: the newest of those that are furthest from being used."""
        candidates = [hold for hold in reversed(self._holds) if to_running or not hold.imminent]
        if candidates:
            self.drop(min(candidates, key=lambda hold: hold.imminent or hold.waiters > 0))
        return bool(candidates)
