"""How kernels find their rows, and those that copy whole rows between buffers."""

from collections.abc import Iterator
from contextlib import contextmanager

from llm_engine.backends.cpu.codegen.arrays import LINE_BYTES, Array
from llm_engine.backends.cpu.codegen.flow import declare_tasks, loop, spans
from llm_engine.backends.cpu.codegen.values import Value, ceil_div, minimum
from llm_engine.backends.cpu.host import Instructions

TASK_ROWS = 8


def task_span(task: Value, rows: Array) -> tuple[Value, Value]:
    """Declare a task for every few rows, and return the first row of this one and the row after its last."""
    declare_tasks(task, ceil_div(rows.load(), TASK_ROWS))
    return task * TASK_ROWS, minimum(rows.load(), (task + 1) * TASK_ROWS)


@contextmanager
def task_rows(task: Value, rows: Array) -> Iterator[Value]:
    """Loop over the rows of `task_span`."""
    with loop(*task_span(task, rows)) as row:
        yield row


def token_of(row: Value, row_indices: Array | None) -> Value:
    """Return which of the step's tokens a row is. Without `row_indices`, the rows are all the tokens."""
    return row if row_indices is None else row_indices[row].load()


def gather_rows(
    isa: Instructions, task: Value, rows: Array, row_indices: Array, source: Array, out: Array, size: int
) -> None:
    """Copy row `row_indices[i]` of `source` to row i of `out`."""
    declare_tasks(task, rows.load())
    for at, width in spans(size, isa.lanes):
        out[task, at].store(source[row_indices[task].load(), at].load(width))


def scatter_rows(
    _isa: Instructions, task: Value, rows: Array, slots: Array, source: Array, out: Array, size: int
) -> None:
    """Copy each row of `source` to each of its `slots` in `out`."""
    with task_rows(task, rows) as row, loop(0, slots.shape[1]) as rank:
        target = out[slots[row, rank].load()]
        for start, width in spans(size, LINE_BYTES // source.dtype.itemsize):
            target[start].store_bits(source[row, start].load_bits(width))
