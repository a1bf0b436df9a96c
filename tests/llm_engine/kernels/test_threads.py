"""The thread team, on kernels that only record who ran them."""

import threading
import time
from contextlib import closing

import numpy as np
import pytest

from llm_engine.backends.cpu.codegen.flow import declare_tasks, loop
from llm_engine.backends.cpu.codegen.jit import Call, optimise
from llm_engine.backends.cpu.codegen.values import I32, I64, Value, call
from llm_engine.backends.cpu.host import VARIANTS, host_arithmetic, instructions_for
from llm_engine.backends.cpu.threads import MEMBER_WORDS, STATE_WORDS, Program, ThreadTeam, run_helper, run_leader
from llm_engine.parallel.cores import BOARD_SLOTS, CoreShare

ISA = instructions_for(host_arithmetic("float32"))


def add_previous(_isa, task, count, previous, totals):
    """Wrong if a task runs twice or never, or starts before all of the kernel before it is done."""
    declare_tasks(task, count.load())
    with loop(0, totals.shape[1]) as index:
        totals[0, task].store((totals[0, task].load() + previous[0, index].load() + 1) % 1009)


def sign_slowly(_isa, task, signatures):
    declare_tasks(task, signatures.shape[1])
    call("usleep", I32, Value(I32(3000)))
    signatures[0, task].store(call("pthread_self", I64))


def set_flag(_isa, task, flag, busy):
    declare_tasks(task, 1)
    flag.store(busy)


@pytest.fixture
def board(tmp_path):
    CoreShare.create_board(tmp_path / "board")
    return tmp_path / "board"


def signing():
    signatures = np.zeros((1, 120), np.int64)
    return Call(sign_slowly, ISA, signatures=signatures), signatures[0]


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_each_task_runs_once_and_in_its_turn_while_the_share_keeps_changing(threads, board):
    counts = np.random.default_rng(0).integers(0, 17, 200)
    cores, other = CoreShare(threads, board, 0, host_cores=threads), CoreShare(threads, board, 1)
    totals, expected = np.zeros((2, len(counts) + 1, 16), np.int64)
    calls = [
        Call(add_previous, ISA, count=counts[at:], previous=totals[at : at + 1], totals=totals[at + 1 :])
        for at in range(len(counts))
    ]
    program, stop, rounds = Program(calls), threading.Event(), 200

    def flicker():
        while not stop.wait(0.0002):
            other.set_busy(not other.flags[1])

    with closing(ThreadTeam(ISA, cores)) as team:
        (flickering := threading.Thread(target=flicker)).start()
        for _ in range(rounds):
            team.run(program)
        stop.set()
        flickering.join()
        assert team.progress == rounds * len(calls)
    for _ in range(rounds):
        for at, count in enumerate(counts):
            expected[at + 1, :count] = (expected[at + 1, :count] + expected[at].sum() + 16) % 1009
    assert (totals == expected).all()


@pytest.mark.parametrize(
    ("host_cores", "busy_slots", "share"),
    [
        *((5, slots, share) for slots, share in [([], 5), ([9], 5), ([9, 255], 3), ([0], 2), (range(20), 1)]),
        *((32, range(9, 9 + busy), share) for busy, share in [(1, 5), (2, 5), (4, 5), (8, 4)]),
        (2, [], 2),
    ],
)
def test_a_worker_has_the_lesser_of_its_threads_and_its_share_of_the_host(board, host_cores, busy_slots, share):
    cores = CoreShare(5, board, 9, host_cores)
    for slot in busy_slots:
        cores.flags[slot] = 1
    kernel, signatures = signing()
    with closing(ThreadTeam(ISA, cores)) as team:
        team.run(Program([kernel]))
    assert len(set(signatures)) == cores.share() == share


def test_a_core_is_lent_and_taken_back_within_one_step(board):
    cores = CoreShare(2, board, 0, host_cores=2)
    others_flag = np.frombuffer(cores.flags, np.uint8)[1:]
    (before, first), (during, second), (after, third) = signing(), signing(), signing()
    wake, rest = (Call(set_flag, ISA, flag=others_flag, busy=busy) for busy in (1, 0))
    with closing(ThreadTeam(ISA, cores)) as team:
        team.run(Program([before, wake, during, rest, after]))
    assert [len(set(signatures)) for signatures in (first, second, third)] == [2, 1, 2]


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs a clock for each thread")
def test_helpers_sleep_between_steps_and_end_with_the_team():
    others = set(threading.enumerate())
    with closing(ThreadTeam(ISA, CoreShare(3))) as team:
        helpers = set(threading.enumerate()) - others
        team.run(Program([signing()[0]]))
        clocks = [time.pthread_getcpuclockid(helper.ident) for helper in helpers]
        used_s = sum(map(time.clock_gettime, clocks))
        time.sleep(0.3)
        assert sum(map(time.clock_gettime, clocks)) - used_s < 0.01
    assert len(helpers) == 2
    assert not any(helper.is_alive() for helper in helpers)


@pytest.mark.parametrize(("name", "machine", "pause"), [("neon", "aarch64", "isb"), ("avx2", "x86_64", "pause")])
def test_the_team_compiles_for_each_processor_and_pauses_as_it_spins(name, machine, pause):
    isa = next(each for each in VARIANTS if each.name == name)
    arrays = {"state": np.zeros(STATE_WORDS, np.int64), "members": np.zeros((2, MEMBER_WORDS), np.int64)}
    for bound in (Call(run_helper, ISA, **arrays), Call(run_leader, ISA, **arrays, board=np.zeros(BOARD_SLOTS, "u1"))):
        module, target = optimise(bound.specialisation._replace(isa=isa), "kernel", f"{machine}-unknown-linux-gnu")
        assert pause in target.emit_assembly(module).split()
