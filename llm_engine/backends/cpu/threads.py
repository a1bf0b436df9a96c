"""A thread team runs a list of kernels on several threads, in one native call.

The caller leads. It divides each kernel's tasks into one run for each thread; a thread takes from the front of its
own run, so that it streams through memory, and then steals from the back of the next threads'. A helper soon stops
looking, but the leader looks at every run, so no task is left behind. A kernel is over when its tasks are done, so
nobody waits for a thread that is asleep or preempted without a task in hand.
"""

import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import Repeat, Variable, loop, when
from llm_engine.backends.cpu.codegen.jit import SIGNATURE, Call
from llm_engine.backends.cpu.codegen.values import (
    I16,
    I32,
    I64,
    POINTER,
    VOID,
    Index,
    Value,
    builder,
    call,
    ceil_div,
    constant,
    lane_numbers,
    maximum,
    minimum,
    select,
)
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import zeros
from llm_engine.parallel.cores import BOARD_SLOTS, CoreShare

SPINS = 4000
"""A waiting thread looks this often before it sleeps. That takes some 100 microseconds, about what a sleep costs."""
MAX_MISSES = 4
"""A helper stops stealing when this many runs in a row had no task for it."""
FAN_OUT = 4
"""The threads wake each other as a tree, in which each has this many children."""

# Places in the team's state, in 64-bit words. Those that change at different times have cache lines apart.
SERIAL, PHASE, TAKERS, SHARE, CLOSED, MAX_THREADS, SLOT, CORES = range(8)
UNFINISHED, PROGRESS, STATE_WORDS = 16, 32, 48
# Places in each thread's own state. A run is its first task, and in the upper half the task after its last.
RUN, ASLEEP, MUTEX, CONDITION, MEMBER_WORDS = 0, 16, 24, 32, 48


def useful_threads(hidden_size: int, tokens: int) -> int:
    """Return how many threads a step has work for: each gets 32 outputs of 16 tokens in the narrowest linear layer."""
    return math.ceil(hidden_size / 32) * math.ceil(tokens / 16)


