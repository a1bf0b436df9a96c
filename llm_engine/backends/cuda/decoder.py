"""On a GPU, the decoder runs as Triton kernels between cuBLAS products, and its decode steps as CUDA graphs."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from llm_engine.backends.base import AllReduce
from llm_engine.backends.cuda.flash_attention import FlashAttention
from llm_engine.backends.cuda.graphs import DecodeGraphs
from llm_engine.backends.cuda.kernels.activation import gated_activation
from llm_engine.backends.cuda.kernels.norm import add_and_norm, norm_in_place
from llm_engine.backends.cuda.kernels.rotary import rotate_and_store
from llm_engine.backends.cuda.linear import FusedLinear
from llm_engine.backends.cuda.overlap import TorchOverlap
from llm_engine.backends.cuda.self_check import passes_self_check
from llm_engine.backends.cuda.triton_attention import TritonAttention
from llm_engine.backends.torch.attention.reference import ReferenceAttention
from llm_engine.backends.torch.decoder import TorchDecoder
from llm_engine.backends.torch.step import norm_across_heads, scale_queries
from llm_engine.config import DecoderSpec, EngineConfig
from llm_engine.layers.graph import Attention, DenseMLP, Linear, Norm
from llm_engine.layers.moe.spec import MixtureOfExperts
from llm_engine.layers.moe.torch import mix_experts
from llm_engine.parallel.cores import CoreShare
from llm_engine.sampling.device_sampler import sample_on_device
from llm_engine.spec.batch import Batch

AttentionBackend = TritonAttention | FlashAttention


class FusedDecoder(TorchDecoder):
    """The plain decoder that it extends shares its weights and its KV pool, and takes over if the kernels fail.

    With the `flash` backend, flash-attn attends in the steps that hold a prompt, and our kernels in the decode steps.
    A step with LoRA adapters is launched kernel by kernel, since no graph fits every mix of them.
    """

    def __init__(
        self, config: EngineConfig, spec: DecoderSpec, cores: CoreShare, all_reduce: AllReduce | None = None
    ) -> None:
        self._linears: dict[str, FusedLinear] = {}
        super().__init__(config, spec, cores)
        assert isinstance(self._attention, AttentionBackend)
        self._layout, self._prefill_attention, pool = config.layout, self._attention, self._attention.kv
        self._decode_attention = (
            self._attention
            if isinstance(self._attention, TritonAttention)
            else TritonAttention(config, spec.heads, cores, pool)
        )
        self._attention = ReferenceAttention(config, spec.heads, cores, pool)
        self.graphs: DecodeGraphs | None = None
        self.overlap: TorchOverlap | None = None
        self._start(config)
        self._all_reduce, self.progress = all_reduce, 0

    @torch.inference_mode()
    def device_logits(self, batch: Batch) -> Tensor:
        if not self.uses_kernels:
            return super().device_logits(batch)
        self._adapters.begin(batch)
        if self.graphs and self.graphs.covers(batch) and not batch.adapters:
            self.progress += len(self._decoder.layers)
            return self.graphs.run(batch)
        return self._eager_logits(batch)

    @torch.inference_mode()
    def _start(self, config: EngineConfig) -> None:
        """Check the kernels, the graphs and the overlap of steps in turn. A rank checks its own part by itself."""

        def replayed(batch: Batch) -> Tensor:
            attention = self._decode_attention
            self.graphs = self.graphs or DecodeGraphs(config, attention, lambda: self._run(attention, None))
            return self.device_logits(batch)

        decoder = self._decoder
        self._decoder = replace(decoder, head=decoder.head or decoder.embedding)  # So every rank has logits to compare.
        self.uses_kernels = passes_self_check(config, "the Triton kernels", self._eager_logits, super().device_logits)
        self._decoder = decoder
        wants_graphs = (
            self.uses_kernels
            and not (config.enforce_eager or config.pooling or self._spec.experts)
            and config.shard.degree == 1
        )
        if wants_graphs and not passes_self_check(config, "CUDA graphs", replayed, self._eager_logits):
            self.graphs = None
        if self.graphs and self._sample is sample_on_device:
            overlap = TorchOverlap(self.device_logits)
            fed = partial(overlap.probe, vocab_size=config.vocab_size, device=self._device)
            self.overlap = overlap if passes_self_check(config, "overlapped steps", fed, self.device_logits) else None

    def _place(self, linear: Linear) -> None:
        biases = [self._biases.get(part) for part in linear.parts]
        fused = FusedLinear([self._matrices[part] for part in linear.parts], biases, self._dtype, self._weights)
        self._linears[linear.name] = fused
        self._matrices.update(zip(linear.parts, fused.parts, strict=True))

    def _eager_logits(self, batch: Batch) -> Tensor:
        self._decode_attention.begin(batch)
        attention = self._prefill_attention if len(batch.token_ids) > len(batch.table_rows) else self._decode_attention
        if attention is not self._decode_attention:
            attention.begin(batch)
        return self._run(attention, self._decode_attention.inputs.logit_rows).float()

    def _run(self, attention: AttentionBackend, rows: Tensor | None) -> Tensor:
        """Queue the step that has begun, and return the logits of these rows, or of all."""
        spec, decoder, token_ids = self._spec, self._decoder, self._decode_attention.inputs.token_ids
        hidden = self._matrices[decoder.embedding.parts[0]].rows(token_ids)  # [tokens, hidden]
        if spec.embedding_scale != 1:
            hidden *= spec.embedding_scale
        delta, delta_norm = None, None  # Each sublayer's result is added by the kernel that norms the next one's input.
        for sublayer in decoder.sublayers:
            hidden, x = self._add_and_norm(hidden, delta, delta_norm, sublayer.input_norm)
            match operation := sublayer.operation:
                case Attention():
                    delta = self._multiply(operation.out, self._fused_attention(operation, x, attention))
                case DenseMLP():
                    delta = self._multiply(operation.out, self._multiply(operation.gate_up, x))
                case _:
                    assert isinstance(operation, MixtureOfExperts), "the planner gives other kinds to the plain decoder"
                    delta = mix_experts(operation, x, self._multiply, self._adapters)
            delta_norm = sublayer.output_norm
            if self._all_reduce:
                self._all_reduce(delta := delta.float())
        if not decoder.head:
            return hidden[:0]
        _, x = self._add_and_norm(hidden, delta, delta_norm, decoder.norm)
        x = x if rows is None else x.index_select(0, rows)
        return x if self._config.pooling else self._finish_logits(self._multiply(decoder.head, x))

    def _fused_attention(self, layer: Attention, x: Tensor, attention: AttentionBackend) -> Tensor:
        self.progress += 1
        inputs, (group, place) = self._decode_attention.inputs, self._layout.layer_places[layer.layer]
        keys, values = attention.kv.layer_blocks(place)
        qkv = self._multiply(layer.qkv, x)
        q, k, _ = qkv.split([len(part.outputs) for part in layer.qkv.parts], dim=1)
        step = self._torch_step(inputs.positions[: len(qkv)], [])
        if self._config.shard.degree > 1:  # Ranks have to exchange their sums.
            norm_across_heads(step, layer, q, k)
        elif layer.norms_across_heads:
            for projection, norm in zip((q, k), layer.norms_across_heads, strict=True):
                norm_in_place(projection, self._norms[norm.name], self._spec.norm_eps)
        scale_queries(step, q)
        queries = rotate_and_store(
            qkv,
            inputs.positions,
            inputs.slots[group],
            keys,
            values,
            self._frequencies[layer.rotary],
            self._spec.rotaries[layer.rotary].scale,
            self._weight_of(layer.query_norm),
            self._weight_of(layer.key_norm),
            self._spec.norm_eps,
        )
        return attention.attend_stored(layer.layer, queries, layer.scale, layer.softcap).flatten(1)

    def _multiply(self, linear: Linear, x: Tensor) -> Tensor:
        product = self._linears[linear.name].multiply(x)
        if self._adapters.active:
            own_columns = product.split([len(part.outputs) for part in linear.parts], dim=1)
            for part, columns in zip(linear.parts, own_columns, strict=True):
                self._adapters.add_to(columns, part, x)
        return gated_activation(product, linear.activation) if linear.activation else product

    def _add_and_norm(
        self, hidden: Tensor, delta: Tensor | None, delta_norm: Norm | None, norm: Norm | None
    ) -> tuple[Tensor, Tensor]:
        delta_weight, weight = self._weight_of(delta_norm), self._weight_of(norm)
        return add_and_norm(
            hidden, delta, delta_weight, weight, self._spec.norm_eps, self._dtype, self._spec.residual_scale
        )

    def _weight_of(self, norm: Norm | None) -> Tensor | None:
        return None if norm is None else self._norms[norm.name]
