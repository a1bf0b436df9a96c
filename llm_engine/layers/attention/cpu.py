"""The kernels of attention on the tuned CPU path. All families share those that the step's batch binds."""

from functools import partial

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import declare_tasks, loop, spans
from llm_engine.backends.cpu.codegen.values import F32, F64, Value, intrinsic
from llm_engine.backends.cpu.functions import inverse_rms, sum_of_squares, times_sigmoid
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.rows import token_of
from llm_engine.backends.cpu.step import Rows
from llm_engine.backends.cpu.workspace import Kernels, PartialSum, Workspace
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
        key_norm = space.vector(layer.key_norm)
        yield step.store(layer.layer, qkv=qkv, angles=angles, query_norm=query_norm, key_norm=key_norm, eps=eps)
    else:
        yield from space.linears.multiply(layer.qkv, rows.count, space.normed, projected)
        yield step.take_queries(layer.shared_kv, rows, source=projected, angles=angles, norm=query_norm, eps=eps)

    kv_layer = layer.layer if layer.shared_kv is None else layer.shared_kv
    attended = space.buffers.get("attended", space.operand, query_size)
    ungated = space.buffers.get("ungated", np.float32, query_size) if layer.gates or layer.head_gate else attended
    sinks = space.vector(layer.sink_scores)
    yield from step.attend(kv_layer, rows, out=ungated, scale=layer.scale, cap=layer.softcap, sinks=sinks)
    arrays = {"row_indices": rows.indices, "attended": ungated, "out": attended}
    if layer.gates:
        yield space.call(gate_heads, rows, **arrays, projected=projected, **heads)
    elif layer.head_gate:
        gates = space.buffers.get("head gates", np.float32, layer.query_heads)
        yield from space.linears.multiply(layer.head_gate, step.every.count, space.normed, gates)
        yield space.call(gate_heads, rows, **arrays, projected=gates, **heads, one_per_head=True)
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


def find_squares(
    _isa: Instructions, task: Value, rows: Array, qkv: Array, queries: int, keys: int, squares: Array
) -> None:
    """Write the mean square of a token's `queries` channels, and that of its `keys` channels, to `squares`."""
    declare_tasks(task, rows.load())
    for place, (first, size) in enumerate(((0, queries), (queries, keys))):
        squares[task, place].store(sum_of_squares(qkv[task, first], size) / float(size))


def norm_across_heads(
    isa: Instructions,
    task: Value,
    rows: Array,
    qkv: Array,
    queries: int,
    keys: int,
    squares: Array,
    query_weight: Array,
    key_weight: Array,
    ranks: int,
    eps: float,
) -> None:
    """Apply one RMS norm to all the query heads, and one to all the key heads. `squares` is a sum over the ranks."""
    declare_tasks(task, rows.load())
    for place, (first, size, weight) in enumerate(((0, queries, query_weight), (queries, keys, key_weight))):
        row = qkv[task, first]
        factor = 1.0 / intrinsic("sqrt", squares[task, place].load() / float(ranks) + eps)
        for start, width in spans(size, isa.lanes):
            row[start].store(row[start].load(width) * factor * weight[start].load(width))


def scale_queries(
    isa: Instructions, task: Value, rows: Array, positions: Array, qkv: Array, queries: int, beta: float, period: int
) -> None:
    """Multiply a token's queries by the factor that `QueryScaling` gives for its position."""
    declare_tasks(task, rows.load())
    periods = (positions[task].load() // period + 1).convert("sitofp", F64)
    row, factor = qkv[task], intrinsic("log", periods).convert("fptrunc", F32) * beta + 1.0
    for start, width in spans(queries, isa.lanes):
        row[start].store(row[start].load(width) * factor)


def norm_values(
    isa: Instructions, task: Value, rows: Array, source: Array, out: Array, heads: int, dim: int, eps: float
) -> None:
    """Write the RMS norm of each head of `source`, which has no weight, to `out`. The two may be the same."""
    declare_tasks(task, rows.load())
    with loop(0, heads * dim, dim) as first:
        factor = inverse_rms(source[task, first], dim, eps)
        for start, width in spans(dim, isa.lanes):
            out[task, first + start].store(source[task, first + start].load(width) * factor)


def drop_gates(
    isa: Instructions, task: Value, rows: Array, projected: Array, qkv: Array, heads: int, dim: int, size: int
) -> None:
    """Copy the queries, keys and values, `size` numbers in all, from a row in which a gate follows each query."""
    declare_tasks(task, rows.load())
    with loop(0, heads) as head:
        for at, width in spans(dim, isa.lanes):
            qkv[task, head * dim + at].store(projected[task, 2 * head * dim + at].load(width))
    for at, width in spans(size - heads * dim, isa.lanes):
        qkv[task, heads * dim + at].store(projected[task, 2 * heads * dim + at].load(width))


def gate_heads(
    isa: Instructions,
    task: Value,
    rows: Array,
    row_indices: Array | None,
    attended: Array,
    projected: Array,
    out: Array,
    heads: int,
    dim: int,
    one_per_head: bool = False,
) -> None:
    """Gate each head of `attended`. Its row i belongs to row `row_indices[i]` of `projected`.

    There a head's gates follow its query, unless the row has just one gate for each head.
    """
    declare_tasks(task, rows.load())
    gates = projected[token_of(task, row_indices)]
    with loop(0, heads) as head:
        for at, width in spans(dim, isa.lanes):
            gate = gates[head].load() if one_per_head else gates[(2 * head + 1) * dim + at].load(width)
            out[task, head * dim + at].store(times_sigmoid(attended[task, head * dim + at].load(width), gate))
