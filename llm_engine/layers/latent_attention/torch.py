"""Latent attention in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.torch.step import TorchStep
from llm_engine.layers.attention.torch import rotate, scale_queries
from llm_engine.layers.latent_attention.spec import LatentAttention
from llm_engine.layers.parts import Linear, Norm


def run(layer: LatentAttention, step: TorchStep, x: Tensor) -> Tensor:
    sizes = len(layer.down.parts[0].outputs), layer.rank, layer.rotary_dim
    q, latent, rotary_key = step.linear(layer.down, x).split(sizes, dim=1)
    if layer.query_norm and layer.query_up:
        q = step.linear(layer.query_up, _norm(layer, step, q, layer.query_norm))
    q = q.float()
    scale_queries(layer.query_scaling, step, q)
    q, rotary_q = q.unflatten(1, (layer.query_heads, -1)).split([layer.key_dim, layer.rotary_dim], dim=2)

    q = torch.cat([_by_head(step, layer.head_keys, q), _rotate(layer, step, rotary_q)], dim=2).to(step.dtype)
    latent = _norm(layer, step, latent, layer.latent_norm)
    k = torch.cat([latent[:, None], _rotate(layer, step, rotary_key[:, None])], dim=2).to(step.dtype)
    attended = step.attend(layer.layer, q, k, k[..., : layer.rank], layer.scale, None)  # [tokens, heads, rank]
    return step.linear(layer.out, _by_head(step, layer.head_values, attended).flatten(1))


def _norm(layer: LatentAttention, step: TorchStep, x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x.float(), (norm.size,), step.vector(norm), layer.norm_eps)


def _rotate(layer: LatentAttention, step: TorchStep, x: Tensor) -> Tensor:
    """Rotate [tokens, heads, rotary_dim]. Of interleaved channels, the even ones come out first."""
    if layer.interleaved:
        x = torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1)
    return rotate(x, *step.cos_sin[layer.rotary])


def _by_head(step: TorchStep, linears: Sequence[Linear], x: Tensor) -> Tensor:
    """Multiply each head of `x`, [tokens, heads, channels], by its own matrix."""
    return torch.stack([step.linear(linear, head) for linear, head in zip(linears, x.unbind(1), strict=True)], dim=1)
