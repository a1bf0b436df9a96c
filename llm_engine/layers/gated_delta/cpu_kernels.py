"""These kernels run a gated delta layer, which `spec/gated_delta.py` describes.

They take a sequence's tokens one at a time, with the same float32 operations for each, and what passes from one step
to the next is exactly what passes from one token to the next. So the bits do not depend on how a sequence is cut into
steps, and decoding equals prefill. The blockwise form that GPUs use would round differently at every cut.
"""

import math

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import LINE_BYTES, Array, scratch
from llm_engine.backends.cpu.codegen.flow import Variable, declare_tasks, loop, spans, when
from llm_engine.backends.cpu.codegen.values import F32, F64, Value, call, constant, maximum, minimum
from llm_engine.backends.cpu.functions import LOG2_E, exp2, inverse_rms, multiply_add, times_sigmoid
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.state_pages import LayerState
from llm_engine.cache.spec import FLOAT_BYTES, StateShape
from llm_engine.layers.gated_delta.spec import UNIT_EPS, Columns, Stride

# A sequence's span is its rows, how many of them its state keeps, and whether it has a state to start from.
FIRST_ROW, ROWS, KEPT, RESUMES = range(SPAN_WORDS := 4)
DECAY, BETA = 0, 1
_ROWS_AHEAD = 2


class _Span:
    """This is one sequence's part of a step, for a kernel that holds `count` floats of its state in `held`."""

    def __init__(self, words: Array, state: LayerState, start: Value, held: Array, count: int, lanes: int) -> None:
        self.first = words[FIRST_ROW].load()
        self.end, self._last_kept = self.first + words[ROWS].load(), self.first + words[KEPT].load() - 1
        self._state, self._place = state, (start, count, held)
        with when(words[RESUMES].load() > 0):
            state.copy(*self._place, reading=True)
        with when(words[RESUMES].load().equals(0)):
            for at, width in spans(count, lanes):
                held[at].store(constant(0.0, width))

    def save_after(self, row: Value) -> None:
        """Write the state back, if `row` is the last that it keeps."""
        with when(row.equals(self._last_kept)):
            self._state.copy(*self._place, reading=False)


