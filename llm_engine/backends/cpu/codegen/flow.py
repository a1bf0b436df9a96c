"""The variables, branches and loops of generated code. Python's own `if` and `for` unroll instead."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from llm_engine.backends.cpu.codegen.values import I64, Index, Number, Value, builder, constant


def stack_slot(kind: ir.Type, count: int = 1) -> ir.Value:
    """Reserve stack memory in the function's entry block, so that a loop does not reserve it again."""
    with builder().goto_entry_block():
        return builder().alloca(kind, count)


class Variable:
    """A variable holds a value that changes while the kernel runs. LLVM keeps it in a register if it can."""

    def __init__(self, initial: Number) -> None:
        self._type = constant(initial).raw.type
        self._slot = stack_slot(self._type)
        self.set(initial)

    def get(self) -> Value:
        return Value(builder().load(self._slot, typ=self._type))

    def set(self, value: Number) -> None:
        builder().store(constant(value).raw, self._slot)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Run the body only if `condition` holds when the kernel runs."""
    with builder().if_then(condition.raw):
        yield


class Repeat:
    """`with Repeat() as repeat:` runs its body again and again, until `repeat.leave_if` leaves it."""

    def __enter__(self) -> "Repeat":
        self._top, self._after = builder().append_basic_block(), builder().append_basic_block()
        builder().branch(self._top)
        builder().position_at_end(self._top)
        return self

    def leave_if(self, condition: Value) -> None:
        with when(condition):
            builder().branch(self._after)

    def __exit__(self, *_error: object) -> None:
        builder().branch(self._top)
        builder().position_at_end(self._after)


@contextmanager
def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """Run the body for each index of `range(start, stop, step)`, whose bounds may be known only at run time."""
    counter = Variable(start)
    with Repeat() as repeat:
        index = counter.get()
        repeat.leave_if(index >= stop)
        yield index
        counter.set(index + step)


def spans(size: int, width: int) -> Iterator[tuple[Index, int]]:
    """Cover `size` items: yield (start, width) once within a loop, and once more for a narrower rest."""
    whole = size - size % width
    if whole:
        with loop(0, whole, width) as start:
            yield start, width
    if size > whole:
        yield whole, size - whole


def cases(value: Value, choices: Iterable[int]) -> Iterator[int]:
    """Emit the caller's loop body once for each choice. Only the one that equals `value` will run."""
    after = builder().append_basic_block()
    switch = builder().switch(value.raw, after)
    for choice in choices:
        block = builder().append_basic_block()
        switch.add_case(I64(choice), block)
        builder().position_at_end(block)
        yield choice
        builder().branch(after)
    builder().position_at_end(after)


def finish(result: Index) -> None:
    """Return `result` from the kernel."""
    builder().ret(constant(result).raw)


def declare_tasks(task: Value, count: Index) -> None:
    """Say how many independent tasks a kernel has. It is asked by a call with a negative `task`."""
    with when(task < 0):
        finish(count)
