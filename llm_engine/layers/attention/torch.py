"""Attention in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.torch.step import TorchStep
from llm_engine.layers.attention.spec import Attention, QueryScaling


def run(layer: Attention, step: TorchStep, x: Tensor) -> Tensor:
    projections = step.linear(layer.qkv, x).split([len(part.outputs) for part in layer.qkv.parts], dim=1)
    if layer.norms_across_heads:
        norm_across_heads(layer, step, *projections[:2])
    scale_queries(layer.query_scaling, step, projections[0])
    q, *keys_and_values = (each.unflatten(1, (-1, layer.head_dim)) for each in projections)  # [tokens, heads, head_dim]
    if layer.gates:
        q, gate = q.unflatten(1, (-1, 2)).unbind(2)
    cos, sin = step.cos_sin[layer.rotary]
    q = rotate(step.norm(q, layer.query_norm), cos, sin).to(step.dtype)

    if layer.shared_kv is None:
        k = rotate(step.norm(keys_and_values[0], layer.key_norm), cos, sin).to(step.dtype)
        v = keys_and_values[-1]
        if layer.value_norms:
            v = functional.rms_norm(v.float(), (layer.head_dim,), eps=step.decoder.norm_eps)
        sinks = [step.vector(layer.sink_scores)] if layer.sinks else []
        attended = step.attend(layer.layer, q, k, v.to(step.dtype), layer.scale, layer.softcap, *sinks)
    else:
        attended = step.attend(layer.shared_kv, q, None, None, layer.scale, layer.softcap)

    if layer.gates:
        attended = attended * gate.sigmoid()
    if layer.head_gate:
        attended = attended * step.linear(layer.head_gate, x).sigmoid()[:, :, None]
    return step.linear(layer.out, attended.flatten(1))


def norm_across_heads(layer: Attention, step: TorchStep, q: Tensor, k: Tensor) -> None:
    """Norm all of a token's query heads, and all its key heads, in place."""
    mean_squares = torch.stack([each.float().square().mean(1, keepdim=True) for each in (q, k)])
    if step.all_reduce:
        step.all_reduce(mean_squares)
    query_factor, key_factor = (mean_squares / layer.shard.degree + step.decoder.norm_eps).rsqrt()
    query_weight, key_weight = map(step.vector, layer.wide_norms)
    q *= query_factor * query_weight[layer.query_rows.start : layer.query_rows.stop]
    k *= key_factor * key_weight[layer.key_rows.start : layer.key_rows.stop]


def scale_queries(scaling: QueryScaling | None, step: TorchStep, q: Tensor) -> None:
    """Make the queries, [tokens, heads * head_dim], grow with their position in place, if there is a scaling."""
    if scaling:
        q *= 1 + scaling.beta * (step.positions[:, None] // scaling.period).float().log1p()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the leading channels of `x`, [tokens, heads, head_dim], two for each frequency of `cos` and `sin`."""
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), dim=-1)
