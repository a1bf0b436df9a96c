"""This module lists the kernels of Gemma 4's own operations on the tuned CPU path."""

from collections.abc import Iterator

import numpy as np

from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.step import Rows
from llm_engine.backends.cpu.workspace import Workspace
from llm_engine.layers.layer_inputs.cpu_kernels import gate_layer_input
from llm_engine.layers.layer_inputs.spec import LayerInputGate, LayerInputs, SharedAttention


def shared_attention_kernels(space: Workspace, attention: SharedAttention, rows: Rows) -> Iterator[Call]:
    step, norm = space.step, space.norm_weight(attention.query_norm)
    queries = space.buffers.get("queries", np.float32, attention.query.outputs)
    attended = space.buffers.get("attended", space.operand, attention.out.inputs)
    yield from space.linears.multiply(attention.query, rows.count, space.normed, queries)
    yield step.take_queries(attention.layer, rows, queries, space.angles[attention.rotary], norm, space.spec.norm_eps)
    yield step.attend(attention.layer, rows, attended, attention.scale, None)
    yield from space.linears.multiply(attention.out, rows.count, attended, space.delta)


def layer_inputs_kernels(space: Workspace, inputs: LayerInputs) -> Iterator[Call]:
    """Yield the kernels that find both terms of every layer's input, while the residual stream is the embedding."""
    every, (embedded, projected) = space.step.every, _terms(space, inputs)
    yield space.linears.embed(inputs.embedding, every.count, space.step.token_ids, inputs.norm.size**0.5, embedded)
    yield space.add_norm(every, space.residual, space.normed)
    yield from space.linears.multiply(inputs.projection, every.count, space.normed, projected)


def input_gate_kernels(space: Workspace, gate: LayerInputGate, rows: Rows) -> Iterator[Call]:
    gates = space.buffers.get("input gates", np.float32, gate.gate.outputs)
    gated = space.buffers.get("gated input", space.operand, gate.gate.outputs)
    embedded, projected = (each[:, gate.channels.start : gate.channels.stop] for each in _terms(space, gate.inputs))
    yield from space.linears.multiply(gate.gate, rows.count, space.normed, gates)
    yield Call(
        gate_layer_input,
        space.isa,
        rows=rows.count,
        picks=rows.picks,
        gates=gates,
        embedded=embedded,
        projected=projected,
        norm=space.norm_weight(gate.inputs.norm),
        out=gated,
        activation=gate.activation,
        eps=space.spec.norm_eps * space.spec.hidden_size,  # as if the projection were divided by the root of that size
    )
    yield from space.linears.multiply(gate.out, rows.count, gated, space.delta)


def _terms(space: Workspace, inputs: LayerInputs) -> list[np.ndarray]:
    return [space.buffers.get(f"{term} inputs", np.float32, inputs.projection.outputs) for term in ("token", "stream")]
