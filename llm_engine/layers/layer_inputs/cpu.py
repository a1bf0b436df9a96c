"""The kernels of per-layer embeddings on the tuned CPU path."""

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import declare_tasks, spans
from llm_engine.backends.cpu.codegen.values import Value
from llm_engine.backends.cpu.functions import activate, inverse_rms
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.rows import token_of
from llm_engine.backends.cpu.step import Rows
from llm_engine.backends.cpu.workspace import Kernels, Workspace
from llm_engine.layers.layer_inputs.spec import LayerInputGate, LayerInputs


def prelude_kernels(inputs: LayerInputs, space: Workspace) -> Kernels:
    """Yield the kernels that find both terms of every layer's input."""
    every = space.step.every
    embedded, projected = _terms(inputs, space)
    yield space.linears.embed(inputs.embedding, every.count, space.step.token_ids, inputs.size**0.5, embedded)
    yield space.add_norm(every, space.residual, space.normed)
    yield from space.linears.multiply(inputs.projection, every.count, space.normed, projected)


def kernels(gate: LayerInputGate, space: Workspace, rows: Rows) -> Kernels:
    gates = space.buffers.get("input gates", np.float32, gate.gate.outputs)
    gated = space.buffers.get("gated input", space.operand, gate.gate.outputs)
    embedded, projected = _terms(gate.inputs, space)
    yield from space.linears.multiply(gate.gate, rows.count, space.normed, gates)
    yield space.call(
        gate_layer_input,
        rows,
        row_indices=rows.indices,
        gates=gates,
        embedded=embedded[:, gate.channels],
        projected=projected[:, gate.channels],
        norm=space.vector(gate.inputs.norm),
        out=gated,
        activation=gate.activation,
        eps=space.decoder.norm_eps * gate.hidden_size,  # as if the projection were divided by the root of that size
    )
    yield from space.linears.multiply(gate.out, rows.count, gated, space.delta)


def _terms(inputs: LayerInputs, space: Workspace) -> list[np.ndarray]:
    return [space.buffers.get(f"{term} inputs", np.float32, inputs.projection.outputs) for term in ("token", "stream")]


def gate_layer_input(
    isa: Instructions,
    task: Value,
    rows: Array,
    row_indices: Array | None,
    gates: Array,
    embedded: Array,
    projected: Array,
    norm: Array,
    out: Array,
    activation: str,
    eps: float,
) -> None:
    """Write `activation(gates)` times the input of `LayerInputs`."""
    declare_tasks(task, rows.load())
    token = token_of(task, row_indices)
    size = embedded.shape[1]
    factor = inverse_rms(projected[token], size, eps)
    for start, width in spans(size, isa.lanes):
        normed = projected[token, start].load(width) * factor * norm[start].load(width)
        mixed = (normed + embedded[token, start].load(width)) * 0.5**0.5
        out[task, start].store(activate(activation, gates[task, start].load(width)) * mixed)
