"""On the tuned CPU path, these are the kernels of a gated delta layer."""

from collections.abc import Iterator

import numpy as np

from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.step import Rows
from llm_engine.backends.cpu.workspace import Workspace
from llm_engine.layers.gated_delta.cpu_kernels import norm_and_gate
from llm_engine.layers.gated_delta.spec import GatedDelta


def gated_delta_kernels(space: Workspace, layer: GatedDelta, rows: Rows) -> Iterator[Call]:
    """Yield the kernels that take every token into the state, and compute the layer's result for `rows`."""
    assert space.states
    projected = space.buffers.get("projected", np.float32, layer.projection.outputs)
    read = space.buffers.get("read", np.float32, layer.out.inputs)
    gated = space.buffers.get("attended", space.operand, layer.out.inputs)
    yield from space.linears.multiply(layer.projection, space.step.every.count, space.normed, projected)
    yield from space.states.mix(layer, space.weights, projected, read)
    yield Call(
        norm_and_gate,
        space.isa,
        rows=rows.count,
        picks=rows.picks,
        read=read,
        projected=projected,
        weight=space.weights[layer.norm.name],
        out=gated,
        value_heads=layer.value_heads,
        shape=layer.shape,
        gate=layer.columns.gate,
        eps=space.spec.norm_eps,
    )
    yield from space.linears.multiply(layer.out, rows.count, gated, space.delta)