def convolve(
    isa: Instructions,
    task: Value,
    sequences: Array,
    all_spans: Array,
    blocks: Array,
    pages: Array,
    first_page: Array,
    projected: Array,
    weights: Array,
    decays: Array,
    mixed: Array,
    gates: Array,
    shape: StateShape,
    columns: Columns,
) -> None:
    """Write each key head's query, key and values to `mixed`, and each value head's decay and beta to `gates`.

    `weights` is [key heads, conv_size, channels], and `decays` is [value heads, 2 (rate, bias)].
    """
    key_heads, channels, past = pages.shape[2] * shape.key_heads, shape.channels, shape.conv_size - 1
    declare_tasks(task, sequences.load() * key_heads)
    sequence, head = task // key_heads, task % key_heads
    state = LayerState(pages, blocks[sequence], first_page.load(), head // shape.key_heads)
    inputs = scratch(np.float32, past * channels)  # the last ones, oldest first
    span = _Span(
        all_spans[sequence], state, head % shape.key_heads * past * channels, inputs, past * channels, isa.lanes
    )
    dim, sizes = shape.key_dim, (shape.key_dim, shape.key_dim, channels - 2 * shape.key_dim)
    with loop(span.first, span.end) as row:
        out = mixed[row, head * channels]
        for index, (stride, size) in enumerate(zip(columns, sizes, strict=False)):
            for at, width in spans(size, isa.lanes):
                channel = index * dim + at
                window = [inputs[tap * channels + channel].load(width) for tap in range(past)]
                window.append(_share(projected[row], stride, head)[at].load(width))
                # Rows lie too far apart for the processor's own prefetcher.
                for ahead in (
                    _share(projected[row + _ROWS_AHEAD], stride, head)[at],
                    mixed[row + _ROWS_AHEAD, head * channels + channel],
                ):
                    ahead.prefetch()
                total = window[0] * weights[head, 0, channel].load(width)
                for tap in range(1, past + 1):
                    total = multiply_add(window[tap], weights[head, tap, channel].load(width), total)
                    inputs[(tap - 1) * channels + channel].store(window[tap])
                out[channel].store(times_sigmoid(total, total))
        span.save_after(row)
        for vector, scale in ((out, 1 / dim), (out[dim], 1 / math.sqrt(dim))):  # the query, and the key
            factor = inverse_rms(vector, dim, UNIT_EPS / dim) * scale
            for at, width in spans(dim, isa.lanes):
                vector[at].store(vector[at].load(width) * factor)
        with loop(0, shape.values_per_key) as member:
            own = head * shape.values_per_key + member
            step = _softplus(_share(projected[row], columns.decay, head)[member].load() + decays[own, 1].load())
            gates[row, 2 * own + DECAY].store(exp2(step * decays[own, 0].load() * -LOG2_E))
            gates[row, 2 * own + BETA].store(
                times_sigmoid(1.0, _share(projected[row], columns.beta, head)[member].load())
            )


def delta_rule(
    isa: Instructions,
    task: Value,
    sequences: Array,
    all_spans: Array,
    blocks: Array,
    pages: Array,
    first_page: Array,
    mixed: Array,
    gates: Array,
    out: Array,
    shape: StateShape,
) -> None:
    """Run each value head's matrix through its sequence's rows, and write what their queries read to `out`.

    Value channels do not meet, so one strip of them at a time stays in the first-level cache for all the rows.
    """
    value_heads, dim, width = pages.shape[2] * shape.value_heads, shape.key_dim, shape.strip_size
    declare_tasks(task, sequences.load() * value_heads)
    sequence, head = task // value_heads, task % value_heads
    state = LayerState(pages, blocks[sequence], first_page.load(), head // shape.value_heads)
    matrix, chains = scratch(np.float32, dim * width), math.gcd(dim, isa.lanes // 4)  # Several sums hide the latency.

    def product(vector: Array, update: tuple[Array, Value, Value] | None = None) -> Value:
        """Return `vector . S`, after S has decayed and taken in `key x change` if `update` gives those."""
        sums = [Variable(constant(0.0, width)) for _ in range(chains)]
        with loop(0, dim, chains) as first:
            for chain, total in enumerate(sums):
                line = matrix[(first + chain) * width].load(width)
                if update:
                    key, decay, change = update
                    line = multiply_add(change, key[first + chain].load(), line * decay)
                    matrix[(first + chain) * width].store(line)
                total.set(multiply_add(line, vector[first + chain].load(), total.get()))
        return sum((total.get() for total in sums[1:]), sums[0].get())

    with loop(0, shape.value_dim, width) as channel:
        start = shape.conv_floats + (head % shape.value_heads * shape.value_dim + channel) * dim
        span = _Span(all_spans[sequence], state, start, matrix, dim * width, isa.lanes)
        with loop(span.first, span.end) as row:
            query = mixed[row, head // shape.values_per_key * shape.channels]
            key, value = query[dim], query[2 * dim + head % shape.values_per_key * shape.value_dim + channel]
            decay, beta = (gates[row, 2 * head + kind].load() for kind in (DECAY, BETA))
            ahead_bytes = _ROWS_AHEAD * mixed.strides[0] * FLOAT_BYTES
            for at in range(0, 2 * dim * FLOAT_BYTES, LINE_BYTES):
                query.skip_bytes(ahead_bytes + at).prefetch()
            for at in range(0, width * FLOAT_BYTES, LINE_BYTES):
                value.skip_bytes(ahead_bytes + at).prefetch()
                out[row + _ROWS_AHEAD, head * shape.value_dim + channel].skip_bytes(at).prefetch()
            gates[row + _ROWS_AHEAD, 2 * head].prefetch()
            change = (value.load(width) - product(key) * decay) * beta
            out[row, head * shape.value_dim + channel].store(product(query, (key, decay, change)))
            span.save_after(row)


def norm_and_gate(
    isa: Instructions,
    task: Value,
    rows: Array,
    picks: Array | None,
    read: Array,
    projected: Array,
    weight: Array,
    out: Array,
    value_heads: int,
    shape: StateShape,
    gate: Stride,
    eps: float,
) -> None:
    """Norm each head of what the queries have read, and gate it. With `picks`, row i of `out` is for `picks[i]`."""
    declare_tasks(task, rows.load())
    row, dim = task if picks is None else picks[task].load(), shape.value_dim
    with loop(0, value_heads) as head:
        own = read[row, head * dim]
        gates = _share(projected[row], gate, head // shape.values_per_key)[head % shape.values_per_key * dim]
        factor = inverse_rms(own, dim, eps)
        for at, width in spans(dim, isa.lanes):
            normed, x = own[at].load(width) * factor * weight[at].load(width), gates[at].load(width)
            out[task, head * dim + at].store(normed * times_sigmoid(x, x))


def copy_rows(isa: Instructions, task: Value, rows: Array, picks: Array, source: Array, out: Array, size: int) -> None:
    """Copy row `picks[i]` of `source` to row i of `out`."""
    declare_tasks(task, rows.load())
    for at, width in spans(size, isa.lanes):
        out[task, at].store(source[picks[task].load(), at].load(width))


def _share(row: Array, stride: Stride, key_head: Value) -> Array:
    return row[stride.start + key_head * stride.step]


def _softplus(x: Value) -> Value:
    small = exp2(minimum(x, 0.0 - x) * LOG2_E).convert("fpext", F64)
    return maximum(0.0, x) + call("log1p", F64, small).convert("fptrunc", F32)