class Program:
    """A program is a list of kernels that run one after another."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self._table = np.array([*((each.function_address, each.arguments_address) for each in calls), (0, 0)])
        self.address = self._table.ctypes.data


class ThreadTeam:
    """A team is the calling thread and its helpers, which stay in native code and sleep between programs."""

    def __init__(self, isa: Instructions, cores: CoreShare) -> None:
        self._cores, self._state = cores, zeros(np.int64, STATE_WORDS)
        self._members = members = zeros(np.int64, cores.threads, MEMBER_WORDS)
        self._state[[SLOT, CORES]] = cores.slot, cores.host_cores
        libc = ctypes.CDLL(None)
        for member in members:
            libc.pthread_mutex_init(ctypes.c_void_p(member[MUTEX:].ctypes.data), None)
            libc.pthread_cond_init(ctypes.c_void_p(member[CONDITION:].ctypes.data), None)
        self._leader = Call(
            run_leader, isa, state=self._state, members=members, board=np.frombuffer(cores.flags, np.uint8)
        )
        helper = Call(run_helper, isa, state=self._state, members=members)
        threads = [
            threading.Thread(target=helper, args=(index,), name=f"kernels-{index}", daemon=True)
            for index in range(1, cores.threads)
        ]
        self.close = weakref.finalize(self, _close, Call(stop_helper, isa, state=self._state, members=members), threads)
        for thread in threads:
            thread.start()

    @property
    def progress(self) -> int:
        """Return how many kernels the team has finished."""
        return int(self._state[PROGRESS])

    def run(self, program: Program, useful_threads: int | None = None) -> None:
        """Run a program to its end, without the GIL. Unless the user chose the threads, only the useful ones run."""
        threads = self._cores.threads
        if useful_threads and not self._cores.threads_are_chosen:
            threads = min(threads, useful_threads)
        self._state[MAX_THREADS] = threads
        self._leader(program.address)


def _close(stop: Call, threads: list[threading.Thread]) -> None:
    for index in range(1, 1 + len(threads)):
        stop(index)
    for thread in threads:
        thread.join()


def run_leader(isa: Instructions, program_address: Value, state: Array, members: Array, board: Array) -> None:
    """Run each kernel of a program in turn, sharing its tasks among the threads that this worker may use now."""

    def follow_board() -> None:
        share = _share_of_cores(state, board)
        with when(share.equals(_read(state[SHARE])).equals(False)):
            _write(state[SHARE], share)
            _announce(state, members)

    cursor = Variable(program_address)
    with Repeat() as phases:
        phase = state.at_address(cursor.get())
        phases.leave_if(phase.load().equals(0))
        tasks = _run_task(phase, -1)
        with when(tasks.equals(1)):
            _run_task(phase, 0)
        with when(tasks > 1):
            follow_board()
            state[PHASE].store(phase.address)
            _write(state[UNFINISHED], tasks)
            takers = minimum(_read(state[SHARE]), tasks)
            _publish(state[TAKERS], takers)
            with loop(0, takers) as thread:
                first, end = (ceil_div(tasks * each, takers) for each in (thread, thread + 1))
                _publish(members[thread, RUN], first | end << 32)
            _announce(state, members)
            _work(state, members, constant(0), follow_board)
            _wait(isa, members[0], lambda: _read(state[UNFINISHED]).equals(0), lambda: _read(state[SHARE]) > 0)
        state[PROGRESS].store(state[PROGRESS].load() + 1)
        cursor.set(phase[2].address)
    _write(state[SHARE], 0)


def run_helper(isa: Instructions, thread: Value, state: Array, members: Array) -> None:
    """Wait for tasks and do them, until the team is closed."""

    def wanted() -> Value:
        return thread < _read(state[SHARE])

    def called() -> Value:
        return (_read(state[SERIAL]) > seen.get()) & wanted() | (_read(state[CLOSED]) > 0)

    def pass_on_news() -> None:
        """The share can grow, or a late helper can take a task of the next kernel, while its children sleep."""
        with when(_read(state[SERIAL]) > seen.get()):
            _wake_children(state, members, thread)

    seen = Variable(0)
    with Repeat() as phases:
        _wait(isa, members[thread], called, wanted)
        phases.leave_if(_read(state[CLOSED]) > 0)
        seen.set(_read(state[SERIAL]))
        _wake_children(state, members, thread)
        _work(state, members, thread, pass_on_news)


def stop_helper(_isa: Instructions, thread: Value, state: Array, members: Array) -> None:
    """Close the team, and wake one helper so that it returns."""
    _write(state[CLOSED], 1)
    _wake(members[thread])


def _share_of_cores(state: Array, board: Array) -> Value:
    """Each busy worker gets an equal part, up to its threads. What is left over goes to the lowest slots."""
    flags = Value(builder().load(board.pointer, typ=ir.VectorType(ir.IntType(8), BOARD_SLOTS)))
    slots = lane_numbers(BOARD_SLOTS).convert("trunc", I16)
    own = state[SLOT].load().convert("trunc", I16)
    before, after = (
        call(f"llvm.vector.reduce.add.v{BOARD_SLOTS}i8", flags.element, select(side, flags, 0)).convert("zext", I64)
        for side in (slots < own, slots > own)
    )
    busy = before + 1 + after
    return maximum(1, minimum(state[MAX_THREADS].load(), (state[CORES].load() + after) // busy))


def _work(state: Array, members: Array, thread: Value, between_tasks: Callable[[], None]) -> None:
    """Do tasks until this thread finds no more, or until its core is lent away."""
    takers = _read(state[TAKERS])
    max_misses = select(thread.equals(0), takers, MAX_MISSES)
    distance, last_hit, done = Variable(0), Variable(0), Variable(0)
    with Repeat() as runs:
        runs.leave_if((distance.get() >= takers) | (distance.get() - last_hit.get() > max_misses))
        owner = (thread + distance.get()) % takers
        place, own = members[owner, RUN], owner.equals(thread)
        with Repeat() as claims:
            run = _read(place)
            first, end = run & 0xFFFFFFFF, run >> 32
            claims.leave_if((first >= end) | (thread >= _read(state[SHARE])))
            rest = run + select(own, 1, -1 << 32)
            swap = builder().cmpxchg(_typed(place), run.raw, rest.raw, "seq_cst")
            with when(Value(builder().extract_value(swap, 1))):
                # The phase is read only now: while this task is unfinished, it cannot change.
                _run_task(state.at_address(state[PHASE].load()), select(own, first, end - 1))
                done.set(done.get() + 1)
                last_hit.set(distance.get())
                between_tasks()
        distance.set(distance.get() + 1)
    with when(done.get() > 0), when(_update("sub", state[UNFINISHED], done.get()).equals(done.get())):
        _wake(members[0])


def _run_task(phase: Array, task: Index) -> Value:
    """Call the kernel that an entry of a program's table names."""
    function = builder().inttoptr(phase[0].load().raw, ir.PointerType(SIGNATURE))
    return Value(builder().call(function, [builder().inttoptr(phase[1].load().raw, POINTER), constant(task).raw]))


