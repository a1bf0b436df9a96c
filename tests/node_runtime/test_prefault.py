import mmap
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from llm_engine.kernels.memory import zeros
from llm_engine.parallel.cores import CoreShare
from node_runtime.prefault import prefault
from tests.support.local_cluster import wait_until
from tests.support.stores import running_store, vineyard_used_bytes

SIZE_BYTES = 64 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can be asked to provide pages")
def test_memory_is_provided_once_no_worker_is_busy_and_keeps_its_content():
    region, cores = zeros(np.uint8, SIZE_BYTES), CoreShare(1)
    region[:3] = 1, 2, 3

    def resident_bytes():
        with open("/proc/self/pagemap", "rb") as pages:
            pages.seek(region.ctypes.data // mmap.PAGESIZE * 8)
            entries = np.frombuffer(pages.read(SIZE_BYTES // mmap.PAGESIZE * 8), np.uint64)
        return int((entries >> 63).sum()) * mmap.PAGESIZE

    cores.set_busy(True)
    prefault([SimpleNamespace(memory=lambda: region), "has no memory"], cores)
    time.sleep(0.2)
    assert resident_bytes() < SIZE_BYTES // 2
    cores.set_busy(False)
    wait_until(lambda: resident_bytes() > SIZE_BYTES // 2)
    assert region[:4].tolist() == [1, 2, 3, 0]


def test_finding_vineyards_memory_leaves_no_blob():
    with running_store("vineyard", SIZE_BYTES) as store, store.connector() as connector:
        before = vineyard_used_bytes(store)
        assert connector.memory().nbytes >= SIZE_BYTES
        assert vineyard_used_bytes(store) == before
