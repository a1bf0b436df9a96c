"""The arithmetic that the kernels of recurrent layers share. Each function takes one token."""

import math

from llm_engine.backends.cpu.codegen.arrays import LINE_BYTES, Array
from llm_engine.backends.cpu.codegen.flow import Variable, loop
from llm_engine.backends.cpu.codegen.values import F32, F64, Index, Value, call, constant, maximum, minimum
from llm_engine.backends.cpu.functions import LOG2_E, exp2, multiply_add
from llm_engine.backends.cpu.host import Instructions

ROWS_AHEAD = 2
"""Kernels prefetch this far, since rows lie too far apart for the processor's own prefetcher."""


def prefetch_ahead(rows: Array, row: Value, column: Index, count: int) -> None:
    """Prefetch `count` columns of a row that comes a little after `row`."""
    for at in range(0, count * rows.dtype.itemsize, LINE_BYTES):
        rows[row + ROWS_AHEAD, column].skip_bytes(at).prefetch()


def convolve_next(past: Array, channels: int, taps: Array, new: Value, bias: Value | None = None) -> Value:
    """Return the causal convolution of the channels in `new`, and make those the last of the `past` inputs.

    `past` is [taps - 1, channels], flat and oldest first, and `taps` is [taps, channels]. Both begin where `new` does.
    """
    window = [*(past[at].load(new.lanes) for at in range(0, past.shape[0], channels)), new]
    total = bias
    for tap, value in enumerate(window):
        weight = taps[tap].load(new.lanes)
        total = value * weight if total is None else multiply_add(value, weight, total)
    for tap, value in enumerate(window[1:]):
        past[tap * channels].store(value)
    assert total is not None
    return total


def read_strip(
    isa: Instructions, strip: Array, width: int, vector: Array, update: tuple[Array, Value, Value] | None = None
) -> Value:
    """Return `vector . S`, where S is a flat strip of a matrix, [rows, width].

    An `update` is a key, a decay and a change, and first makes S into `decay * S + key x change`.
    """
    rows = strip.shape[0] // width
    chains = math.gcd(rows, isa.lanes // 4)  # Several sums hide the latency.
    sums = [Variable(constant(0.0, width)) for _ in range(chains)]
    with loop(0, rows, chains) as first:
        for chain, total in enumerate(sums):
            line = strip[(first + chain) * width].load(width)
            if update:
                key, decay, change = update
                line = multiply_add(change, key[first + chain].load(), line * decay)
                strip[(first + chain) * width].store(line)
            total.set(multiply_add(line, vector[first + chain].load(), total.get()))
    return sum((total.get() for total in sums[1:]), sums[0].get())


def softplus(x: Value) -> Value:
    small = exp2(minimum(x, 0.0 - x) * LOG2_E).convert("fpext", F64)
    return maximum(0.0, x) + call("log1p", F64, small).convert("fptrunc", F32)
