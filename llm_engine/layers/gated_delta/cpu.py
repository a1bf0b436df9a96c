"""The kernels of a gated delta layer on the tuned CPU path.

They take a sequence's tokens one at a time, with the same float32 operations for each, and what passes from one step
to the next is exactly what passes from one token to the next. So the bits do not depend on how a sequence is cut into
steps, and decoding equals prefill. The blockwise form that GPUs use would round differently at every cut.
"""

import math
from functools import partial

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import Array, scratch
from llm_engine.backends.cpu.codegen.flow import declare_tasks, loop, spans
from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.codegen.values import Value
from llm_engine.backends.cpu.functions import LOG2_E, exp2, inverse_rms, times_sigmoid
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.rows import token_of
from llm_engine.backends.cpu.state_math import convolve_next, prefetch_ahead, read_strip, softplus
from llm_engine.backends.cpu.state_step import StateTask
from llm_engine.backends.cpu.step import Rows
from llm_engine.backends.cpu.workspace import Kernels, Workspace
from llm_engine.layers.gated_delta.spec import UNIT_EPS, Columns, DeltaShape, GatedDelta, Stride

DECAY, BETA = 0, 1


def kernels(layer: GatedDelta, space: Workspace, rows: Rows) -> Kernels:
    """Yield the kernels that take every token into the state, and compute the layer's result for `rows`."""
    assert space.states
    shape, buffers = layer.shape, space.buffers
    projected = buffers.get("projected", np.float32, layer.projection.outputs)
    read = buffers.get("read", np.float32, layer.out.inputs)
    gated = buffers.get("attended", space.operand, layer.out.inputs)
    taps = space.derive(partial(_taps, layer, space.weights))
    decays = space.derive(partial(_decays, layer, space.weights))
    shared = {
        "mixed": buffers.get("convolved", np.float32, layer.key_heads * shape.channels),
        "gates": buffers.get("decay and beta", np.float32, 2 * layer.value_heads),
        "shape": shape,
    }

    def recurrence(source: np.ndarray, **state: np.ndarray) -> list[Call]:
        mixing = {"projected": source, "weights": taps, "decays": decays, "columns": layer.columns}
        return [
            Call(convolve, space.isa, **mixing, **shared, **state),
            Call(delta_rule, space.isa, out=read, **shared, **state),
        ]

    yield from space.linears.multiply(layer.projection, space.step.every.count, space.normed, projected)
    yield from space.states.advance(layer.layer, projected, layer.projection.outputs, recurrence)
    yield space.call(
        norm_and_gate,
        rows,
        row_indices=rows.indices,
        read=read,
        projected=projected,
        weight=space.vector(layer.norm),
        out=gated,
        value_heads=layer.value_heads,
        shape=shape,
        gate=layer.columns.gate,
        eps=space.decoder.norm_eps,
    )
    yield from space.linears.multiply(layer.out, rows.count, gated, space.delta)


def _taps(layer: GatedDelta, weights: dict[str, np.ndarray]) -> np.ndarray:
    taps = weights[layer.conv.name].reshape(-1, layer.shape.conv_size)[np.array(layer.conv_order)]
    return taps.transpose(0, 2, 1).copy()


def _decays(layer: GatedDelta, weights: dict[str, np.ndarray]) -> np.ndarray:
    rates = np.exp(weights[layer.log_rate.name].astype(np.float64))
    return np.stack([rates, weights[layer.decay_bias.name]], axis=1).astype(np.float32)


