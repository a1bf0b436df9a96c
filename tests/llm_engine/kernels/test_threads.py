"""The thread team, on kernels that only record who ran them."""

import ctypes
import threading
import time
from collections import defaultdict
from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest
from llvmlite import ir

from llm_engine.backends.cpu import threads as team_code
from llm_engine.backends.cpu.codegen.flow import declare_tasks, loop
from llm_engine.backends.cpu.codegen.jit import Call, UncachedCall, optimise
from llm_engine.backends.cpu.codegen.values import I32, I64, Value, builder, call
from llm_engine.backends.cpu.decoder import CompiledDecoder
from llm_engine.backends.cpu.host import VARIANTS, host_arithmetic, instructions_for
from llm_engine.backends.cpu.threads import MEMBER_WORDS, STATE_WORDS, Program, ThreadTeam, run_helper, run_leader
from llm_engine.config import EngineOptions
from llm_engine.parallel.cores import BOARD_SLOTS, CoreShare
from tests.support.stepping import model_logprobs

ISA = instructions_for(host_arithmetic("float32"))
RUN_TASKS, TIMEOUT_S = 4, 20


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


def call_back(_isa, task, tasks, callback):
    declare_tasks(task, tasks.load())
    function = builder().inttoptr(callback.load().raw, ir.PointerType(ir.FunctionType(ir.VoidType(), [I64])))
    builder().call(function, [task.raw])


@pytest.fixture
def board(tmp_path):
    CoreShare.create_board(tmp_path / "board")
    return tmp_path / "board"


def signing():
    signatures = np.zeros((1, 120), np.int64)
    return Call(sign_slowly, ISA, signatures=signatures), signatures[0]


def python_kernel(tasks, function):
    """Return a kernel whose tasks call `function(task)`, on the team's own threads."""
    callback = ctypes.CFUNCTYPE(None, ctypes.c_int64)(function)
    address = ctypes.cast(callback, ctypes.c_void_p).value
    kernel = Call(call_back, ISA, tasks=np.array([tasks]), callback=np.array([address]))
    kernel.callback = callback  # It must live as long.
    return kernel


def run_with_helpers_asleep(team, kernel):
    """Run a kernel in the middle of a step, once every helper has gone to sleep."""

    def wait_for_sleep(_task):
        while not team._members[1:, team_code.ASLEEP].all():
            time.sleep(0.001)

    team.run(Program([python_kernel(2, lambda _task: None), python_kernel(1, wait_for_sleep), kernel]))


def meeting(threads):
    """Return a kernel whose tasks all wait until `threads` threads have begun one, and the tasks of each thread."""
    tasks_by_thread, all_came = defaultdict(list), threading.Event()

    def arrive(task):
        tasks_by_thread[threading.current_thread().name].append(task)
        if len(tasks_by_thread) >= threads or not all_came.wait(TIMEOUT_S):
            all_came.set()

    return python_kernel(threads * RUN_TASKS, arrive), tasks_by_thread


@pytest.fixture(scope="module")
def counting_team():
    """Return a function that opens a team whose code counts what it does, and the counts."""
    counts = np.zeros(2, np.int64)  # accesses to shared words, other than in a wait; the leader's wake-ups
    typed, wait, pthread = team_code._typed, team_code._wait, team_code._pthread

    def count(index):
        builder().atomic_rmw("add", I64(counts[index:].ctypes.data).inttoptr(ir.PointerType(I64)), I64(1), "monotonic")

    def counted_access(word):
        count(0)
        return typed(word)

    def uncounted_wait(*arguments):
        with patch.object(team_code, "_typed", typed):
            wait(*arguments)

    def counted_pthread(name, *objects):
        if name == "cond_signal":
            count(1)
        pthread(name, *objects)

    def counting_helper(*arguments, **arrays):
        with patch.multiple(team_code, _typed=counted_access, _wait=uncounted_wait):
            run_helper(*arguments, **arrays)

    def counting_leader(*arguments, **arrays):
        with patch.multiple(team_code, _typed=counted_access, _wait=uncounted_wait, _pthread=counted_pthread):
            run_leader(*arguments, **arrays)

    def open_team(threads):
        counts[:] = 0
        with patch.multiple(team_code, Call=UncachedCall, run_helper=counting_helper, run_leader=counting_leader):
            return closing(ThreadTeam(ISA, CoreShare(threads)))

    return open_team, counts


