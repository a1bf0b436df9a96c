"""The kernels of an MLP on the tuned CPU path."""

from llm_engine.backends.cpu.step import Rows
from llm_engine.backends.cpu.workspace import Kernels, Workspace
from llm_engine.layers.mlp.spec import MLP


def kernels(mlp: MLP, space: Workspace, rows: Rows) -> Kernels:
    gated = space.buffers.get("gated", space.operand, mlp.gate_up.outputs)
    yield from space.linears.multiply(mlp.gate_up, rows.count, space.normed, gated)
    yield from space.linears.multiply(mlp.out, rows.count, gated, space.delta)
