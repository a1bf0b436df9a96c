import os
import subprocess
import sys

import pytest

from llm_engine.parallel.cores import BOARD_SLOTS, CoreShare, physical_cores
from llm_engine.spec.control_groups import memory_limits, quota_cores


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, None),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "199000 100000\n"}, 1),
        ({"pods/one/cpu.max": "800000 100000\n", "pods/cpu.max": "50000 100000\n"}, 1),
        ({"pods/other/cpu.max": "100000 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({"cpu,cpuacct/pods/cpu.cfs_quota_us": "200000\n", "cpu,cpuacct/pods/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/pods/one/cpu.cfs_quota_us": "200000\n", "cpu/pods/one/cpu.cfs_period_us": "50000\n"}, 4),
    ],
)
def test_the_tightest_quota_above_the_process_counts(tmp_path, files, cores):
    write(tmp_path, files | {"membership": "4:cpuset:/\n3:cpu,cpuacct:/pods/one\n0::/pods/one\n"})
    assert quota_cores(tmp_path, tmp_path / "membership") == cores


@pytest.mark.parametrize(
    ("files", "limits"),
    [
        ({"pod/app/memory.max": "max\n", "pod/app/memory.current": "10\n"}, []),
        ({"memory.max": "max\n", "memory.high": "800\n", "memory.current": "10\n"}, [(800, 790)]),
        (
            {
                "pod/memory.max": "1000\n",
                "pod/memory.current": "900\n",
                "pod/memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n",
            },
            [(1000, 400)],
        ),
        (
            {
                "memory/job/step/memory.limit_in_bytes": "500\n",
                "memory/job/step/memory.usage_in_bytes": "450\n",
                "memory/job/step/memory.stat": "inactive_file 5\ntotal_inactive_file 20\n",
            },
            [(500, 70)],
        ),
        (
            {
                "memory/memory.limit_in_bytes": "9223372036854771712\n",
                "memory/memory.usage_in_bytes": "100\n",
                "memory/memory.stat": "hierarchical_memory_limit 600\n",
            },
            [(600, 500)],
        ),
    ],
)
def test_a_containers_memory_limit_counts_and_its_file_cache_does_not(tmp_path, files, limits):
    write(tmp_path, files | {"membership": "5:memory:/job/step\n0::/pod/app\n"})
    assert memory_limits(tmp_path, tmp_path / "membership") == limits


@pytest.mark.parametrize(("cpuset", "cores"), [({0, 4}, 1), ({0, 1}, 2), ({0, 1, 4, 5}, 2), (range(8), 4), ({8, 9}, 2)])
def test_the_hardware_threads_of_a_core_count_once_in_a_cpuset(tmp_path, cpuset, cores):
    write(tmp_path, {f"cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}\n" for n in range(8)})
    assert physical_cores(cpuset, tmp_path) == cores


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_threads_follow_the_affinity():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    report = "from llm_engine.parallel.cores import CoreShare; print(CoreShare().threads)"
    assert subprocess.check_output([sys.executable, "-c", f"{pin}; {report}"], text=True) == "1\n"


def test_a_worker_is_in_the_way_only_of_its_one_busy_neighbours_urgent_prompt(tmp_path):
    CoreShare.create_board(board := tmp_path / "board")
    own, urgent, third = (CoreShare(board=board, slot=slot, host_cores=4) for slot in range(3))
    capped = CoreShare(2, board, 3, host_cores=4)
    own.set_busy(True), urgent.set_busy(True)
    assert not own.is_in_the_way
    urgent.set_urgent(True)
    assert (own.is_in_the_way, urgent.is_in_the_way) == (True, False)
    own.set_busy(False)
    assert (own.is_in_the_way, capped.is_in_the_way) == (True, False)
    third.set_busy(True)
    assert not own.is_in_the_way
    third.set_busy(False)
    CoreShare.clear(board, urgent.slot)
    urgent.set_busy(True)
    assert not own.is_in_the_way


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