def _wait(isa: Instructions, member: Array, ready: Callable[[], Value], may_spin: Callable[[], Value]) -> None:
    """Spin for a short while, and then sleep, until `ready` holds."""
    spins = Variable(0)
    with Repeat() as spinning:
        spinning.leave_if(ready() | may_spin().equals(False) | (spins.get() >= SPINS))
        if "avx2" in isa.features:
            call("llvm.x86.sse2.pause", VOID)
        elif "neon" in isa.features:
            call("llvm.aarch64.isb", VOID, Value(I32(15)))  # Most Arm cores do not pause at all for `yield`.
        spins.set(spins.get() + 1)
    with when(ready().equals(False)):
        _pthread("mutex_lock", member[MUTEX])
        with Repeat() as sleeping:
            _write(member[ASLEEP], 1)
            sleeping.leave_if(ready())
            _pthread("cond_wait", member[CONDITION], member[MUTEX])
        _write(member[ASLEEP], 0)
        _pthread("mutex_unlock", member[MUTEX])


def _announce(state: Array, members: Array) -> None:
    """Tell the helpers that there are new tasks, or that the share has changed."""
    _update("add", state[SERIAL], 1)
    _wake_children(state, members, constant(0))


def _wake_children(state: Array, members: Array, thread: Value) -> None:
    first = thread * FAN_OUT + 1
    with loop(first, minimum(first + FAN_OUT, _read(state[SHARE]))) as child:
        _wake(members[child])


def _wake(member: Array) -> None:
    with when(_read(member[ASLEEP]) > 0), when(_update("xchg", member[ASLEEP], 0) > 0):
        # The sleeper holds the mutex from its last look until it waits, so the signal cannot fall in between.
        _pthread("mutex_lock", member[MUTEX])
        _pthread("mutex_unlock", member[MUTEX])
        _pthread("cond_signal", member[CONDITION])


def _pthread(name: str, *objects: Array) -> None:
    call(f"pthread_{name}", I32, *(Value(each.pointer) for each in objects))


def _typed(word: Array) -> ir.Value:
    """llvmlite's atomic operations take only pointers that name their target's type."""
    return builder().inttoptr(word.address.raw, ir.PointerType(I64))


def _read(word: Array) -> Value:
    return Value(builder().load_atomic(_typed(word), "seq_cst", 8))


def _write(word: Array, value: Index) -> None:
    builder().store_atomic(constant(value).raw, _typed(word), "seq_cst", 8)


def _publish(word: Array, value: Index) -> None:
    """Write after all earlier writes. Unlike `_write`, this does not wait for the word's cache line."""
    builder().store_atomic(constant(value).raw, _typed(word), "release", 8)


def _update(operation: str, word: Array, operand: Index) -> Value:
    """Change a word atomically, and return what it held before."""
    return Value(builder().atomic_rmw(operation, _typed(word), constant(operand).raw, "seq_cst"))
