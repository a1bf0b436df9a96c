"""On a GPU, the decoder runs as Triton kernels between cuBLAS products, and its decode steps as CUDA graphs."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from llm_engine.backends.base import AllReduce
from llm_engine.backends.cuda.attention_check import attention_results
from llm_engine.backends.cuda.graphs import DecodeGraphs
from llm_engine.backends.cuda.kernels.activation import gated_activation
from llm_engine.backends.cuda.kernels.experts import ExpertGroups
from llm_engine.backends.cuda.kernels.norm import add_and_norm
from llm_engine.backends.cuda.linear import FusedLinear, can_stack
from llm_engine.backends.cuda.overlap import TorchOverlap
from llm_engine.backends.cuda.self_check import Results, decode_batch, passes_self_check, passes_tight_check
from llm_engine.backends.cuda.step import CudaStep, GpuAttention
from llm_engine.backends.cuda.triton_attention import TritonAttention
from llm_engine.backends.torch.attention.reference import ReferenceAttention
from llm_engine.backends.torch.decoder import TorchDecoder
from llm_engine.backends.torch.step import ACTIVATIONS
from llm_engine.config import EngineConfig
from llm_engine.layers.operation import implementation
from llm_engine.layers.parts import Linear, Norm
from llm_engine.parallel.cores import CoreShare
from llm_engine.sampling.device_sampler import sample_on_device
from llm_engine.spec.batch import Batch

logger = logging.getLogger("clusterctl.engine")


class FusedDecoder(TorchDecoder):
    """The plain decoder that it extends shares its weights and its KV pool, and takes over if the kernels fail.

    With the `flash` backend, flash-attn attends in the steps that hold a prompt, and our kernels in the decode steps.
    A step with LoRA adapters is launched kernel by kernel, since no graph fits every mix of them. One that holds image
    tokens runs in plain torch.
    """

    def __init__(self, config: EngineConfig, cores: CoreShare, all_reduce: AllReduce | None = None) -> None:
        self._linears: dict[str, FusedLinear] = {}
        stacks = (stack for operation in config.graph.operations for stack in operation.expert_stacks)
        self._stack_of = {linear.name: stack for stack in stacks for linear in stack}
        self._stacked_experts: dict[str, FusedLinear] = {}  # by the name of the first expert's layer
        self._has_loose_experts = False
        super().__init__(config, cores)
        if self._has_loose_experts:
            logger.warning("Running more slowly, without CUDA graphs, since a layer's experts differ in their formats.")
        assert isinstance(self._attention, GpuAttention)
        heads, pool = self._decoder.query_heads, self._attention.kv
        self._prefill_attention = self._attention
        own_kernels = self._attention if isinstance(self._attention, TritonAttention) else None
        self._decode_attention = own_kernels or TritonAttention(config, heads, cores, pool)
        self._attention = ReferenceAttention(config, heads, cores, pool)
        self.graphs: DecodeGraphs | None = None
        self.overlap: TorchOverlap | None = None
        self._start(config)
        self._all_reduce = all_reduce
        self.progress = 0

    @torch.inference_mode()
    def device_logits(self, batch: Batch) -> Tensor:
        if not self.uses_kernels or (batch.images and len(batch.images.rows)):
            return super().device_logits(batch)
        self._adapters.begin(batch)
        if self.graphs and self.graphs.covers(batch) and not batch.adapters:
            self.progress += len(self._config.layout.caches)
            return self.graphs.run(batch)
        return self._eager_logits(batch)

    @torch.inference_mode()
    def _start(self, config: EngineConfig) -> None:
        """Check the kernels, the graphs and the overlap of steps in turn. A rank checks its own part by itself."""
        self._head = self._decoder.head or self._decoder.embedding  # So every rank has logits to compare.
        backends = dict.fromkeys((self._decode_attention, self._prefill_attention))
        attended = (pair for each in backends for pair in attention_results(config, each, self._decoder.query_heads))
        name = "the Triton kernels"
        self.uses_kernels = passes_tight_check(config, name, attended) and passes_self_check(
            config, name, self._eager_logits, super().device_logits
        )
        self._head = self._decoder.head
        wants_graphs = (
            self.uses_kernels
            and not (config.enforce_eager or config.pooling or self._has_loose_experts)
            and config.shard.degree == 1
        )
        if wants_graphs and not passes_tight_check(config, "CUDA graphs", self._capture_and_replay()):
            self.graphs = None
        if self.graphs and self._sample is sample_on_device:
            overlap = TorchOverlap(self.device_logits)
            fed = partial(overlap.probe, vocab_size=config.vocab_size, device=self._device)
            self.overlap = overlap if passes_self_check(config, "overlapped steps", fed, self.device_logits) else None

    def _capture_and_replay(self) -> Results:
        """Capture the graphs. Yield the logits of each, with the most padding that it takes, and of its launches."""
        attention = self._decode_attention
        self.graphs = graphs = DecodeGraphs(self._config, attention, lambda: self._run(attention, None))
        for smaller, size in pairwise([0, *graphs.sizes]):
            batch = decode_batch(self._config, smaller + 1)
            replayed = graphs.run(batch)
            attention.begin(batch, padding=size - len(replayed))
            yield replayed, self._run(attention, None)[: len(replayed)].float()

    def _place(self, linear: Linear) -> None:
        stack = self._stack_of.get(linear.name)
        if stack is None:
            self._keep(linear, self._fuse([linear]))
        elif linear == stack[-1]:  # All of them have been loaded by now.
            self._place_experts(stack)

    def _place_experts(self, stack: tuple[Linear, ...]) -> None:
        if can_stack([self._matrices[part] for linear in stack for part in linear.parts]):
            self._stacked_experts[stack[0].name] = stacked = self._fuse(stack)
            experts = stacked.by_expert(len(stack))
        else:
            self._has_loose_experts = True
            experts = [self._fuse([linear]) for linear in stack]
        for linear, fused in zip(stack, experts, strict=True):
            self._keep(linear, fused)

    def _fuse(self, linears: Sequence[Linear]) -> FusedLinear:
        parts = [part for linear in linears for part in linear.parts]
        matrices, biases = [self._matrices[part] for part in parts], [self._biases.get(part) for part in parts]
        return FusedLinear.of(matrices, biases, self._dtype, self._weights)

    def _keep(self, linear: Linear, fused: FusedLinear) -> None:
        self._linears[linear.name] = fused
        self._matrices.update(zip(linear.parts, fused.parts, strict=True))

    def _write_linear(self, linear: Linear, tensors: Mapping[str, Tensor]) -> None:
        super()._write_linear(linear, tensors)  # The parts are views of the stacks.
        self._linears[linear.name].write_biases([self._biases.get(part) for part in linear.parts])

    def _eager_logits(self, batch: Batch) -> Tensor:
        self._decode_attention.begin(batch)
        attention = self._prefill_attention if len(batch.token_ids) > len(batch.table_rows) else self._decode_attention
        if attention is not self._decode_attention:
            attention.begin(batch)
        return self._run(attention, self._decode_attention.inputs.logit_rows).float()

    def _run(self, attention: GpuAttention, rows: Tensor | None) -> Tensor:
        """Queue the step that has begun, and return the logits of these rows, or of all."""
        inputs = self._decode_attention.inputs
        step = CudaStep(
            **self._begin_step(inputs.token_ids, inputs.positions),
            linear=self._multiply,
            layout=self._config.layout,
            inputs=inputs,
            attention=attention,
            frequencies=self._frequencies,
            grouped_linear=None if self._has_loose_experts or self._adapters.active else self._multiply_groups,
        )
        # Each sublayer's result is added by the kernel that norms the next one's input.
        hidden, delta, delta_norm, scale = step.residual, None, None, self._decoder.sublayers[0].scale

        def add_then_norm(norm: Norm | None) -> tuple[Tensor, Tensor]:
            weights = step.vector(delta_norm), step.vector(norm)
            return add_and_norm(hidden, delta, *weights, self._decoder.norm_eps, self._dtype, scale)

        for sublayer in self._decoder.sublayers:
            [branch] = sublayer.branches
            hidden, x = add_then_norm(branch.input_norm)
            delta = implementation(type(branch.operation), "cuda").run(branch.operation, step, x)
            delta_norm, scale = branch.output_norm, sublayer.scale
            if branch.operation.cache:  # once a layer
                self.progress += 1
            if self._all_reduce and not branch.operation.replicated:
                delta = delta.float()
                self._all_reduce(delta)
        if not self._head:
            return hidden[:0]
        _, x = add_then_norm(self._decoder.norm)
        x = x if rows is None else x.index_select(0, rows)
        return self._finish_logits(self._multiply(self._head, x)) if self._config.gives_logits else x

    def _multiply(self, linear: Linear, x: Tensor) -> Tensor:
        product = self._linears[linear.name].multiply(x)
        if self._adapters.active:
            own_columns = product.split([len(part.outputs) for part in linear.parts], dim=1)
            for part, columns in zip(linear.parts, own_columns, strict=True):
                self._adapters.add_to(columns, part, x)
        return _activate(linear, product)

    def _multiply_groups(self, stack: tuple[Linear, ...], x: Tensor, groups: ExpertGroups, choices: int) -> Tensor:
        return _activate(stack[0], self._stacked_experts[stack[0].name].multiply_groups(x, groups, choices))


def _activate(linear: Linear, product: Tensor) -> Tensor:
    if linear.activation is None:
        return product
    if linear.gated:
        return gated_activation(product, linear.activation)
    return ACTIVATIONS[linear.activation](product)
