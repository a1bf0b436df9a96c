"""On the tuned CPU path, each kind of operation lists its kernels. This module has those of attention and the MLP."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import NUMPY_TYPES
from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.host import instructions_for
from llm_engine.backends.cpu.memory import Buffers, zeros
from llm_engine.backends.cpu.norm import add_norm
from llm_engine.backends.cpu.packing import packed_weights
from llm_engine.backends.cpu.products.linear_layers import LinearLayers
from llm_engine.backends.cpu.state_step import StateBatch
from llm_engine.backends.cpu.step import InputBatch, Rows
from llm_engine.config import DecoderSpec, EngineConfig
from llm_engine.layers.attention.cpu_gate import drop_gates, gate_heads
from llm_engine.layers.attention.cpu_kernels import find_squares, norm_across_heads, norm_values, scale_queries
from llm_engine.layers.graph import Attention, DenseMLP
from llm_engine.layers.parts import Norm


class PartialSum(NamedTuple):
    """Among kernels, this marks where the first `rows` of `values` are replaced by their sum over the ranks."""

    rows: np.ndarray  # their count
    values: np.ndarray


class Workspace:
    """A workspace holds the arrays that the kernels are bound to. An operation reads `normed` and writes `delta`."""

    def __init__(self, config: EngineConfig, spec: DecoderSpec) -> None:
        self.config, self.spec = config, spec
        self.isa = isa = instructions_for(config.arithmetic)
        self.weights = packed_weights(isa, config, spec)
        self.step = InputBatch(isa, config, spec.heads)
        self.operand = NUMPY_TYPES[isa.operand_dtype]  # the type of a linear layer's input
        self.buffers = Buffers(config.token_budget, isa.panel)
        self.linears = LinearLayers(isa, self.weights, config.weight_formats, self.buffers)
        self.residual = self.buffers.get("residual", np.float32, spec.hidden_size)
        self.delta = self.buffers.get("delta", np.float32, spec.hidden_size)
        self.normed = self.buffers.get("normed", self.operand, spec.hidden_size)
        self.angles = [zeros(np.float32, config.token_budget, 2, len(r.inverse_frequencies)) for r in spec.rotaries]
        state = self.step.kv.state
        self.states = StateBatch(isa, config, state, self.buffers) if state else None

    def norm_weight(self, norm: Norm | None) -> np.ndarray | None:
        return self.weights[norm.name] if norm else None

    def add_norm(
        self, rows: Rows, stream: np.ndarray, out: np.ndarray, weight: np.ndarray | None = None, **addition: object
    ) -> Call:
        """Return the kernel that writes `rows` of `stream` to `out`. Only the residual stream has every token's row."""
        return Call(
            add_norm,
            self.isa,
            rows=rows.count,
            picks=rows.picks if stream is self.residual else None,
            residual=stream,
            weight=weight,
            out=out,
            size=self.spec.hidden_size,
            eps=self.spec.norm_eps,
            **{"delta": None, "delta_weight": None} | addition,
        )


def attention_kernels(space: Workspace, attention: Attention, rows: Rows) -> Iterator[Call | PartialSum]:
    """Yield the kernels that store the KV of every token, and attend for `rows`."""
    step = space.step
    queries, keys, *_ = (len(part.outputs) for part in attention.qkv.parts)
    qkv = space.buffers.get("qkv", np.float32, queries + 2 * keys)
    attended = space.buffers.get("attended", space.operand, attention.out.inputs)
    head_norms = space.norm_weight(attention.query_norm), space.norm_weight(attention.key_norm)
    yield from space.linears.multiply(attention.qkv, step.every.count, space.normed, qkv)
    if attention.gated:
        gates = {"projected": qkv, "heads": space.spec.heads, "dim": attention.out.inputs // space.spec.heads}
        qkv = space.buffers.get("qkv without gates", np.float32, size := attention.qkv.outputs - attention.out.inputs)
        yield Call(drop_gates, space.isa, rows=step.every.count, qkv=qkv, size=size, **gates)
    if attention.norms_across_heads:
        yield from _norm_across_heads(space, attention, qkv)
    if scaling := space.spec.query_scaling:
        sizes = {"queries": attention.out.inputs, "beta": scaling.beta, "period": scaling.period}
        yield Call(scale_queries, space.isa, rows=step.every.count, positions=step.positions, qkv=qkv, **sizes)
    if space.spec.value_norm:
        own = space.config.layout.for_layer(attention.layer)
        values = {"source": qkv[:, attention.qkv.outputs - keys :], "out": qkv[:, queries + keys :]}
        heads = {"heads": own.kv_heads, "dim": own.head_dim}
        yield Call(norm_values, space.isa, rows=step.every.count, **values, **heads, eps=space.spec.norm_eps)
    yield step.store(attention.layer, qkv, space.angles[attention.rotary], *head_norms, space.spec.norm_eps)
    ungated = space.buffers.get("ungated", np.float32, attention.out.inputs) if attention.gated else attended
    yield step.attend(
        attention.layer, rows, ungated, attention.scale, attention.softcap, space.norm_weight(attention.sinks)
    )
    if attention.gated:
        yield Call(gate_heads, space.isa, rows=rows.count, picks=rows.picks, attended=ungated, out=attended, **gates)
    yield from space.linears.multiply(attention.out, rows.count, attended, space.delta)


def _norm_across_heads(space: Workspace, attention: Attention, qkv: np.ndarray) -> Iterator[Call | PartialSum]:
    rows, squares = space.step.every.count, space.buffers.get("squares", np.float32, 2)
    queries, keys = (part.outputs for part in attention.qkv.parts[:2])
    query_weight, key_weight = (space.weights[norm.name] for norm in attention.norms_across_heads)
    shared = {"rows": rows, "qkv": qkv, "queries": len(queries), "keys": len(keys), "squares": squares}
    yield Call(find_squares, space.isa, **shared)
    yield PartialSum(rows, squares[:, :2])
    yield Call(
        norm_across_heads,
        space.isa,
        **shared,
        query_weight=query_weight[queries.start :],
        key_weight=key_weight[keys.start :],
        ranks=space.config.shard.degree,
        eps=space.spec.norm_eps,
    )


def mlp_kernels(space: Workspace, mlp: DenseMLP, rows: Rows) -> Iterator[Call]:
    gated = space.buffers.get("gated", space.operand, mlp.gate_up.outputs)
    yield from space.linears.multiply(mlp.gate_up, rows.count, space.normed, gated)
    yield from space.linears.multiply(mlp.out, rows.count, gated, space.delta)