def convolve(
    isa: Instructions,
    task: Value,
    projected: Array,
    weights: Array,
    decays: Array,
    mixed: Array,
    gates: Array,
    shape: DeltaShape,
    columns: Columns,
    **state: Array,
) -> None:
    """Write each key head's query, key and values to `mixed`, and each value head's decay and beta to `gates`.

    `weights` is [key heads, conv_size, channels], and `decays` is [value heads, 2 (rate, bias)].
    """
    channels = shape.channels
    past = shape.conv_size - 1
    work = StateTask(isa, task, shape.key_heads, state)
    head = work.head
    inputs = scratch(np.float32, past * channels)  # the last ones, oldest first
    dim, sizes = shape.key_dim, (shape.key_dim, shape.key_dim, channels - 2 * shape.key_dim)
    with work.rows(head % shape.key_heads * past * channels, inputs) as row:
        out = mixed[row, head * channels]
        for index, (stride, size) in enumerate(zip(columns, sizes, strict=False)):
            for at, width in spans(size, isa.lanes):
                channel = index * dim + at
                column = stride.start + head * stride.step + at
                prefetch_ahead(projected, row, column, width)
                prefetch_ahead(mixed, row, head * channels + channel, width)
                taps = weights[head].rows_from(0, channel)
                total = convolve_next(inputs[channel], channels, taps, projected[row, column].load(width))
                out[channel].store(times_sigmoid(total, total))
        work.save_after(row)
        for vector, scale in ((out, 1 / dim), (out[dim], 1 / math.sqrt(dim))):  # the query, and the key
            factor = inverse_rms(vector, dim, UNIT_EPS / dim) * scale
            for at, width in spans(dim, isa.lanes):
                vector[at].store(vector[at].load(width) * factor)
        with loop(0, shape.values_per_key) as member:
            own = head * shape.values_per_key + member
            step = softplus(_of_head(projected[row], columns.decay, head)[member].load() + decays[own, 1].load())
            gates[row, 2 * own + DECAY].store(exp2(step * decays[own, 0].load() * -LOG2_E))
            gates[row, 2 * own + BETA].store(
                times_sigmoid(1.0, _of_head(projected[row], columns.beta, head)[member].load())
            )


def delta_rule(
    isa: Instructions, task: Value, mixed: Array, gates: Array, out: Array, shape: DeltaShape, **state: Array
) -> None:
    """Run each value head's matrix through its sequence's rows, and write what their queries read to `out`.

    Value channels do not meet, so one strip of them at a time stays in the first-level cache for all the rows.
    """
    dim, width = shape.key_dim, shape.strip_size
    offset = shape.key_heads * (shape.conv_size - 1) * shape.channels  # The matrices follow the convolution's inputs.
    work = StateTask(isa, task, shape.value_heads, state)
    head = work.head
    matrix = scratch(np.float32, dim * width)
    with loop(0, shape.value_dim, width) as channel:
        start = offset + (head % shape.value_heads * shape.value_dim + channel) * dim
        with work.rows(start, matrix) as row:
            first = head // shape.values_per_key * shape.channels
            first_value = first + 2 * dim + head % shape.values_per_key * shape.value_dim + channel
            prefetch_ahead(mixed, row, first, 2 * dim)
            prefetch_ahead(mixed, row, first_value, width)
            prefetch_ahead(out, row, head * shape.value_dim + channel, width)
            prefetch_ahead(gates, row, 2 * head, 2)
            query, key, value = mixed[row, first], mixed[row, first + dim], mixed[row, first_value].load(width)
            decay, beta = (gates[row, 2 * head + kind].load() for kind in (DECAY, BETA))
            change = (value - read_strip(isa, matrix, width, key) * decay) * beta
            read = read_strip(isa, matrix, width, query, (key, decay, change))
            out[row, head * shape.value_dim + channel].store(read)
            work.save_after(row)


def norm_and_gate(
    isa: Instructions,
    task: Value,
    rows: Array,
    row_indices: Array | None,
    read: Array,
    projected: Array,
    weight: Array,
    out: Array,
    value_heads: int,
    shape: DeltaShape,
    gate: Stride,
    eps: float,
) -> None:
    """Norm each head of what the queries have read, and gate it. Row i of `out` is token `row_indices[i]`."""
    declare_tasks(task, rows.load())
    row = token_of(task, row_indices)
    dim = shape.value_dim
    with loop(0, value_heads) as head:
        own = read[row, head * dim]
        gates = _of_head(projected[row], gate, head // shape.values_per_key)[head % shape.values_per_key * dim]
        factor = inverse_rms(own, dim, eps)
        for at, width in spans(dim, isa.lanes):
            normed, x = own[at].load(width) * factor * weight[at].load(width), gates[at].load(width)
            out[task, head * dim + at].store(normed * times_sigmoid(x, x))


def _of_head(row: Array, stride: Stride, key_head: Value) -> Array:
    return row[stride.start + key_head * stride.step]
