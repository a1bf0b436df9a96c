import os
import subprocess
import sys

import pytest

from llm_engine.parallel.cores import BOARD_SLOTS, CoreShare, quota_cores


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, None),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"pods/one/cpu.max": "800000 100000\n", "pods/cpu.max": "50000 100000\n"}, 1),
        ({"pods/other/cpu.max": "100000 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_the_tightest_quota_above_the_process_counts(tmp_path, files, cores):
    for name, text in (files | {"membership": "0::/pods/one\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert quota_cores(tmp_path, tmp_path / "membership") == cores


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_threads_follow_the_affinity():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    report = "from llm_engine.parallel.cores import CoreShare; print(CoreShare().threads)"
    assert subprocess.check_output([sys.executable, "-c", f"{pin}; {report}"], text=True) == "1\n"


def test_workers_see_each_others_flags_and_a_dead_ones_can_be_cleared(tmp_path):
    board = tmp_path / "board"
    CoreShare.create_board(board)
    first, last = CoreShare(2, board, 0), CoreShare(2, board, BOARD_SLOTS - 1)
    last.set_busy(True)
    assert first.flags[:] == bytes(BOARD_SLOTS - 1) + b"\1"
    CoreShare.clear(board, last.slot)
    assert first.flags[:] == bytes(BOARD_SLOTS)
    with pytest.raises(ValueError, match="at most 256 workers"):
        CoreShare(2, board, BOARD_SLOTS)
