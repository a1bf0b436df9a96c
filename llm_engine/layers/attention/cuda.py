"""Attention on a GPU."""

from torch import Tensor

from llm_engine.backends.cuda.kernels.norm import norm_in_place
from llm_engine.backends.cuda.kernels.rotary import rotate_and_store
from llm_engine.backends.cuda.step import CudaStep
from llm_engine.layers.attention.spec import Attention
from llm_engine.layers.attention.torch import norm_across_heads, scale_queries


def run(layer: Attention, step: CudaStep, x: Tensor) -> Tensor:
    qkv = step.linear(layer.qkv, x)
    q, k, _ = qkv.split([len(part.outputs) for part in layer.qkv.parts], dim=1)
    if layer.norms_across_heads and layer.shard.degree > 1:  # Ranks have to exchange their sums.
        norm_across_heads(layer, step, q, k)
    elif layer.norms_across_heads:
        for projection, norm in zip((q, k), layer.wide_norms, strict=True):
            norm_in_place(projection, step.vector(norm), step.decoder.norm_eps)
    scale_queries(layer.query_scaling, step, q)

    group, place = step.layout.layer_places[layer.layer]
    keys, values = step.attention.kv.layer_blocks(place)
    queries = rotate_and_store(
        qkv,
        step.inputs.rotary_positions,
        step.inputs.slots[group],
        keys,
        values,
        step.frequencies[layer.rotary],
        step.decoder.rotaries[layer.rotary].scale,
        step.vector(layer.query_norm),
        step.vector(layer.key_norm),
        step.decoder.norm_eps,
    )
    attended = step.attention.attend_stored(layer.layer, queries, layer.scale, layer.softcap)
    return step.linear(layer.out, attended.flatten(1))
