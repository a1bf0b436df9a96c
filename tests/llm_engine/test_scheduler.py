"""The scheduler and the hybrid allocator, driven by a fake model whose tokens expose any misuse of a block."""

from collections import Counter

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from llm_engine.cache.allocator import BlockAllocator
from llm_engine.cache.layout import KVLayout
from llm_engine.cache.spec import KV
from llm_engine.core.runner import ModelRunner
from llm_engine.core.scheduler import Scheduler
from llm_engine.core.sequence import SequenceGroup
from llm_engine.sampling.sampler import sample as sample_on_host
from llm_engine.spec.chain import TokenChain
from llm_engine.spec.costs import StepCosts
from llm_engine.spec.precedence import Precedence
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling, TokenMask
from tests.support.fake_model import FakeModel, expected, fake_config, fake_mask

DOCUMENTS = [[(i * i + d) % 31 for i in range(400)] for d in range(2)]


def origin_of(prompt, max_tokens=4, order=0.0, salt="", n=1, **precedence):
    request = EngineRequest("", prompt, Sampling(max_tokens, temperature=1.0), n, salt)
    return SequenceGroup(request, precedence=Precedence(due_s=order, **precedence))


class Bench:
    """Steps a scheduler in two halves, so that other calls can come between them."""

    def __init__(self, **options):
        self.config = fake_config(**options)
        self.scheduler, self.runner = Scheduler(self.config), ModelRunner(self.config, FakeModel(self.config))
        self.live, self.step, self.answered = {}, None, 0

    def add(self, origin):
        sequence = origin.prefill(keep=True)
        self.live[sequence] = origin
        self.scheduler.add(sequence)
        return sequence

    def begin(self):
        self.step = self.scheduler.schedule()
        assert sum(each.end - each.start for each in self.step.plan.scheduled) <= self.config.token_budget
        return self.step

    def finish(self):
        step, self.step = self.step, None
        for outcome in self.scheduler.update(step, self.runner.execute(step.plan), lambda _: None):
            sequence, origin = outcome.sequence, self.live[outcome.sequence]
            if outcome.ended:
                del self.live[sequence]
            if sequence.is_prefill:
                for sample, token in enumerate(outcome.tokens):
                    self.live[resumed := origin.resume(sample, token.id, sequence.reservation)] = origin
                    self.scheduler.add(resumed)
            elif outcome.ended:
                wanted = expected(self.config, origin.token_ids, sequence.sampling, sequence.samples[0])
                assert sequence.token_ids[sequence.prompt_len :] == wanted
                self.answered += 1

    def run(self):
        steps = []
        while self.live:
            steps.append(self.begin())
            assert self.step.sequences or self.step.preempted, "what was admitted cannot finish"
            self.finish()
        return steps


