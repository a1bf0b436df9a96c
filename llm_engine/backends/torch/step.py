"""In plain torch, each kind of operation is one function. This module has those of attention and the MLP."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.base import AllReduce
from llm_engine.backends.torch.lora import TorchAdapters
from llm_engine.config import Activation, DecoderSpec, EngineConfig
from llm_engine.layers.gated_delta.spec import GatedDelta
from llm_engine.layers.gated_delta.torch import TorchRecurrence
from llm_engine.layers.graph import Attention, DenseMLP
from llm_engine.layers.parts import Linear, Norm
from llm_engine.spec.activations import SWIGLU_ALPHA, SWIGLU_LIMIT


def _swiglu_oai(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=SWIGLU_LIMIT)
    return gate * (gate * SWIGLU_ALPHA).sigmoid() * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


ACTIVATIONS: dict[Activation, Callable[[Tensor, Tensor], Tensor]] = {  # Each takes the gate and the up.
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "swiglu_oai": _swiglu_oai,
}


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
    vectors: Mapping[str, Tensor]  # the weights of the norms, by their names
    all_reduce: AllReduce | None
    recurrence: TorchRecurrence | None
    adapters: TorchAdapters
    stream: Tensor | None = None  # the residual stream, which changes in place
    layer_inputs: Tensor | None = None  # [tokens, those of all layers]


def run_attention(step: TorchStep, attention: Attention, x: Tensor) -> Tensor:
    q, k, *values = step.linear(attention.qkv, x)
    [v], dim = values or [k], step.config.layout.for_layer(attention.layer).head_dim
    norm_across_heads(step, attention, q, k)
    scale_queries(step, q)
    q, k, v = (part.unflatten(-1, (-1, dim)) for part in (q, k, v))
    v = functional.rms_norm(v.float(), (dim,), eps=step.spec.norm_eps) if step.spec.value_norm else v
    q, gate = q.unflatten(1, (-1, 2)).unbind(2) if attention.gated else (q, None)
    q, k = step.norm(q, attention.query_norm), step.norm(k, attention.key_norm)
    q, k = (rotate(part, *step.turns[attention.rotary]) for part in (q, k))
    q, k, v = (part.to(step.dtype) for part in (q, k, v))
    sinks = step.vectors[attention.sinks.name] if attention.sinks else None
    mixed = step.attend(attention.layer, q, k, v, attention.scale, attention.softcap, sinks)
    return step.linear(attention.out, (mixed if gate is None else mixed * gate.sigmoid()).flatten(1))[0]


def run_gated_delta(step: TorchStep, layer: GatedDelta, x: Tensor) -> Tensor:
    assert step.recurrence
    read, gate = step.recurrence.mix(layer, torch.cat(step.linear(layer.projection, x), -1).float())
    return step.linear(layer.out, (step.norm(read, layer.norm) * functional.silu(gate)).flatten(1))[0]


def norm_across_heads(step: TorchStep, attention: Attention, q: Tensor, k: Tensor) -> None:
    """Norm all of a token's query heads, and all its key heads, in place, if the family does."""
    if attention.norms_across_heads:
        squares = torch.stack([each.float().square().mean(1, keepdim=True) for each in (q, k)])
        if step.all_reduce:
            step.all_reduce(squares)
        factors = (squares / step.config.shard.degree + step.spec.norm_eps).rsqrt()
        parts = attention.qkv.parts[:2]
        for x, factor, norm, part in zip((q, k), factors, attention.norms_across_heads, parts, strict=True):
            x *= factor * step.vectors[norm.name][part.outputs.start : part.outputs.stop]


def scale_queries(step: TorchStep, q: Tensor) -> None:
    """Make the queries, [tokens, heads * head_dim], grow with their position in place, if the family does."""
    if scaling := step.spec.query_scaling:
        q *= 1 + scaling.beta * (step.positions[:, None] // scaling.period).float().log1p()


def run_mlp(step: TorchStep, mlp: DenseMLP, x: Tensor) -> Tensor:
    return step.linear(mlp.out, *step.linear(mlp.gate_up, x))[0]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the leading channels of `x`, [tokens, heads, head_dim], two for each frequency of `cos` and `sin`."""
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), dim=-1)
