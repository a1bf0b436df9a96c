"""The kernels of a Mamba-2 layer on the tuned CPU path.

They take a sequence's tokens one at a time, so the bits do not depend on how it is cut into steps.
"""

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import Array, scratch
from llm_engine.backends.cpu.codegen.flow import declare_tasks, loop, spans
from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.codegen.values import Value, intrinsic, maximum, minimum, select
from llm_engine.backends.cpu.functions import LOG2_E, exp2, multiply_add, sum_of_squares, times_sigmoid
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.rows import token_of
from llm_engine.backends.cpu.state_math import convolve_next, prefetch_ahead, read_strip, softplus
from llm_engine.backends.cpu.state_step import StateTask
from llm_engine.backends.cpu.step import Rows
from llm_engine.backends.cpu.workspace import Kernels, PartialSum, Workspace
from llm_engine.layers.mamba2.spec import Mamba2, Section, StepLimits

DECAY, STEP = 0, 1
_LEAST_DECAY = 2.0**-64  # A smaller one counts as zero, for it could give subnormal products, which are slow.


def kernels(layer: Mamba2, space: Workspace, rows: Rows) -> Kernels:
    """Yield the kernels that take every token into the state, and compute the layer's result for `rows`."""
    assert space.states
    buffers, channels, groups = space.buffers, len(layer.own_channels), len(layer.own_groups)
    projected = buffers.get("projected", np.float32, layer.projection.outputs)
    read = buffers.get("read", np.float32, channels)
    taps, log_rates = space.weights[layer.taps.name], space.weights[layer.log_rate.name]
    shared = {
        "mixed": buffers.get("convolved", np.float32, layer.own_sections * layer.section.channels),
        "steps": buffers.get("decay and step", np.float32, 2 * len(layer.own_heads)),
        "section": layer.section,
    }
    mixing = {
        "taps": space.derive(lambda: taps.reshape(-1, layer.conv_size).T.copy()),
        "bias": space.vector(layer.conv_bias),
        "rates": space.derive(lambda: np.exp(log_rates.astype(np.float64)).astype(np.float32)),
        "step_bias": space.vector(layer.step_bias),
        "limits": layer.step_limits,
        "groups": groups,
    }

    def recurrence(source: np.ndarray, **state: np.ndarray) -> list[Call]:
        return [
            Call(convolve_sections, space.isa, projected=source, **mixing, **shared, **state),
            Call(scan_heads, space.isa, skips=space.vector(layer.skip), out=read, **shared, **state),
        ]

    yield from space.linears.multiply(layer.projection, space.step.every.count, space.normed, projected)
    after_gate = projected[:, channels:]
    yield from space.states.advance(layer.layer, after_gate, layer.projection.outputs - channels, recurrence)

    squares = buffers.get("squares", np.float32, groups)
    normed = buffers.get("attended", space.operand, channels)
    by_group = {"row_indices": rows.indices, "squares": squares, "groups": groups, "size": channels // groups}
    yield space.call(gate_groups, rows, read=read, gates=projected, **by_group)
    if layer.ranks_per_group > 1:
        yield PartialSum(rows.count, squares[:, :1])
    weight, eps = space.vector(layer.norm), space.decoder.norm_eps
    yield space.call(
        norm_groups, rows, gated=read, weight=weight, out=normed, ranks=layer.ranks_per_group, eps=eps, **by_group
    )
    yield from space.linears.multiply(layer.out, rows.count, normed, space.delta)


def convolve_sections(
    isa: Instructions,
    task: Value,
    projected: Array,
    taps: Array,
    bias: Array | None,
    rates: Array,
    step_bias: Array,
    limits: StepLimits,
    groups: int,
    mixed: Array,
    steps: Array,
    section: Section,
    **state: Array,
) -> None:
    """Write each section's x, B and C to `mixed`, and each head's decay and time step to `steps`.

    A row of `projected` holds the convolution's channels and then the time steps. `taps` is [conv_size, channels].
    """
    work = StateTask(isa, task, section.per_kv_head, state)
    own, state_size, first_step = work.head, section.state_size, taps.shape[1]
    first_b = first_step - 2 * groups * state_size + own % groups * state_size
    parts = (  # of x, B and C: the first channel in the section, the first in a row, and how many there are
        (0, own * section.head_channels, section.head_channels),
        (section.head_channels, first_b, state_size),
        (section.head_channels + state_size, first_b + groups * state_size, state_size),
    )
    inputs = scratch(np.float32, (section.conv_size - 1) * section.channels)
    with work.rows(own % section.per_kv_head * inputs.shape[0], inputs) as row:
        for first_channel, first_column, size in parts:
            for at, width in spans(size, isa.lanes):
                channel, column = first_channel + at, first_column + at
                prefetch_ahead(projected, row, column, width)
                prefetch_ahead(mixed, row, own * section.channels + channel, width)
                new, start = projected[row, column].load(width), bias[column].load(width) if bias else None
                total = convolve_next(inputs[channel], section.channels, taps.rows_from(0, column), new, start)
                mixed[row, own * section.channels + channel].store(times_sigmoid(total, total))
        work.save_after(row)
        with loop(own * section.heads, (own + 1) * section.heads) as head:
            step = maximum(limits.least, softplus(projected[row, first_step + head].load() + step_bias[head].load()))
            if limits.greatest is not None:
                step = minimum(limits.greatest, step)
            decay = exp2(step * rates[head].load() * -LOG2_E)
            steps[row, 2 * head + DECAY].store(select(decay < _LEAST_DECAY, 0.0, decay))
            steps[row, 2 * head + STEP].store(step)


def scan_heads(
    isa: Instructions,
    task: Value,
    mixed: Array,
    steps: Array,
    skips: Array,
    out: Array,
    section: Section,
    **state: Array,
) -> None:
    """Run each head's matrix through its sequence's rows, and write what they read to `out`.

    A head's channels do not meet, so one strip of them at a time stays in the first-level cache for all the rows.
    """
    dim, state_size, width = section.head_dim, section.state_size, section.strip_size
    heads_per_kv_head = section.per_kv_head * section.heads
    offset = section.per_kv_head * (section.conv_size - 1) * section.channels  # The matrices follow the inputs.
    work = StateTask(isa, task, heads_per_kv_head, state)
    head, strip = work.head, scratch(np.float32, state_size * width)
    first = head // section.heads * section.channels
    first_x, first_b = first + head % section.heads * dim, first + section.head_channels
    with (
        loop(0, dim, width) as channel,
        work.rows(offset + (head % heads_per_kv_head * dim + channel) * state_size, strip) as row,
    ):
        prefetch_ahead(mixed, row, first_x + channel, width)
        prefetch_ahead(mixed, row, first_b, 2 * state_size)
        prefetch_ahead(steps, row, 2 * head, 2)
        prefetch_ahead(out, row, head * dim + channel, width)
        x, b, c = mixed[row, first_x + channel].load(width), mixed[row, first_b], mixed[row, first_b + state_size]
        decay, step = (steps[row, 2 * head + kind].load() for kind in (DECAY, STEP))
        read = read_strip(isa, strip, width, c, (b, decay, x * step))
        out[row, head * dim + channel].store(multiply_add(x, skips[head].load(), read))
        work.save_after(row)


def gate_groups(
    isa: Instructions,
    task: Value,
    rows: Array,
    row_indices: Array | None,
    read: Array,
    gates: Array,
    squares: Array,
    groups: int,
    size: int,
) -> None:
    """Gate the row `row_indices[i]` of `read`, and write the mean square of each group to row i of `squares`."""
    declare_tasks(task, rows.load())
    token = token_of(task, row_indices)
    for at, width in spans(groups * size, isa.lanes):
        gate = gates[token, at].load(width)
        read[token, at].store(read[token, at].load(width) * times_sigmoid(gate, gate))
    with loop(0, groups) as group:
        squares[task, group].store(sum_of_squares(read[token, group * size], size) / float(size))


def norm_groups(
    isa: Instructions,
    task: Value,
    rows: Array,
    row_indices: Array | None,
    gated: Array,
    squares: Array,
    weight: Array,
    out: Array,
    groups: int,
    size: int,
    ranks: int,
    eps: float,
) -> None:
    """Norm each group of the row `row_indices[i]` into row i of `out`. `squares` is a sum over `ranks`."""
    declare_tasks(task, rows.load())
    token = token_of(task, row_indices)
    with loop(0, groups) as group:
        factor = 1.0 / intrinsic("sqrt", squares[task, group].load() / float(ranks) + eps)
        for at, width in spans(size, isa.lanes):
            channel = group * size + at
            out[task, channel].store(gated[token, channel].load(width) * factor * weight[channel].load(width))
