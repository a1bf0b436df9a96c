"""The kernels of attention on the tuned CPU path."""

from functools import partial

import numpy as np

from llm_engine.backends.cpu.step import Rows
from llm_engine.backends.cpu.workspace import Kernels, PartialSum, Workspace
from llm_engine.layers.attention.cpu_kernels import (
    drop_gates,
    find_squares,
    gate_heads,
    norm_across_heads,
    norm_values,
    scale_queries,
)
from llm_engine.layers.attention.spec import Attention


def kernels(layer: Attention, space: Workspace, rows: Rows) -> Kernels:
    """Yield the kernels that store the KV of every token, and attend for `rows`."""
    step, eps = space.step, space.decoder.norm_eps
    query_size, key_size = len(layer.query_rows), len(layer.key_rows)
    angles, query_norm = space.angles[layer.rotary], space.vector(layer.query_norm)
    heads = {"heads": layer.query_heads, "dim": layer.head_dim}
    # The values get room of their own even where the keys serve as values.
    projected = space.buffers.get("qkv", np.float32, len(layer.qkv.parts[0].outputs) + 2 * key_size)
    if layer.shared_kv is None:
        yield from space.linears.multiply(layer.qkv, step.every.count, space.normed, projected)
        qkv = projected
        if layer.gates:
            size = query_size + 2 * key_size
            qkv = space.buffers.get("qkv without gates", np.float32, size)
            yield space.call(drop_gates, step.every, projected=projected, qkv=qkv, **heads, size=size)
        yield from _before_rotation(layer, space, qkv)
        yield step.store(layer.layer, qkv, angles, query_norm, space.vector(layer.key_norm), eps)
    else:
        yield from space.linears.multiply(layer.qkv, rows.count, space.normed, projected)
        yield step.take_queries(layer.shared_kv, rows, projected, angles, query_norm, eps)

    kv_layer = layer.layer if layer.shared_kv is None else layer.shared_kv
    attended = space.buffers.get("attended", space.operand, query_size)
    ungated = space.buffers.get("ungated", np.float32, query_size) if layer.gates else attended
    yield step.attend(kv_layer, rows, ungated, layer.scale, layer.softcap, space.vector(layer.sink_scores))
    if layer.gates:
        arrays = {"row_indices": rows.indices, "attended": ungated, "projected": projected, "out": attended}
        yield space.call(gate_heads, rows, **arrays, **heads)
    yield from space.linears.multiply(layer.out, rows.count, attended, space.delta)


def _before_rotation(layer: Attention, space: Workspace, qkv: np.ndarray) -> Kernels:
    """Yield the kernels with which some families change the projections in place."""
    every, eps = space.step.every, space.decoder.norm_eps
    query_size, key_size = len(layer.query_rows), len(layer.key_rows)
    if layer.norms_across_heads:
        squares = space.buffers.get("squares", np.float32, 2)
        call = partial(space.call, rows=every, qkv=qkv, queries=query_size, keys=key_size, squares=squares)
        query_weight, key_weight = (space.weights[norm.name] for norm in layer.wide_norms)
        yield call(find_squares)
        yield PartialSum(every.count, squares[:, :2])
        yield call(
            norm_across_heads,
            query_weight=query_weight[layer.query_rows.start :],
            key_weight=key_weight[layer.key_rows.start :],
            ranks=layer.shard.degree,
            eps=eps,
        )
    if scaling := layer.query_scaling:
        arrays = {"positions": space.step.positions, "qkv": qkv}
        yield space.call(scale_queries, every, **arrays, queries=query_size, beta=scaling.beta, period=scaling.period)
    if layer.value_norms:
        values = qkv[:, query_size + key_size :]
        source = qkv[:, layer.qkv.outputs - key_size :]  # the last projection, which may be the keys
        heads = key_size // layer.head_dim
        yield space.call(norm_values, every, source=source, out=values, heads=heads, dim=layer.head_dim, eps=eps)
