"""The kernels of a short convolution on the tuned CPU path.

They take a sequence's tokens one at a time, so the bits do not depend on how it is cut into steps.
"""

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import Array, scratch
from llm_engine.backends.cpu.codegen.flow import declare_tasks, spans
from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.codegen.values import Value, constant
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.rows import token_of
from llm_engine.backends.cpu.state_math import convolve_next
from llm_engine.backends.cpu.state_step import StateTask
from llm_engine.backends.cpu.step import Rows
from llm_engine.backends.cpu.workspace import Kernels, Workspace
from llm_engine.layers.short_conv.spec import ShortConv


def kernels(layer: ShortConv, space: Workspace, rows: Rows) -> Kernels:
    """Yield the kernels that take every token into the state, and compute the layer's result for `rows`."""
    assert space.states
    channels = len(layer.channels)
    projected = space.buffers.get("projected", np.float32, 3 * channels)
    convolved = space.buffers.get("convolved", np.float32, channels)
    gated = space.buffers.get("attended", space.operand, channels)
    taps = space.weights[layer.taps.name]
    arguments = {
        "taps": space.derive(lambda: taps.reshape(channels, layer.size).T.copy()),
        "bias": space.vector(layer.bias),
        "out": convolved,
        "size": layer.size,
        "head_channels": layer.head_channels,
    }

    def recurrence(source: np.ndarray, **state: np.ndarray) -> list[Call]:
        return [Call(convolve_gated, space.isa, projected=source, **arguments, **state)]

    yield from space.linears.multiply(layer.projection, space.step.every.count, space.normed, projected)
    yield from space.states.advance(layer.layer, projected, 3 * channels, recurrence)
    arrays = {"row_indices": rows.indices, "gates": projected[:, channels:], "convolved": convolved, "out": gated}
    yield space.call(gate_output, rows, **arrays, channels=channels)
    yield from space.linears.multiply(layer.out, rows.count, gated, space.delta)


def convolve_gated(
    isa: Instructions,
    task: Value,
    projected: Array,
    taps: Array,
    bias: Array | None,
    out: Array,
    size: int,
    head_channels: int,
    **state: Array,
) -> None:
    """Write `conv(B * x)` to `out`. A task is one KV head of one sequence, and `taps` is [size, channels]."""
    past, channels = size - 1, taps.shape[1]
    work = StateTask(isa, task, 1, state)
    inputs = scratch(np.float32, past * head_channels)  # the last ones, oldest first
    with work.rows(0, inputs) as row:
        for at, width in spans(head_channels, isa.lanes):
            channel = work.head * head_channels + at
            new = projected[row, channel].load(width) * projected[row, 2 * channels + channel].load(width)
            start = constant(0.0, width) if bias is None else bias[channel].load(width)
            out[row, channel].store(convolve_next(inputs[at], head_channels, taps.rows_from(0, channel), new, start))
        work.save_after(row)


def gate_output(
    isa: Instructions,
    task: Value,
    rows: Array,
    row_indices: Array | None,
    gates: Array,
    convolved: Array,
    out: Array,
    channels: int,
) -> None:
    declare_tasks(task, rows.load())
    token = token_of(task, row_indices)
    for at, width in spans(channels, isa.lanes):
        out[task, at].store(gates[token, at].load(width) * convolved[token, at].load(width))
