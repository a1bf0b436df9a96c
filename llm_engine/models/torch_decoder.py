"""Our one decoder in plain torch: what runs on a GPU, and on a CPU with the `reference` backend."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.checkpoint.weights import Weights
from llm_engine.models.base import AllReduce
from llm_engine.models.torch_model import TorchModel
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.config import DecoderSpec, EngineConfig

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class TorchDecoder(TorchModel):
    def __init__(
        self, config: EngineConfig, spec: DecoderSpec, cores: CoreShare, all_reduce: AllReduce | None = None
    ) -> None:
        super().__init__(config, spec.heads, cores)
        self._spec, self._head_dim = spec, config.layout.head_dim
        self._all_reduce, self._samples = all_reduce, config.shard.rank == 0
        self._dtype = getattr(torch, config.weight_dtype)
        self._weights = Weights(Path(config.folder), spec.weight_prefix, config)
        self._frequencies = [torch.tensor(each.inverse_frequencies, device=self._device) for each in spec.rotaries]
        self._embedding = self._matrix("embed_tokens")
        self._head = self._embedding if spec.tied_embeddings or not self._samples else self._matrix("lm_head")
        self._final_norm = self._norm_weight("norm")
        self._layers = [self._load_layer(f"layers.{layer}.") for layer in range(len(spec.layer_rotaries))]

    def _logits(self, token_ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        spec = self._spec
        angles = [positions[:, None, None].float() * frequencies for frequencies in self._frequencies]
        turns = [(a.cos() * each.scale, a.sin() * each.scale) for a, each in zip(angles, spec.rotaries, strict=True)]
        hidden = self._embedding[token_ids].float() * spec.embedding_scale  # [tokens, hidden_size], kept in float32
        for index, layer in enumerate(self._layers):
            hidden += self._attention_block(index, layer, hidden, *turns[spec.layer_rotaries[index]])
            hidden += self._mlp_block(layer, hidden)
        if not self._samples:
            return hidden[:0]
        logits = functional.linear(self._norm(hidden[rows], self._final_norm).to(self._dtype), self._head).float()
        return logits if spec.logit_softcap is None else (logits / spec.logit_softcap).tanh() * spec.logit_softcap

    def _attention_block(
        self, index: int, layer: dict[str, Tensor], hidden: Tensor, cos: Tensor, sin: Tensor
    ) -> Tensor:
        spec = self._spec
        x = self._norm(hidden, layer["attention_in"]).to(self._dtype)
        q, k, v = (_project(x, layer, name).unflatten(-1, (-1, self._head_dim)) for name in "qkv")
        if spec.qk_norm:
            q, k = self._norm(q, layer["q_norm"]), self._norm(k, layer["k_norm"])
        q, k, v = (part.to(self._dtype) for part in (_rotate(q, cos, sin), _rotate(k, cos, sin), v))
        mixed = self._attend(index, q, k, v, spec.attention_scale, spec.attention_softcap)
        output = self._summed(_project(mixed.flatten(1), layer, "o"))
        return self._norm(output, layer["attention_out"]) if spec.sandwich_norms else output

    def _mlp_block(self, layer: dict[str, Tensor], hidden: Tensor) -> Tensor:
        x = self._norm(hidden, layer["mlp_in"]).to(self._dtype)
        gated = _ACTIVATIONS[self._spec.activation](_project(x, layer, "gate")) * _project(x, layer, "up")
        output = self._summed(_project(gated.to(self._dtype), layer, "down"))
        return self._norm(output, layer["mlp_out"]) if self._spec.sandwich_norms else output

    def _summed(self, output: Tensor) -> Tensor:
        if self._all_reduce:
            self._all_reduce(output := output.float())
        return output

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), weight.shape, weight, self._spec.norm_eps)

    def _load_layer(self, prefix: str) -> dict[str, Tensor]:
        norms = {"attention_in": "input_layernorm", "mlp_in": "post_attention_layernorm"}
        if self._spec.sandwich_norms:
            norms |= {"attention_out": "post_attention_layernorm"}
            norms |= {"mlp_in": "pre_feedforward_layernorm", "mlp_out": "post_feedforward_layernorm"}
        if self._spec.qk_norm:
            norms |= {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
        layer = {role: self._norm_weight(prefix + name) for role, name in norms.items()}
        for block, roles in (("self_attn", ("q", "k", "v", "o")), ("mlp", ("gate", "up", "down"))):
            for role in roles:
                name = f"{prefix}{block}.{role}_proj"
                layer[role] = self._matrix(name)
                if f"{name}.bias" in self._weights:
                    layer[f"{role}_bias"] = self._weights[f"{name}.bias"].to(self._device, torch.float32)
        return layer

    def _matrix(self, name: str) -> Tensor:
        return self._weights[f"{name}.weight"].to(self._device, self._dtype)

    def _norm_weight(self, name: str) -> Tensor:
        return self._weights[f"{name}.weight"].to(self._device, torch.float32) + self._spec.norm_offset


def _project(x: Tensor, layer: dict[str, Tensor], role: str) -> Tensor:
    product, bias = functional.linear(x, layer[role]), layer.get(f"{role}_bias")
    return product if bias is None else product + bias


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is [tokens, heads, head_dim]; `cos` and `sin` are [tokens, 1, head_dim / 2]."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)