class Machine(RuleBasedStateMachine):
    bench = None

    @initialize(
        windows=st.sampled_from([(None,), (8,), (None, 8), (None, None, 70, 70, 70), (2, 33, None)]),
        blocks=st.integers(8, 30),
        budget=st.sampled_from([5, 48, 128]),
        grid=st.sampled_from([0, 0, 64]),
    )
    def start(self, windows, blocks, budget, grid):
        blocks *= len(windows)
        self.bench = Bench(
            windows=windows, num_blocks=blocks, token_budget=budget, max_num_seqs=4, snapshot_tokens=grid
        )
        self.scheduler, self.allocator = self.bench.scheduler, self.bench.scheduler.allocator
        self.reservations = []

    @rule(document=st.integers(0, 1), length=st.integers(1, 400), output=st.integers(2, 70), n=st.integers(1, 3))
    def add(self, document, length, output, n):
        length = min(length, self.bench.config.max_model_len - 2)
        self.bench.add(
            origin_of(DOCUMENTS[document][:length], min(output, self.bench.config.max_model_len - length), n=n)
        )

    @rule(halves=st.integers(1, 25))
    def step(self, halves):
        for _ in range(halves):
            self.bench.finish() if self.bench.step else self.bench.begin()

    @rule(steps=st.integers(1, 8), length=st.integers(1, 40), right=st.integers(0, 40))
    def step_with_drafts(self, steps, length, right):
        """Each draft has the true tokens, but for one after the first `right`. The last step is left under way."""
        for _ in range(steps):
            if self.bench.step:
                self.bench.finish()
            step = self.bench.begin()
            for place, (sequence, scheduled) in enumerate(zip(step.sequences, step.plan.scheduled, strict=True)):
                if not sequence.is_prefill and scheduled.end == len(sequence.token_ids):
                    prompt = sequence.request.prompt_token_ids
                    true = prompt + expected(self.bench.config, prompt, sequence.sampling, sequence.samples[0])
                    draft = [token ^ (i == right) for i, token in enumerate(true[scheduled.end : -1])]
                    self.scheduler.add_draft(step, place, draft[:length])

    @precondition(lambda self: self.bench.live)
    @rule(choice=st.integers(0, 100))
    def abort(self, choice):
        sequence = list(self.bench.live)[choice % len(self.bench.live)]
        del self.bench.live[sequence]
        self.scheduler.remove(sequence)

    @rule(length=st.integers(1, 100), imminent=st.booleans())
    def reserve_and_scribble(self, length, imminent):
        """As a load does: it may write the reserved blocks at any moment, also during a step."""
        if reservation := self.scheduler.reserve(TokenChain([30] * length), length, imminent):
            reservation.imminent = False
            self.reservations.append(reservation)
            size = self.bench.config.layout.block_size
            for group, place in reservation.tables.unfilled:
                block = [*reservation.tables.blocks, reservation.tables.state][group][place]
                assert not self.bench.step or block not in self.bench.step.pinned
                self.bench.runner.model.values[block * size : (block + 1) * size] = -7

    @rule(document=st.integers(0, 1), at_most=st.integers(0, 400))
    def every_hit_equals_a_brute_force_search(self, document, at_most):
        chain, layout = TokenChain(DOCUMENTS[document]), self.bench.config.layout

        def usable(length):
            snapshot = [(chain.digest(length), layout.state_group + i) for i in range(layout.state_blocks)]
            return (not length or all(map(self.allocator.pool.find, snapshot))) and all(
                self.allocator.pool.find((chain.digest(token // 16 * 16 + 16), g))
                for g, group in enumerate(layout.groups)
                for token in range(group.first_needed_token(length), length)
            )

        assert self.allocator.longest_hit(chain, at_most) == max(filter(usable, range(0, at_most + 1, 16)))

    @invariant()
    def every_reference_has_an_owner(self):
        owners = [s.tables for s in self.scheduler.running] + [
            reservation.tables for reservation in self.scheduler._reservations
        ]
        counts = Counter(
            block for tables in owners for table in (*tables.blocks, tables.state) for block in table if block
        )
        counts.update(self.bench.step.pinned if self.bench.step else [])
        assert counts == {block: count for block, count in enumerate(self.allocator.pool._references) if count}
        assert self.allocator.pool.held == len(counts)

    def teardown(self):
        if self.bench:
            if self.bench.step:
                self.bench.finish()
            self.bench.run()
            for reservation in self.reservations:
                self.scheduler.drop(reservation)
            assert self.allocator.pool.held == 0


TestAnyOrderOfCalls = Machine.TestCase
TestAnyOrderOfCalls.settings = settings(
    max_examples=100, stateful_step_count=25, deadline=None, derandomize=True, phases=[Phase.generate]
)


def test_a_long_prompt_is_cut_to_the_budget_and_running_streams_go_first():
    bench = Bench(token_budget=32)
    bench.add(origin_of([1, 2, 3], max_tokens=9))
    bench.begin(), bench.finish()
    bench.add(origin_of(DOCUMENTS[0][:70], order=-1))
    counts = [[each.end - each.start for each in step.plan.scheduled] for step in bench.run()]
    assert counts[:4] == [[1, 31], [31, 1], [8, 1], [1, 1]]

    bench.add(origin_of([1, 2, 3], max_tokens=9))
    for _ in range(2):
        bench.begin(), bench.finish()
    bench.add(origin_of(DOCUMENTS[1][:70], order=-1))
    counts = [sorted(each.end - each.start for each in step.plan.scheduled) for step in bench.run()]
    assert counts[:3] == [[1, 31], [1, 31], [1, 8]]


def test_memory_pressure_preempts_the_newest_sequence():
    bench = Bench(num_blocks=6, prefix_cache=False)
    for order in range(2):
        bench.add(origin_of([order] * 30, max_tokens=40, order=order))
    assert {sequence.precedence.due_s for step in bench.run() for sequence in step.preempted} == {1}
    assert bench.answered == 2


@pytest.mark.parametrize(("length", "salt", "found"), [(64, "", 48), (65, "", 64), (65, "other", 0)])
def test_a_hit_stops_short_of_the_last_token_and_respects_the_salt(length, salt, found):
    bench = Bench()
    bench.add(origin_of(DOCUMENTS[0][:80]))
    bench.run()
    bench.add(origin_of(DOCUMENTS[0][:length], salt=salt))
    assert bench.run()[0].started[0].cached_tokens == found


def test_samples_share_their_prompts_blocks():
    bench = Bench(num_blocks=11, token_budget=128, prefix_cache=False)
    bench.add(origin_of(DOCUMENTS[0][:100], n=4))
    steps = bench.run()
    assert [len(step.sequences) for step in steps] == [1, 4, 4, 4]
    assert sum(start.recomputed_tokens for step in steps for start in step.started) == 0


def test_blank_blocks_go_first_and_then_tails_before_heads():
    allocator, chain = BlockAllocator(fake_config().layout, 6, prefix_cache=True), TokenChain(DOCUMENTS[0])
    tables = allocator.take(chain, 0)
    allocator.grow(tables, 64)
    allocator.advance(tables, 64)
    allocator.release(tables)
    hits = [allocator.pool.allocate() and allocator.longest_hit(chain, 64) for _ in range(6)]
    assert hits == [64, 64, 48, 32, 16, 0]


def test_uneven_layer_counts_are_padded():
    layout = KVLayout(tuple(KV(2, 4, window) for window in (8, 8, None, 8, 8, None, 8)), "bfloat16")
    assert [group.layers for group in layout.groups] == [(2, 5), (0, 1), (3, 4), (6,)]
    assert layout.padded_layers == 1


def test_a_hybrid_pool_takes_over_four_and_a_half_times_the_long_requests():
    def reservations(windows):
        layout = KVLayout(tuple(KV(3, 64, window) for window in windows), "bfloat16")
        scheduler = Scheduler(fake_config(windows, num_blocks=(2 << 30) // layout.block_bytes))
        return sum(bool(scheduler.reserve(TokenChain([i] * 4096), 4096, imminent=False)) for i in range(150))

    hybrid, full = reservations((128, 128, 128, 128, 128, None) * 5), reservations((None,) * 30)
    assert hybrid >= 4.5 * full > 0


def test_a_stream_does_not_wait_for_its_second_token_behind_the_next_prompt():
    bench = Bench(token_budget=32)
    bench.add(origin_of(DOCUMENTS[0][:40], order=0))
    bench.add(origin_of(DOCUMENTS[1][:200], order=1))
    sizes = [sorted(each.end - each.start for each in step.plan.scheduled) for step in bench.run()]
    assert sizes[:5] == [[32], [8, 24], [1, 31], [1, 31], [1, 31]]


def sizes_of(steps):
    return [sorted(each.end - each.start for each in step.plan.scheduled) for step in steps]


@pytest.mark.parametrize(
    ("limit_s", "sizes"), [(20.5, [[1, 9], [1, 9]]), (11.5, [[1, 1], [1, 2]]), (99, [[1, 31]] * 2)]
)
def test_a_prompt_fills_a_step_up_to_the_limit_and_never_stops(limit_s, sizes):
    bench = Bench(token_budget=32)
    bench.scheduler.costs = StepCosts(10, 1, 0, 1, 0)
    bench.add(origin_of(DOCUMENTS[0][:32], max_tokens=3, order=0))
    bench.add(origin_of(DOCUMENTS[1][:200], order=1))
    assert sizes_of([bench.begin()]) == [[32]]
    bench.finish()
    bench.scheduler.step_limits_s["stream"] = limit_s
    assert sizes_of(bench.run())[:2] == sizes


def test_slices_shrink_as_the_context_of_their_prompt_grows():
    bench = Bench(token_budget=64)
    costs = bench.scheduler.costs = StepCosts(10, 1, 0, 1, 0.01)
    bench.scheduler.step_limits_s["stream"] = 60
    bench.add(origin_of(DOCUMENTS[0], max_tokens=2))
    times = [costs.seconds(step.plan.shape) for step in bench.run()]
    assert all(54 < time < 65 for time in times[:-2]) and len(times) > 20


@pytest.mark.parametrize("first", [{"priority": -1}, {"tenant": "light", "load": 1}])
def test_a_waiting_prompt_passes_one_that_is_under_way(first):
    bench = Bench(token_budget=32)
    bench.add(origin_of(DOCUMENTS[0][:200], max_tokens=2, load=9))
    bench.begin(), bench.finish()
    bench.add(origin_of(DOCUMENTS[1][:70], max_tokens=2, order=5, **first))
    assert sizes_of(bench.run())[:3] == [[1, 31], [1, 31], [8, 24]]


def test_a_tenant_cannot_pass_another_by_priority():
    bench = Bench(token_budget=32)
    light = bench.add(origin_of(DOCUMENTS[0][:100], tenant="light", load=1, priority=9))
    bench.add(origin_of(DOCUMENTS[1][:100], tenant="heavy", load=5, priority=-9))
    assert bench.begin().sequences == [light]


def test_an_urgent_prompt_has_whole_steps_to_itself():
    bench = Bench(token_budget=32)
    bench.scheduler.step_limits_s["stream"] = 0.0
    bench.add(origin_of(DOCUMENTS[0][:200], max_tokens=2, load=9))
    bench.add(origin_of(DOCUMENTS[1][:40], max_tokens=2, tenant="light", urgent=True))
    assert sizes_of(bench.run())[:2] == [[32], [8]]


def test_other_tenants_streams_sit_out_the_steps_of_an_urgent_prompt():
    bench = Bench(token_budget=32)
    bench.add(origin_of([1, 2], max_tokens=9, load=9))
    for _ in range(2):
        bench.begin(), bench.finish()
    bench.add(origin_of(DOCUMENTS[1][:40], max_tokens=2, tenant="light", urgent=True))
    assert sizes_of(bench.run())[:3] == [[32], [8], [1, 1]]


@pytest.mark.parametrize(("urgent", "tokens", "preempts"), [(True, 30, True), (False, 30, False), (True, 155, False)])
def test_an_urgent_sequence_takes_blocks_from_a_tenant_that_holds_more(urgent, tokens, preempts):
    bench = Bench(num_blocks=10, token_budget=200)
    for order in range(2):
        bench.add(origin_of([order] * 65, max_tokens=10, order=order, load=9))
    for _ in range(2):
        bench.begin(), bench.finish()
    light = bench.add(origin_of([5] * tokens, max_tokens=2, tenant="light", urgent=urgent))
    steps = bench.run()
    assert sum(len(step.preempted) for step in steps) == preempts
    assert any(light in step.sequences for step in steps[:3]) == preempts


@pytest.mark.parametrize(("weight", "victim"), [(1, "many"), (4, "one")])
def test_memory_pressure_preempts_from_the_tenant_that_holds_most_for_its_weight(weight, victim):
    bench = Bench(num_blocks=10, prefix_cache=False)
    for order in range(2):
        bench.add(origin_of([order] * 30, max_tokens=40, order=order, tenant="many", weight=weight))
    bench.add(origin_of([5] * 30, max_tokens=40, order=2, tenant="one"))
    assert next(each for step in bench.run() for each in step.preempted).precedence.tenant == victim


def test_a_mask_that_arrives_between_two_samples_of_a_prefill_changes_no_token(monkeypatch):
    bench, sampling = Bench(), Sampling(1, temperature=2.0, grammar="fake")
    sequence = bench.add(SequenceGroup(EngineRequest("", [1, 2, 3], sampling, n=8)))
    sequence.mask, model = TokenMask(), bench.runner.model

    def step(batch, tasks):
        logits = model.forward(batch)
        first = sample_on_host(logits, tasks[:1])
        sequence.mask.value = fake_mask([])
        return first + sample_on_host(logits, tasks[1:])

    monkeypatch.setattr(model, "step", step)
    bench.begin(), bench.finish()
    [sampled] = bench.runner.execute(bench.begin().plan)
    wanted = [expected(bench.config, [1, 2, 3], sampling, index) for index in range(8)]
    assert [[token.id] for token in sampled.tokens] == wanted


@pytest.mark.parametrize(("limit_s", "rows"), [(11.0, 0), (14.5, 3), (999.0, 31)])
def test_drafts_get_the_time_that_a_step_has_left(limit_s, rows):
    bench = Bench(token_budget=32)
    bench.scheduler.costs = StepCosts(10, 1, 0, 1, 0)
    bench.add(origin_of([1, 2, 3], max_tokens=9))
    bench.begin(), bench.finish()
    bench.scheduler.step_limits_s["stream"] = limit_s
    assert bench.begin().draft_rows == rows
