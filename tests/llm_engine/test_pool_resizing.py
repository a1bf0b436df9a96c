import mmap
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_engine.cache.pool import BlockPool
from llm_engine.config import EngineOptions
from llm_engine.core.loader import load_model
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.plan import plan_engine
from tests.support.checkpoints import tiny_checkpoint

CAPACITY = 12
ACTIONS = st.tuples(st.sampled_from(["allocate", "cache", "share", "release", "resize"]), st.integers(0, CAPACITY))


def unused(pool):
    return {block for run in pool.unused_runs() for block in run}


@settings(derandomize=True, deadline=None)
@given(st.lists(ACTIONS, min_size=30, max_size=120))
def test_a_block_out_of_use_is_never_held_found_or_handed_out(actions):
    pool, references, keys = BlockPool(CAPACITY), Counter(), []
    for action, number in actions:
        held, out_before = sorted(references), unused(pool)
        if action in ("allocate", "cache") and pool.free:
            block = pool.allocate()
            assert block not in references and block not in out_before
            references[block] += 1
            if action == "cache":
                keys.append((bytes(len(keys)), 0))
                pool.index(block, keys[-1])
        elif action == "share" and held:
            pool.retain([block := held[number % len(held)]])
            references[block] += 1
        elif action == "release" and held:
            pool.release([block := held[number % len(held)]])
            references -= Counter([block])
        elif action == "resize":
            pool.resize(number)
        out = unused(pool)
        assert pool.held == len(references)
        assert pool.size == max(pool.limit, pool.held) == CAPACITY - len(out)
        assert out.isdisjoint(references) and out.isdisjoint(map(pool.find, keys))
        assert pool.first_unused == min(out, default=CAPACITY + 1)


def test_blank_blocks_go_first_and_then_the_least_recently_used():
    pool = BlockPool(6)
    for name in b"abc":
        pool.index(pool.allocate(), (bytes([name]), 0))
    pool.release([2, 1, 3])
    pool.resize(3)
    assert pool.unused_runs() == [range(4, 7)]
    pool.resize(2)
    assert pool.unused_runs() == [range(2, 3), range(4, 7)]
    assert pool.take_changes() == {(b"a", 0): True, (b"c", 0): True}


@pytest.mark.skipif(sys.platform != "linux", reason="macOS takes such pages back only when it needs them")
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_discarded_blocks_leave_the_process_and_the_others_keep_their_kv(backend):
    config = plan_engine(EngineOptions(str(tiny_checkpoint()), device="cpu", attention_backend=backend))
    layout = config.layout
    num_blocks = (32 << 20) // layout.block_bytes
    model = load_model(replace(config, num_blocks=num_blocks), CoreShare(1))
    slots = np.arange(num_blocks * layout.block_size, dtype=np.int32)
    heads = range(layout.kv_heads)
    model.kv.write(0, slots, heads, memoryview(b"\x01" * (len(slots) * layout.token_bytes)))
    run_blocks = 64 * mmap.PAGESIZE // layout.block_bytes
    runs = [range(start, start + run_blocks) for start in range(0, num_blocks - run_blocks, 2 * run_blocks)]
    before = psutil.Process().memory_full_info().rss
    model.kv.discard(runs)
    assert before - psutil.Process().memory_full_info().rss > 14 << 20
    kept = slots[slots // layout.block_size // run_blocks % 2 == 1]
    model.kv.read(0, kept, heads, memoryview(values := bytearray(len(kept) * layout.token_bytes)))
    assert values.count(1) == len(values)
    model.close()
