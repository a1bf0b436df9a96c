"""The kernels of a gated delta layer on the tuned CPU path."""

import numpy as np

from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.step import Rows
from llm_engine.backends.cpu.workspace import Kernels, Workspace
from llm_engine.layers.gated_delta.cpu_kernels import convolve, delta_rule, norm_and_gate
from llm_engine.layers.gated_delta.spec import GatedDelta


def kernels(layer: GatedDelta, space: Workspace, rows: Rows) -> Kernels:
    """Yield the kernels that take every token into the state, and compute the layer's result for `rows`."""
    assert space.states
    shape, buffers = layer.shape, space.buffers
    projected = buffers.get("projected", np.float32, layer.projection.outputs)
    read = buffers.get("read", np.float32, layer.out.inputs)
    gated = buffers.get("attended", space.operand, layer.out.inputs)
    taps = space.weights[layer.conv.name].reshape(-1, shape.conv_size)[np.array(layer.conv_order)]
    taps = taps.transpose(0, 2, 1).copy()
    rates = np.exp(space.weights[layer.log_rate.name].astype(np.float64))
    decays = np.stack([rates, space.weights[layer.decay_bias.name]], axis=1).astype(np.float32)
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
