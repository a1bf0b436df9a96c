import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_engine.cache.layout import KVLayout
from llm_engine.cache.spec import KV
from llm_engine.planning.host_memory import STORE_HEADROOM, HostMemory, OtherParts, memory_limit_bytes
from llm_engine.planning.sizing import GIB, MIB, MemoryNeeds
from llm_engine.spec.errors import StartError

LAYOUT = KVLayout((KV(kv_heads=32, head_dim=64),) * 24, "bfloat16")  # of SmolLM2-1.7B
OTHERS = OtherParts(GIB, 0, 1)


def needs(weight_bytes=3264 * MIB):
    return MemoryNeeds("model", LAYOUT, weight_bytes, weight_bytes, 49_152, 8192, 256, 256)


def full_size(memory, needs, workers):
    """Returns a pool's size, and what the cluster takes once its pools and stores are full."""
    pool = memory.cpu_pool_budget(needs, workers).default_bytes
    store, _ = memory.after_workers(needs, workers, pool or 1)
    size, sized, unsized, *_ = memory.others
    stores = sized + unsized * STORE_HEADROOM * store
    return pool, size + needs.weight_bytes + workers * (needs.process_bytes + pool) + stores


def test_the_default_is_half_the_machine_but_holds_a_sequence_of_full_length():
    assert full_size(HostMemory(22 * GIB, 24 * GIB, None, OTHERS), needs(), 2)[1] == pytest.approx(12 * GIB)
    assert full_size(HostMemory(12 * GIB, 16 * GIB, None, OTHERS), needs(), 2)[0] == 8192 * LAYOUT.token_bytes


def test_weights_that_fill_half_the_machine_still_leave_room_for_a_batch():
    pool, _ = full_size(HostMemory(250 * GIB, 256 * GIB, None, OTHERS), needs(140 * GIB), 2)
    assert pool == 4 * 8192 * LAYOUT.token_bytes


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 64), st.integers(1, 64), st.integers(1, 8), st.integers(0, 4), st.integers(0, 2))
def test_a_limit_bounds_the_whole_cluster_or_the_start_is_refused(limit_gib, free_gib, workers, sized_gib, unsized):
    memory = HostMemory(free_gib * GIB, 64 * GIB, limit_gib * GIB, OtherParts(GIB, sized_gib * GIB, unsized))
    if needs().weight_bytes + workers * needs().process_bytes + sized_gib * GIB >= min(limit_gib - 1, free_gib) * GIB:
        with pytest.raises(StartError, match="does not fit"):
            full_size(memory, needs(), workers)
    else:
        pool, size = full_size(memory, needs(), workers)
        assert pool > 0 and size <= min(limit_gib, free_gib + 1) * GIB


def test_a_limit_is_read_with_its_unit():
    assert [memory_limit_bytes(each) for each in (None, "8GiB", "1.5 gb", GIB)] == [None, 8 * GIB, 15 * 10**8, GIB]
    for text, words in (("8", "give it a unit"), ("lots", "--memory: 'lots' is not a size"), (0, "not a size")):
        with pytest.raises(StartError, match=words):
            memory_limit_bytes(text)
