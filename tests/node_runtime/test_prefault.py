import mmap
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from kv_store.connector import Item
from llm_engine.backends.cpu.memory import zeros
from llm_engine.cache.pool import BlockPool
from llm_engine.parallel.cores import CoreShare
from node_runtime.prefault import AHEAD_TOKENS, Prefaulter, regions_of
from tests.support.local_cluster import wait_until
from tests.support.stores import running_store, vineyard_used_bytes

MIB = 1 << 20
SIZE_BYTES = 64 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can be asked to provide pages")
def test_memory_is_provided_a_little_ahead_of_use_once_no_worker_is_busy():
    memory, blocks, cores = zeros(np.uint8, SIZE_BYTES), BlockPool(63), CoreShare(1)
    memory[:3] = 1, 2, 3

    def resident_mib():
        with open("/proc/self/pagemap", "rb") as pages:
            pages.seek(memory.ctypes.data // mmap.PAGESIZE * 8)
            entries = np.frombuffer(pages.read(SIZE_BYTES // mmap.PAGESIZE * 8), np.uint64)
        return int((entries >> 63).sum()) * mmap.PAGESIZE // MIB

    regions = regions_of(SimpleNamespace(memory=lambda: memory), blocks, ["has no memory"])
    cores.set_busy(True)
    with closing(Prefaulter(regions, 8 * MIB // AHEAD_TOKENS, cores, lambda: blocks.held)) as prefaulter:
        prefaulter.start()
        time.sleep(0.1)
        assert resident_mib() <= 2
        cores.set_busy(False)
        wait_until(lambda: resident_mib() >= 8)
        assert max(blocks.allocate() for _ in range(20)) == 20
        wait_until(lambda: resident_mib() >= 28)
        assert regions[0].touched_bytes == 28 * MIB and resident_mib() <= 30
    assert memory[:4].tolist() == [1, 2, 3, 0]


def test_vineyard_tells_its_memory_and_its_use_and_is_left_no_blob():
    with running_store("vineyard", SIZE_BYTES) as store, store.connector() as connector:
        before = vineyard_used_bytes(store)
        (region,) = regions_of(None, BlockPool(1), [connector])
        assert region.memory().nbytes >= SIZE_BYTES
        assert vineyard_used_bytes(store) == before
        assert connector.put([Item(bytes(32), MIB)], lambda *_: True, 60) == [None]
        assert region.used_bytes() - before >= MIB
