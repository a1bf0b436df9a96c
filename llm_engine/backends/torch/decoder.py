"""The decoder in plain torch runs with the `reference` backend, and is what the fused decoder must equal."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.base import AllReduce
from llm_engine.backends.torch.linear import TorchMatrix, load_matrix
from llm_engine.backends.torch.lora import TorchAdapters
from llm_engine.backends.torch.model import TorchModel
from llm_engine.backends.torch.pool import TorchPool
from llm_engine.backends.torch.shared_weights import loading_weights
from llm_engine.backends.torch.step import ACTIVATIONS, TorchStep, run_attention, run_gated_delta, run_mlp
from llm_engine.checkpoint.weights import Weights, open_weights
from llm_engine.config import DecoderSpec, EngineConfig
from llm_engine.layers.gated_delta.spec import GatedDelta
from llm_engine.layers.gated_delta.torch import TorchRecurrence
from llm_engine.layers.graph import Attention, DenseMLP, Linear, Matrix, Norm, decoder_of
from llm_engine.layers.layer_inputs.spec import LayerInputGate, SharedAttention
from llm_engine.layers.layer_inputs.torch import find_layer_inputs, run_input_gate, run_shared_attention
from llm_engine.layers.moe.spec import MixtureOfExperts
from llm_engine.layers.moe.torch import run_experts
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.batch import Batch, Ints

_OPERATIONS: dict[type, Callable[[TorchStep, Any, Tensor], Tensor]] = {  # by the kind of operation
    Attention: run_attention,
    GatedDelta: run_gated_delta,
    DenseMLP: run_mlp,
    MixtureOfExperts: run_experts,
    SharedAttention: run_shared_attention,
    LayerInputGate: run_input_gate,
}


class TorchDecoder(TorchModel):
    """It keeps the residual stream and the norms in float32, and multiplies in the weights' type."""

    def __init__(
        self, config: EngineConfig, spec: DecoderSpec, cores: CoreShare, all_reduce: AllReduce | None = None
    ) -> None:
        super().__init__(config, spec.heads, cores)
        self._config, self._spec, self._decoder = config, spec, decoder_of(config)
        self._all_reduce, self._dtype = all_reduce, getattr(torch, config.weight_dtype)
        self._frequencies = [torch.tensor(each.inverse_frequencies, device=self._device) for each in spec.rotaries]
        self._norms: dict[str, Tensor] = {}
        self._matrices: dict[Matrix, TorchMatrix] = {}
        self._biases: dict[Matrix, Tensor] = {}
        self._adapters = TorchAdapters(config)
        state = self.kv.state if isinstance(self.kv, TorchPool) else None
        self._recurrence = TorchRecurrence(state, self._norms, config.layout.state_blocks) if state else None
        checkpoint = open_weights(config)
        with loading_weights(config) as self._weights:
            for each in self._decoder.weights():
                if isinstance(each, Norm):
                    self._norms[each.name] = checkpoint.norm(each).to(self._device) + each.offset(spec)
                else:
                    self._load(each, checkpoint)
                    self._place(each)

    def device_logits(self, batch: Batch) -> Tensor:
        self._adapters.begin(batch)
        if self._recurrence:
            self._recurrence.begin(batch, self._device)
        return super().device_logits(batch)

    @torch.inference_mode()
    def accept(self, counts: Ints) -> None:
        assert self._recurrence
        self._recurrence.accept(counts)
        meeting = torch.zeros(1, self._spec.hidden_size, device=self._device)
        if self._all_reduce:
            self._all_reduce(meeting)
        meeting.cpu()  # The states may be published next, so every rank's device must have finished.

    def drop_adapters(self, adapter_ids: Collection[str]) -> None:
        self._adapters.drop(adapter_ids)

    def _load(self, linear: Linear, checkpoint: Weights) -> None:
        for part in linear.parts:
            self._matrices[part] = load_matrix(checkpoint.matrix(part), self._device, self._dtype)
            if (bias := checkpoint.bias(part)) is not None:
                self._biases[part] = bias.to(self._device, copy=True)

    def _place(self, linear: Linear) -> None:
        """Move the matrices that were just loaded to where they will stay."""
        for part in linear.parts:
            self._matrices[part] = self._weights.place_matrix(self._matrices[part])

    def _logits(self, token_ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        spec, decoder = self._spec, self._decoder
        angles = [positions[:, None, None].float() * frequencies for frequencies in self._frequencies]
        turns = [(a.cos() * each.scale, a.sin() * each.scale) for a, each in zip(angles, spec.rotaries, strict=True)]
        hidden = self._matrices[decoder.embedding.parts[0]].rows(token_ids) * spec.embedding_scale  # [tokens, hidden]
        step = replace(self._torch_step(positions, turns), stream=hidden)
        if inputs := decoder.layer_inputs:
            own_rows = self._matrices[inputs.embedding.parts[0]].rows(token_ids)
            step = replace(step, layer_inputs=find_layer_inputs(step, inputs, own_rows, hidden))
        for sublayer in decoder.sublayers:
            operation = sublayer.operation
            delta = _OPERATIONS[type(operation)](step, operation, self._norm(hidden, sublayer.input_norm))
            if self._all_reduce and sublayer.summed:
                self._all_reduce(delta := delta.float())
            delta = self._norm(delta, sublayer.output_norm)
            if sublayer.held:
                held = delta
                continue
            if sublayer.joint_norm:
                delta = self._norm(held + delta, sublayer.joint_norm)
            hidden.add_(delta, alpha=spec.residual_scale)
            if sublayer.stream_factor:
                hidden *= self._norms[sublayer.stream_factor.name]
        if not decoder.head:
            return hidden[:0]
        if self._config.pooling:
            return self._norm(hidden[rows], decoder.norm)
        logits = self._linear(decoder.head, self._norm(hidden[rows], decoder.norm))[0].float()
        return self._finish_logits(logits)

    def _finish_logits(self, logits: Tensor) -> Tensor:
        scale, cap = self._spec.logit_scale, self._spec.logit_softcap
        logits = logits if scale == 1 else logits.float().mul_(scale)
        return logits if cap is None else logits.float().div_(cap).tanh_().mul_(cap)

    def _torch_step(self, positions: Tensor, turns: list[tuple[Tensor, Tensor]]) -> TorchStep:
        return TorchStep(
            config=self._config,
            adapters=self._adapters,
            spec=self._spec,
            dtype=self._dtype,
            positions=positions,
            turns=turns,
            linear=self._linear,
            norm=self._norm,
            attend=self._attend,
            vectors=self._norms,
            all_reduce=self._all_reduce,
            recurrence=self._recurrence,
        )

    def _linear(self, linear: Linear, x: Tensor) -> list[Tensor]:
        """Return the product with each part, or with an activation, the one gated product."""
        x, products = x.to(self._dtype), []
        for part in linear.parts:
            product, bias = self._matrices[part].multiply(x), self._biases.get(part)
            self._adapters.add_to(product, part, x)
            products.append(product if bias is None else product + bias)
        return [ACTIVATIONS[linear.activation](*products)] if linear.activation else products

    def _norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is None:
            return x
        return functional.rms_norm(x.float(), (norm.size,), self._norms[norm.name], self._spec.norm_eps)
