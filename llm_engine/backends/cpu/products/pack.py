"""A kernel that writes rows of float matrices into panels, in the layout that `pack_linear` gives them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from llm_engine.backends.cpu.codegen.arrays import LINE_BYTES, NUMPY_TYPES, Array, scratch
from llm_engine.backends.cpu.codegen.flow import Variable, declare_tasks, loop, when
from llm_engine.backends.cpu.codegen.values import Value, maximum, minimum, transpose
from llm_engine.backends.cpu.host import Instructions
from llm_engine.spec.formats import DType


class PackJob(NamedTuple):
    """The panels of one linear layer. Each is a task."""

    address: int
    depth: int
    first_task: int
    first_source: int
    end_source: int


class PackSource(NamedTuple):
    """The rows of one part of a linear layer. They are its outputs from `first` on."""

    address: int
    row_bytes: int
    rows: int
    first: int
    column: int  # Each panel has `width` such outputs, from this column on.
    width: int


def pack(
    isa: Instructions,
    task: Value,
    count: Array,
    task_jobs: Array,
    jobs: Array,
    sources: Array,
    read: DType,
    held: DType,
) -> None:
    """Write each panel's outputs that have a source, converted from the type `read` to `held`, and leave the others."""
    declare_tasks(task, count.load())
    job = jobs[task_jobs[task].load()]
    address, depth, first_task, first_source, end_source = (job[word].load() for word in range(len(PackJob._fields)))
    row_addresses = _find_rows(isa, task - first_task, sources, first_source, end_source)
    next_addresses = _find_rows(isa, task - first_task + 1, sources, first_source, end_source)
    source, out = (Array(job.pointer, np.dtype(NUMPY_TYPES[dtype])) for dtype in (read, held))
    pair, lanes = out.pair, isa.lanes
    out = out.at_address(address)[(task - first_task) * ((depth + pair - 1) // pair * pair) * isa.panel]
    out = replace(out, shape=(0, isa.panel, pair), strides=(isa.panel * pair, pair, 1))

    def load(output: Value, start: Value, size: int) -> Value:
        values = source.at_address(row_addresses[output].load())[start]
        return values.load_bits(size) if read == held else out.encode(values.load(size))

    # A panel with all its rows is transposed in squares. The rest of its depth, and any other panel, go value by value.
    lowest_address = Variable(row_addresses.load())
    with loop(1, isa.panel) as output:
        lowest_address.set(minimum(lowest_address.get(), row_addresses[output].load()))
    done = Variable(0)  # of the depth
    with when(lowest_address.get() > 0):
        done.set(depth - depth % (lanes * pair))
        word = ir.IntType(8 * pair * out.dtype.itemsize)
        with loop(0, done.get(), lanes * pair) as start, loop(0, isa.panel, lanes) as output:
            # The processor's prefetcher cannot follow so many short rows, so the next panel's are fetched in order.
            ahead = source.at_address(next_addresses[output].load())[start * lanes]
            for offset in range(0, lanes * lanes * pair * source.dtype.itemsize, LINE_BYTES):
                ahead.skip_bytes(offset).prefetch()
            rows = [load(output + row, start, lanes * pair).reinterpret(word, lanes) for row in range(lanes)]
            for step, column in enumerate(transpose(rows)):
                out[start // pair + step, output].stream_bits(column)
    with loop(0, isa.panel) as output, when(row_addresses[output].load() > 0), loop(done.get(), depth) as index:
        out[index // pair, output, index % pair].store_bits(load(output, index, 1))


def _find_rows(isa: Instructions, panel: Value, sources: Array, first_source: Value, end_source: Value) -> Array:
    """Return the address of the row for each of a panel's outputs, or zero where there is none."""
    addresses = scratch(np.int64, isa.panel)
    with loop(0, isa.panel) as output:
        addresses[output].store(0)
    with loop(first_source, end_source) as index:
        fields = (sources[index, word].load() for word in range(len(PackSource._fields)))
        address, row_bytes, rows, first, column, width = fields
        first_row = panel * width - first
        with loop(maximum(first_row, 0), minimum(first_row + width, rows)) as row:
            addresses[column + row - first_row].store(address + row * row_bytes)
    return addresses
