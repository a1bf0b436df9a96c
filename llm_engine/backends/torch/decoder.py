"""The decoder in plain torch. It runs with the `reference` backend, and is what the fused decoder must equal."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from llm_engine.backends.base import AllReduce
from llm_engine.backends.torch.linear import FloatMatrix, TorchMatrix, load_matrix
from llm_engine.backends.torch.lora import TorchAdapters
from llm_engine.backends.torch.model import TorchModel
from llm_engine.backends.torch.pool import TorchPool
from llm_engine.backends.torch.shared_weights import loading_weights
from llm_engine.backends.torch.state import StepStates
from llm_engine.backends.torch.step import ACTIVATIONS, TorchStep
from llm_engine.checkpoint.reader import Weights
from llm_engine.checkpoint.weights import open_weights
from llm_engine.config import EngineConfig
from llm_engine.layers.graph import Branch
from llm_engine.layers.operation import implementation
from llm_engine.layers.parts import Linear, Matrix, Norm
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.batch import Batch, BatchImages, Ints


class TorchDecoder(TorchModel):
    """It keeps the residual stream and the norms in float32, and multiplies in the weights' type."""

    def __init__(self, config: EngineConfig, cores: CoreShare, all_reduce: AllReduce | None = None) -> None:
        super().__init__(config, config.graph.query_heads, cores)
        self._config, self._decoder, self._all_reduce = config, config.graph, all_reduce
        self._head = self._decoder.head
        self._dtype = getattr(torch, config.weight_dtype)
        self._frequencies = [torch.tensor(r.inverse_frequencies, device=self._device) for r in self._decoder.rotaries]
        self._vectors: dict[str, Tensor] = {}
        self._matrices: dict[Matrix, TorchMatrix] = {}
        self._biases: dict[Matrix, Tensor] = {}
        self._adapters = TorchAdapters(config)
        self._images: BatchImages | None = None  # of the step that is under way
        state = self.kv.state if isinstance(self.kv, TorchPool) else None
        self._states = StepStates(state, config.layout.state_blocks, self._device) if state else None
        checkpoint = open_weights(config)
        with loading_weights(config) as self._weights:
            for each in self._decoder.weights():
                if isinstance(each, Norm):
                    self._vectors[each.name] = checkpoint.norm(each).to(self._device) + self._decoder.offset_of(each)
                else:
                    self._load(each, checkpoint)
                    self._place(each)

    def device_logits(self, batch: Batch) -> Tensor:
        self._adapters.begin(batch)
        self._images = batch.images
        if self._states:
            self._states.begin(batch)
        return super().device_logits(batch)

    @torch.inference_mode()
    def accept(self, counts: Ints) -> None:
        assert self._states
        self._states.accept(counts)
        barrier = torch.zeros(1, self._decoder.hidden_size, device=self._device)
        if self._all_reduce:
            self._all_reduce(barrier)
        barrier.cpu()  # The states may be published next, so every rank's device must have finished.

    def drop_adapters(self, adapter_ids: Collection[str]) -> None:
        self._adapters.drop(adapter_ids)

    @torch.inference_mode()
    def write_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """Every weight stays where it is, since CUDA graphs hold the addresses."""
        for each in self._decoder.weights():
            if isinstance(each, Linear):
                self._write_linear(each, tensors)
            elif each.name in tensors:
                self._vectors[each.name].copy_(tensors[each.name].flatten()).add_(self._decoder.offset_of(each))
        self._wait_for_device()

    def _write_linear(self, linear: Linear, tensors: Mapping[str, Tensor]) -> None:
        for part in linear.parts:
            matrix, rows = self._matrices[part], slice(part.outputs.start, part.outputs.stop)
            assert isinstance(matrix, FloatMatrix)
            if part.name in tensors:
                matrix.weights.copy_(tensors[part.name][rows])
            if (bias := tensors.get(f"{part.name}.bias")) is not None:
                self._biases[part].copy_(bias[rows])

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
        decoder = self._decoder
        step = TorchStep(**self._begin_step(token_ids, positions), linear=self._linear)
        rotary_positions = positions[:, None]  # [tokens, 1 or frequencies]
        deep_planes: dict[int, int] = {}
        if self._images and (vision := self._config.vision):
            image_rows, embeddings, by_axis, _ = (torch.tensor(each, device=self._device) for each in self._images)
            step.residual[image_rows] = embeddings[:, 0]
            rotary_positions = by_axis[list(vision.rotary_axes or [0])].T
            deep_planes = self._config.deep_image_planes
        for rotary, frequencies in zip(decoder.rotaries, self._frequencies, strict=True):
            angles = rotary_positions[:, None].float() * frequencies
            step.cos_sin.append((angles.cos() * rotary.scale, angles.sin() * rotary.scale))
        for prelude in decoder.preludes:
            step.prelude_results[prelude] = implementation(type(prelude), "torch").run_prelude(prelude, step)

        hidden = step.residual
        for index, sublayer in enumerate(decoder.sublayers):
            first, *others = (self._run_branch(branch, step) for branch in sublayer.branches)
            hidden.add_(step.norm(sum(others, first), sublayer.joint_norm), alpha=sublayer.scale)
            if sublayer.factor:
                hidden *= step.vector(sublayer.factor)
            if index in deep_planes:
                hidden[image_rows] += embeddings[:, deep_planes[index]]

        if not self._head:
            return hidden[:0]
        normed = step.norm(hidden[rows], decoder.norm)
        return self._finish_logits(self._linear(self._head, normed).float()) if self._config.gives_logits else normed

    def _begin_step(self, token_ids: Tensor, positions: Tensor) -> dict[str, Any]:
        """Embed the tokens, and return the fields of a `TorchStep` that do not depend on how products are made."""

        def look_up(table: Linear) -> Tensor:
            return self._matrices[table.parts[0]].rows(token_ids)

        residual = look_up(self._decoder.embedding)
        if self._decoder.embedding_scale != 1:
            residual *= self._decoder.embedding_scale
        return {
            "decoder": self._decoder,
            "dtype": self._dtype,
            "positions": positions,
            "residual": residual,
            "look_up": look_up,
            "attend": self._attend,
            "vectors": self._vectors,
            "all_reduce": self._all_reduce,
            "states": self._states,
            "adapters": self._adapters,
        }

    def _run_branch(self, branch: Branch, step: TorchStep) -> Tensor:
        operation = branch.operation
        x = step.norm(step.residual, branch.input_norm)
        result = implementation(type(operation), "torch").run(operation, step, x)
        if self._all_reduce and not operation.replicated:
            result = result.float()
            self._all_reduce(result)
        return step.norm(result, branch.output_norm)

    def _finish_logits(self, logits: Tensor) -> Tensor:
        scale, cap = self._decoder.logit_scale, self._decoder.logit_softcap
        logits = logits if scale == 1 else logits.float().mul_(scale)
        return logits if cap is None else logits.float().div_(cap).tanh_().mul_(cap)

    def _linear(self, linear: Linear, x: Tensor) -> Tensor:
        x = x.to(self._dtype)
        products = []
        for part in linear.parts:
            product = self._matrices[part].multiply(x)
            self._adapters.add_to(product, part, x)
            products.append(product + self._biases[part] if part in self._biases else product)
        if linear.activation:
            return ACTIVATIONS[linear.activation](*products)
        return torch.cat(products, dim=1) if len(products) > 1 else products[0]
