"""The kernels of a short convolution on the tuned CPU path.

They take a sequence's tokens one at a time, so the bits do not depend on how it is cut into steps.
"""

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import Array, scratch
from llm_engine.backends.cpu.codegen.flow import declare_tasks, loop, spans
from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.codegen.values import Value, constant
from llm_engine.backends.cpu.functions import multiply_add
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.rows import token_of
from llm_engine.backends.cpu.state_pages import LayerState
from llm_engine.backends.cpu.state_step import Span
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
    arguments = space.states.arguments(layer.layer) | {
        "taps": space.weights[layer.taps.name].reshape(channels, layer.size).T.copy(),
        "bias": space.vector(layer.bias),
        "out": convolved,
        "size": layer.size,
        "channels": channels,
    }

    def recurrence(source: np.ndarray) -> list[Call]:
        return [Call(convolve_gated, space.isa, projected=source, **arguments)]

    yield from space.linears.multiply(layer.projection, space.step.every.count, space.normed, projected)
    yield from space.states.advance(layer.layer, projected, 3 * channels, recurrence)
    arrays = {"row_indices": rows.indices, "gates": projected[:, channels:], "convolved": convolved, "out": gated}
    yield space.call(gate_output, rows, **arrays, channels=channels)
    yield from space.linears.multiply(layer.out, rows.count, gated, space.delta)


def convolve_gated(
    isa: Instructions,
    task: Value,
    sequences: Array,
    all_spans: Array,
    blocks: Array,
    pages: Array,
    first_page: Array,
    projected: Array,
    taps: Array,
    bias: Array | None,
    out: Array,
    size: int,
    channels: int,
) -> None:
    """Write `conv(B * x)` to `out`. A task is one KV head of one sequence, and `taps` is [size, channels]."""
    heads, past = pages.shape[2], size - 1
    head_channels = channels // heads
    declare_tasks(task, sequences.load() * heads)
    sequence, head = task // heads, task % heads
    state = LayerState(pages, blocks[sequence], first_page.load(), head)
    inputs = scratch(np.float32, past * head_channels)  # the last ones, oldest first
    span = Span(all_spans[sequence], state, 0, inputs, past * head_channels, isa.lanes)
    with loop(span.first, span.end) as row:
        for at, width in spans(head_channels, isa.lanes):
            channel = head * head_channels + at
            window = [inputs[tap * head_channels + at].load(width) for tap in range(past)]
            window.append(projected[row, channel].load(width) * projected[row, 2 * channels + channel].load(width))
            total = constant(0.0, width) if bias is None else bias[channel].load(width)
            for tap, value in enumerate(window):
                total = multiply_add(value, taps[tap, channel].load(width), total)
            out[row, channel].store(total)
            for tap, value in enumerate(window[1:]):
                inputs[tap * head_channels + at].store(value)
        span.save_after(row)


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
