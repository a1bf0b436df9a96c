"""The scheduler and the allocator keep recurrent state as they keep KV, on a fake model that exposes any misuse."""

import pytest

from llm_engine.cache.layout import Roi
from llm_engine.core.sequence import SequenceGroup
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling, TokenMask
from tests.llm_engine.test_scheduler import DOCUMENTS, Bench, origin_of
from tests.support.fake_model import expected, fake_mask

GRID = 128


def found_tokens(bench, prompt):
    bench.add(origin_of(prompt))
    return bench.run()[0].started[0].cached_tokens


@pytest.mark.parametrize(("shared", "more", "found"), [(127, 9, 0), (128, 0, 0), (128, 1, 128), (300, 9, 256)])
def test_a_hit_ends_at_the_last_snapshot_before_the_last_token(shared, more, found):
    bench = Bench(snapshot_tokens=GRID, token_budget=100)
    found_tokens(bench, DOCUMENTS[0][:310])
    assert found_tokens(bench, DOCUMENTS[0][:shared] + [31] * more) == found
    assert bench.answered == 2


def test_decoding_leaves_snapshots_too():
    bench = Bench(snapshot_tokens=GRID)
    bench.add(origin_of(DOCUMENTS[0][:120], max_tokens=20))
    [turn] = bench.run()[-1].sequences
    assert found_tokens(bench, [*turn.token_ids, 1, 2, 3]) == GRID


def test_a_full_pool_gives_up_a_snapshot_and_preempts_nobody():
    bench = Bench(snapshot_tokens=GRID, num_blocks=26, token_budget=400)
    for document in DOCUMENTS:
        bench.add(origin_of(document[:100], max_tokens=60))
    steps = bench.run()
    assert max(len(step.sequences) for step in steps) == 2
    assert not any(step.preempted for step in steps)
    assert bench.answered == 2


def test_samples_copy_the_state_of_their_prompt_and_recompute_nothing():
    bench = Bench(snapshot_tokens=GRID, token_budget=128, prefix_cache=False)
    bench.add(origin_of(DOCUMENTS[0][:100], n=4))
    steps = bench.run()
    assert [len(step.sequences) for step in steps] == [1, 4, 4, 4]
    assert (bench.answered, sum(start.recomputed_tokens for step in steps for start in step.started)) == (4, 0)


def test_a_state_is_not_written_while_a_transfer_reads_it():
    bench = Bench(snapshot_tokens=GRID, token_budget=50)
    sequence, allocator = bench.add(origin_of(DOCUMENTS[0][:90])), bench.scheduler.allocator
    bench.begin(), bench.finish()
    blocks = allocator.locate(sequence.chain, sequence.tables, Roi(bench.config.layout.state_group, 50, 50))
    allocator.pool.retain(blocks)
    before = bench.runner.model._blocks()[blocks]
    others = [allocator.pool.allocate() for _ in range(allocator.pool.free - 3)]
    assert not bench.begin().sequences, "without room for a copy, it waits"
    allocator.pool.release(others)
    bench.run()
    assert (bench.runner.model._blocks()[blocks] == before).all()
    assert bench.answered == 1


def test_a_token_whose_mask_was_late_enters_the_state_once():
    bench = Bench(snapshot_tokens=GRID)
    prompt, sampling = DOCUMENTS[0][:30], Sampling(max_tokens=1, grammar="fake")
    sequence = bench.add(SequenceGroup(EngineRequest("", prompt, sampling)))
    sequence.mask = TokenMask()
    bench.begin(), bench.finish()
    assert sequence.tables.computed == 29
    sequence.mask.value = fake_mask([])
    [sampled] = bench.runner.execute(bench.begin().plan)
    assert [token.id for token in sampled.tokens] == expected(bench.config, prompt, sampling)