@pytest.mark.parametrize("threads", [1, 2, 7, 23])
def test_each_task_runs_once_and_in_its_turn_while_the_share_keeps_changing(threads, board):
    counts = np.random.default_rng(0).integers(0, 17, 200)
    cores, other = CoreShare(threads, board, 0, host_cores=threads), CoreShare(threads, board, 1)
    totals, expected = np.zeros((2, len(counts) + 1, 16), np.int64)
    calls = [
        Call(add_previous, ISA, count=counts[at:], previous=totals[at : at + 1], totals=totals[at + 1 :])
        for at in range(len(counts))
    ]
    program, stop, rounds = Program(calls), threading.Event(), 200 if threads < 10 else 20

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


@pytest.mark.parametrize("threads", [16, 256])
def test_a_kernels_overhead_for_each_thread_does_not_grow_with_the_threads(counting_team, threads):
    open_team, counts = counting_team
    kernel, tasks_by_thread = meeting(threads)
    with open_team(threads) as team:
        run_with_helpers_asleep(team, kernel)
        accesses, wakes_by_leader = counts
    assert len(tasks_by_thread) == threads
    assert accesses < 150 * threads
    assert wakes_by_leader <= 12  # four as the step begins, and four for each kernel with several tasks


def test_the_leader_does_all_that_stalled_helpers_have_left_even_beyond_many_empty_runs():
    threads, done, in_time = 40, [], []
    all_stalled, rest_is_done = threading.Barrier(threads, timeout=TIMEOUT_S), threading.Event()
    # The first 20 helpers stall in the last task of their runs, and the others in the first.
    stalling = {helper * RUN_TASKS + (RUN_TASKS - 1 if helper <= 20 else 0) for helper in range(1, threads)}

    def work(task):
        if task == 0 or task in stalling:
            all_stalled.wait()
        if task in stalling:
            in_time.append(rest_is_done.wait(TIMEOUT_S))
        done.append(task)
        if len(done) == threads * RUN_TASKS - len(stalling):
            rest_is_done.set()

    with closing(ThreadTeam(ISA, CoreShare(threads))) as team:
        run_with_helpers_asleep(team, python_kernel(threads * RUN_TASKS, work))
    assert in_time == [True] * len(stalling)
    assert sorted(done) == list(range(threads * RUN_TASKS))


def test_many_cores_that_come_back_join_the_kernel_that_is_running(board):
    threads, names = 40, set()
    cores, other = CoreShare(threads, board, 0, threads), CoreShare(threads, board, 1)

    def work(_task):
        names.add(threading.current_thread().name)
        if len(names) == threads // 2:
            other.set_busy(False)
        if len(names) < threads:
            time.sleep(0.005)

    other.set_busy(True)
    with closing(ThreadTeam(ISA, cores)) as team:
        team.run(Program([python_kernel(threads * 200, work)]))
    assert len(names) == threads


@pytest.mark.parametrize(("chosen", "tokens", "expected"), [(None, 1, 3), (None, 32, 6), (None, 500, 8), (8, 1, 8)])
@pytest.mark.slow
def test_a_small_model_takes_only_the_threads_that_it_has_work_for_unless_they_are_chosen(chosen, tokens, expected):
    from llm_engine.planning.plan import plan_engine  # The emulated Arm runs this file, and cannot import these.
    from tests.support.checkpoints import tiny_checkpoint

    options = EngineOptions(str(tiny_checkpoint("llama", hidden_size=96)), device="cpu", token_budget=512)
    config = plan_engine(options)
    kernel, signatures = signing()
    with closing(CompiledDecoder(config, CoreShare(chosen, host_cores=8))) as model:
        model.program = Program([kernel])
        model_logprobs(model, config, [[3] * tokens], tokens)
    assert len(set(signatures)) == expected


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
