"""Any other decoder-only model runs Transformers' own code, with our paged attention plugged in."""

import json
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from copy import deepcopy
from functools import partial
from inspect import signature
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import logging

from llm_engine.backends.cuda.self_check import passes_self_check
from llm_engine.backends.torch.attention.base import AttentionBackend
from llm_engine.backends.torch.attention.reference import ReferenceAttention
from llm_engine.backends.torch.model import TorchModel
from llm_engine.backends.torch.pool import TorchPool
from llm_engine.backends.torch.shared_weights import loading_weights
from llm_engine.checkpoint.files import Checkpoint, read_config
from llm_engine.config import EngineConfig
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.batch import Batch
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import DType

Attend = Callable[[Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]
"""It takes q, k and v as [tokens, heads, head_dim], the mask, and the other arguments that the model gave."""

_attend: ContextVar[Attend] = ContextVar("attend")  # not an argument, since some models do not pass those on


class TransformersModel(TorchModel):
    """A step is one row of tokens from many sequences. `probe` has checked that the model allows this."""

    def __init__(self, config: EngineConfig, heads: int, cores: CoreShare) -> None:
        super().__init__(config, heads, cores)
        model = load_transformers_model(config.model, Path(config.folder), config.weight_dtype, "clusterctl")
        # Transformers maps the checkpoint's files, which may be overwritten while this serves. So all is copied.
        with loading_weights(config) as self._weights:
            for parameter in model.parameters():
                parameter.data = self._weights.place(parameter.data.to(self._device, copy=True))
        for buffer in model.buffers():
            buffer.data = buffer.data.clone()
        self.module = (model if config.gives_logits else model.base_model).to(self._device)
        self._selects_rows = "logits_to_keep" in signature(self.module.forward).parameters
        if config.backend in ("triton", "flash"):
            self._check_attention(config, heads)
        self.forward(Batch.warm_up(len(config.layout.groups)))  # compiles attention now, and not for the first request
        self.progress = 0

    @torch.inference_mode()
    def write_weights(self, tensors: Mapping[str, Tensor]) -> None:
        own = self.module.state_dict()
        for name, tensor in tensors.items():
            own[name].copy_(tensor)
        self._wait_for_device()

    def _check_attention(self, config: EngineConfig, heads: int) -> None:
        """Change to the reference backend, on the same pool, if the chosen one fails or differs from it."""

        def logits_with(attention: AttentionBackend, batch: Batch) -> Tensor:
            self._attention = attention
            return self.device_logits(batch)

        assert isinstance(self.kv, TorchPool)
        fast, plain = self._attention, ReferenceAttention(config, heads, self._cores, self.kv)
        name = f"the attention backend {config.backend}"
        passes = passes_self_check(config, name, partial(logits_with, fast), partial(logits_with, plain))
        self._attention = fast if passes else plain

    def _logits(self, token_ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        layers = count()  # by order of call, since some models run one module several times

        def attend(q: Tensor, k: Tensor, v: Tensor, mask: None, options: dict[str, Any]) -> Tensor:
            scale = options.get("scaling") or q.shape[-1] ** -0.5
            return self._attend(next(layers), q, k, v, scale, options.get("softcap"))

        if self._selects_rows:
            return run_with_attention(self.module, attend, token_ids, positions, logits_to_keep=rows)
        return run_with_attention(self.module, attend, token_ids, positions)[rows]


def run_with_attention(model: Any, attend: Attend, token_ids: Tensor, positions: Tensor, **more: Tensor) -> Tensor:
    """Return a model's logits, or its base model's hidden states, with `attend` in place of its attention."""
    previous = _attend.set(attend)
    try:
        output = model(input_ids=token_ids[None], position_ids=positions[None], use_cache=False, **more)
        return (output.logits if "logits" in output else output.last_hidden_state)[0]
    finally:
        _attend.reset(previous)


def load_transformers_model(name: str, folder: Path, dtype: DType, implementation: str) -> PreTrainedModel:
    """Transformers builds no attention mask unless a mask function is registered as `implementation`."""
    AttentionInterface.register(implementation, _plugged_attention)
    checkpoint = read_config(name, folder)
    options = {"generation_config": GenerationConfig(), "attn_implementation": implementation}
    unused = "lm_head." if checkpoint.is_headless else ""
    return load_pretrained(AutoModelForCausalLM, checkpoint, dtype, unused, **options)


def load_pretrained(
    auto_class: Any, checkpoint: Checkpoint, dtype: DType, unused: str = "", **options: Any
) -> PreTrainedModel:
    """Load a model, or raise `StartError` if it lacks tensors other than those whose names begin with `unused`."""
    name = checkpoint.name
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    logging.set_verbosity_error()  # its report on the weights is a page long; ours follows
    try:
        model, report = auto_class.from_pretrained(
            checkpoint.folder,
            config=load_config(checkpoint.settings),
            dtype=dtype,
            weights_only=True,
            trust_remote_code=False,
            use_kernels=False,  # or Transformers may fetch code from the hub
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
    # Transformers would fill these with random numbers and carry on.
    if missing := [key for key in report["missing_keys"] if not (unused and key.startswith(unused))]:
        raise StartError(f"{name} is incomplete: it has no tensor {min(missing)}; download it again")
    if report["mismatched_keys"]:
        tensor, found, expected = min(report["mismatched_keys"])
        raise StartError(
            f"{name} has {tensor} of the shape {list(found)}, but its config.json describes {list(expected)}; "
            "use the config that belongs to these weights"
        )
    return model.eval()


def empty_transformers_model(config: PreTrainedConfig, implementation: str) -> PreTrainedModel:
    """Build a model whose tensors have shapes, and no values."""
    AttentionInterface.register(implementation, _plugged_attention)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            deepcopy(config), attn_implementation=implementation, trust_remote_code=False
        )
    return model.eval()


def load_config(settings: dict[str, Any]) -> PreTrainedConfig:
    """Return the config that Transformers makes of the content of a config.json."""
    # Users edit that file, and Transformers cannot read the byte order mark that some editors add.
    with TemporaryDirectory() as clean:
        Path(clean, "config.json").write_text(json.dumps(settings))
        return AutoConfig.from_pretrained(clean, trust_remote_code=False)


def _plugged_attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, head_dim]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    q, k, v = (part[0].transpose(0, 1).to(value.dtype).contiguous() for part in (query, key, value))
    return _attend.get()(q, k, v, attention_mask, options)[None], None
