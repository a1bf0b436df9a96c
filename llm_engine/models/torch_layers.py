"""In plain torch, each kind of operation is one function. This module has those of attention and the MLP."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from llm_engine.spec.config import DecoderSpec, EngineConfig
from llm_engine.spec.decoder import Attention, DenseMLP
from llm_engine.spec.parts import Linear, Norm


@dataclass(frozen=True)
class TorchStep:
    """This is what an operation may use in one step. It maps its input, [tokens, hidden], to a result of that shape."""

    config: EngineConfig
    spec: DecoderSpec
    dtype: torch.dtype  # of the weights
    positions: Tensor  # [tokens]
    turns: list[tuple[Tensor, Tensor]]  # cos and sin for each of the spec's rotaries: [tokens, 1, frequencies]
    linear: Callable[[Linear, Tensor], list[Tensor]]  # gives the product with each part, or the one gated product
    norm: Callable[[Tensor, Norm | None], Tensor]
    attend: Callable[..., Tensor]  # as an attention backend does


def run_attention(step: TorchStep, attention: Attention, x: Tensor) -> Tensor:
    q, k, v = (part.unflatten(-1, (-1, step.config.layout.head_dim)) for part in step.linear(attention.qkv, x))
    q, k = step.norm(q, attention.query_norm), step.norm(k, attention.key_norm)
    q, k = (rotate(part, *step.turns[attention.rotary]) for part in (q, k))
    q, k, v = (part.to(step.dtype) for part in (q, k, v))
    mixed = step.attend(attention.layer, q, k, v, attention.scale, attention.softcap)
    return step.linear(attention.out, mixed.flatten(1))[0]


def run_mlp(step: TorchStep, mlp: DenseMLP, x: Tensor) -> Tensor:
    return step.linear(mlp.out, *step.linear(mlp.gate_up, x))[0]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the leading channels of `x`, [tokens, heads, head_dim], two for each frequency of `cos` and `sin`."""
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), dim=-1)
