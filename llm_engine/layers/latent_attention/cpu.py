"""The kernels of latent attention on the tuned CPU path.

The heads' own matrices are multiplied as experts are, as if every token had chosen them all. So they take any weight
format, and adapters.
"""

from functools import partial
from typing import Any

import numpy as np

from llm_engine.backends.cpu.attention.softmax import SUMS
from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.norm import add_norm
from llm_engine.backends.cpu.step import Rows
from llm_engine.backends.cpu.workspace import Kernels, Workspace
from llm_engine.layers.attention.cpu import scale_queries
from llm_engine.layers.latent_attention.cpu_attend import attend_latents, finish_latents, max_split_rows
from llm_engine.layers.latent_attention.cpu_heads import (
    join_heads,
    join_queries,
    list_slots,
    split_queries,
    store_latents,
)
from llm_engine.layers.latent_attention.cpu_segment import latent_segment_size
from llm_engine.layers.latent_attention.spec import LatentAttention
from llm_engine.layers.moe.cpu_products import multiply_experts
from llm_engine.layers.moe.cpu_routing import GROUP_WORDS


def kernels(layer: LatentAttention, space: Workspace, rows: Rows) -> Kernels:
    """Yield the kernels that store the latent of every token, and attend for `rows`."""
    step, heads, rank = space.step, layer.query_heads, layer.rank
    by_token, by_slot = space.buffers, space.buffers.taller(heads)
    paging, queries = step.paging(layer.layer), step.queries(layer.layer)
    rotation: dict[str, Any] = {"angles": space.angles[layer.rotary], "interleaved": layer.interleaved}
    int8 = step.kv.pages.dtype == np.int8
    call = partial(space.call, rows=rows)

    projected = by_token.get("latent projections", np.float32, layer.down.outputs)
    yield from space.linears.multiply(layer.down, step.every.count, space.normed, projected)
    latents, norm = projected[:, len(layer.down.parts[0].outputs) :], space.vector(layer.latent_norm)
    arrays = {"source": latents, "norm": norm, **rotation, **paging}
    yield space.call(store_latents, step.every, **arrays, rank=rank, dim=layer.cache.head_dim, eps=layer.norm_eps)
    head_queries = by_token.get("head queries", np.float32, len(layer.query_rows)) if layer.query_up else projected
    yield from _queries(layer, space, projected, head_queries)

    slots = by_token.get("head slots", np.int32, heads)[:, :heads]
    groups, group_count = by_slot.get("groups", np.int32, GROUP_WORDS), np.array([heads], np.int32)
    yield call(list_slots, slots=slots, groups=groups)
    linears, preparation = space.linears.for_experts(by_slot, rows.count, slots)
    yield from preparation

    unturned = by_slot.get("unturned queries", space.operand, layer.key_dim)
    wide = by_slot.get("latent floats", np.float32, SUMS + rank)  # the absorbed queries, and then attention's sums
    sizes = {"key_dim": layer.key_dim, "rotary_dim": layer.rotary_dim}
    own_heads: dict[str, Any] = {"row_indices": rows.indices, "slots": slots, "source": head_queries, **sizes}
    yield call(split_queries, **own_heads, out=unturned)
    yield from multiply_experts(linears, layer.head_keys, groups, group_count, unturned, wide)
    yield call(join_queries, **own_heads, **rotation, absorbed=wide, out=queries, rank=rank, int8=int8)

    split_rows = max_split_rows(token_budget=len(projected))
    softmax: dict[str, Any] = {"partials": wide, "rank": rank, "scale": layer.scale, "split_rows": split_rows}
    softmax["longest"] = step.longest
    work = {"rows": rows.count, "item_count": rows.item_count, "items": rows.items}
    yield Call(attend_latents, step.isa, **work, queries=queries, **softmax, **paging)
    sums = by_slot.get("sums of latents", space.operand, rank)
    yield call(finish_latents, slots=slots, **softmax, out=sums, segment=latent_segment_size(queries.dtype), int8=int8)

    values = by_slot.get("head values", space.operand, layer.value_dim)
    attended = by_token.get("attended", space.operand, layer.out.inputs)
    yield from multiply_experts(linears, layer.head_values, groups, group_count, sums, values)
    yield call(join_heads, slots=slots, source=values, out=attended, dim=layer.value_dim)
    yield from space.linears.multiply(layer.out, rows.count, attended, space.delta)


def _queries(layer: LatentAttention, space: Workspace, projected: np.ndarray, out: np.ndarray) -> Kernels:
    """Yield the kernels that finish every token's queries in `out`. Without a bottleneck, that is `projected`."""
    every = space.step.every
    if layer.query_norm and layer.query_up:
        size = layer.query_norm.size
        normed = space.buffers.get("query bottleneck", space.operand, size)
        arrays = {"residual": projected, "weight": space.vector(layer.query_norm), "out": normed}
        yield space.call(add_norm, every, row_indices=None, **arrays, size=size, eps=layer.norm_eps)
        yield from space.linears.multiply(layer.query_up, every.count, normed, out)
    if scaling := layer.query_scaling:
        arrays = {"positions": space.step.positions, "qkv": out}
        yield space.call(scale_queries, every, **arrays, queries=len(layer.query_rows), **scaling._asdict())
