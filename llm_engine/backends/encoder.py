"""An encoder runs Transformers' own code, on padded batches of like length."""

from collections.abc import Iterator, Mapping, Sequence
from inspect import signature
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForSequenceClassification, PreTrainedModel
from transformers.activations import GELUActivation

from llm_engine.backends.transformers import load_pretrained
from llm_engine.checkpoint.files import Checkpoint
from llm_engine.config import EngineConfig
from llm_engine.parallel.cores import CoreShare
from llm_engine.sampling.sampler import LogitTask
from llm_engine.sampling.selection import Floats
from llm_engine.spec.batch import Batch
from llm_engine.spec.formats import DType

MAX_PADDING_TOKENS = {"cpu": 32, "cuda": 4096}
"""A batch has at most so much padding, which takes about as long as starting another batch."""
MAX_BATCH_TOKENS = {"cpu": 1024, "cuda": 32768}
"""On a CPU, the activations of a larger batch do not stay in the processor's cache."""


class EncoderModel:
    """A `Model` without KV, whose every sequence is a whole input."""

    kv: Any = None

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, cores: CoreShare) -> None:
        self.progress = 0
        self._cores, self._device = cores, config.device
        self.module = model = load_encoder(checkpoint, config.weight_dtype)
        has_token_types = getattr(model.config, "type_vocab_size", 0) > 1
        self._takes_token_types = has_token_types and "token_type_ids" in signature(model.forward).parameters
        if config.device == "cpu" and config.weight_dtype == "float32" and torch.backends.mkldnn.is_available():
            _tune_for_cpu(model)
        # Transformers maps the checkpoint's files, which may be overwritten while this serves. So all is copied.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.to(config.device, copy=True)
        for layers in model.modules():
            if isinstance(layers, nn.ModuleList):
                for layer in layers:
                    layer.register_forward_pre_hook(self._before_layer)

    def step(self, batch: Batch, tasks: Sequence[LogitTask]) -> NoReturn:
        raise TypeError("an encoder has no logits to sample from")

    def forward(self, batch: Batch) -> Floats:
        """Return the last hidden state of each wanted token, or from a classifier the logit of that token's input."""
        starts, lengths = batch.query_starts[:-1], np.diff(batch.query_starts)
        token_types = np.zeros_like(batch.token_ids) if batch.token_types is None else batch.token_types
        outputs: Floats | None = None  # [tokens, size]
        for members in like_lengths(lengths.tolist(), MAX_PADDING_TOKENS[self._device], MAX_BATCH_TOKENS[self._device]):
            positions = np.arange(lengths[members[0]])
            is_real = positions < lengths[members, None]  # [inputs, positions]
            # Padding repeats the first token. It follows the real ones, and the mask hides it from them.
            rows = starts[members, None] + np.where(is_real, positions, 0)
            padded = self._run(batch.token_ids[rows], token_types[rows], is_real)
            if outputs is None:
                outputs = np.empty((len(batch.token_ids), padded.shape[-1]), np.float32)
            outputs[rows[is_real]] = padded[is_real]
        assert outputs is not None, "a step has at least one input"
        return outputs if len(batch.logit_rows) == len(outputs) else outputs[batch.logit_rows]

    @torch.inference_mode()
    def write_weights(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            path, _, attribute = name.rpartition(".")
            owner = self.module.get_submodule(path)
            if isinstance(owner, _PackedLinear) and attribute == "weight":
                owner.pack(tensor)
            else:
                getattr(owner, attribute).copy_(tensor)

    def close(self) -> None:
        del self.module  # Its hooks refer to this object, so it would outlive it until a garbage collection.

    @torch.inference_mode()
    def _run(self, token_ids: np.ndarray, token_types: np.ndarray, is_real: np.ndarray) -> Floats:
        """Return [inputs, positions, size] for one padded batch."""
        arrays = {"input_ids": token_ids, "attention_mask": is_real}
        if self._takes_token_types:
            arrays["token_type_ids"] = token_types
        inputs = {name: torch.from_numpy(each).to(self._device, torch.long) for name, each in arrays.items()}
        result = self.module(**inputs, return_dict=True)
        output = result.logits[:, None].expand(*token_ids.shape, -1) if "logits" in result else result.last_hidden_state
        return output.float().cpu().numpy()

    def _before_layer(self, *_: object) -> None:
        self.progress += 1
        if (threads := self._cores.share()) != torch.get_num_threads():
            torch.set_num_threads(threads)


def like_lengths(lengths: Sequence[int], max_padding: int, max_tokens: int) -> Iterator[list[int]]:
    """Divide inputs into batches within these limits, each with its longest first. Any input fits by itself."""
    members: list[int] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if members:
            width = lengths[members[0]]
            padding += width - lengths[index]
            if padding > max_padding or width * (len(members) + 1) > max_tokens:
                yield members
                members, padding = [], 0
        members.append(index)
    yield members


def load_encoder(checkpoint: Checkpoint, dtype: DType) -> PreTrainedModel:
    """Load an encoder, with its head if it is a classifier. Raise `StartError` if its tensors do not suit it."""
    if checkpoint.pooling and checkpoint.pooling.head == "classifier":
        return load_pretrained(AutoModelForSequenceClassification, checkpoint, dtype)
    return load_pretrained(AutoModel, checkpoint, dtype, unused="pooler.")


class _PackedLinear(nn.Module):
    """A float32 linear layer in oneDNN's own layout. On AMD processors it is twice as fast as torch's, from MKL."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.pack(linear.weight.detach())
        self.bias = linear.bias

    def pack(self, weight: Tensor) -> None:
        floats = weight.to("cpu", torch.float32).contiguous()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(floats, MAX_BATCH_TOKENS["cpu"])

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """List the weight too, without its values."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = nn.Parameter(torch.empty(self._weight.shape, device="meta"))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        # oneDNN compiles, and keeps, a kernel for each number of rows. So there are only eight to an octave.
        grid = max(8, 2 ** len(rows).bit_length() // 16)
        if spare := -len(rows) % grid:
            rows = torch.cat([rows, rows.new_zeros(spare, rows.shape[1])])
        product = torch.ops.mkldnn._linear_pointwise(rows, self._weight, self.bias, "none", [], "")
        return product[: len(rows) - spare].view(*x.shape[:-1], -1)


class _PlainGelu(nn.Module):
    """Torch gives a contiguous input to oneDNN, which would compile and keep a kernel for each shape."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.gelu(x.mT).mT


def _tune_for_cpu(model: nn.Module) -> None:
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if type(module) is nn.Linear:
            model.set_submodule(name, _PackedLinear(module))
        elif type(module) is GELUActivation:
            model.set_submodule(name, _PlainGelu())
