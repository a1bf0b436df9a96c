"""Any other decoder-only model: Transformers' own code, with our paged attention plugged in."""

from collections.abc import Callable
from inspect import signature
from itertools import count
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging

from llm_engine.cores import CoreShare
from llm_engine.models.torch_model import TorchModel
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import StartError
from llm_engine.spec.layout import DType

_NAME = "clusterctl"


class TransformersModel(TorchModel):
    """A step is one row of tokens from many sequences. `probe` has checked that the model allows this."""

    def __init__(self, config: EngineConfig, heads: int, cores: CoreShare) -> None:
        super().__init__(config, heads, cores)
        AttentionInterface.register(_NAME, _paged_attention)
        model = load_transformers_model(config.model, Path(config.folder), config.weight_dtype, _NAME)
        self._model = model.to(self._device)
        self._selects_rows = "logits_to_keep" in signature(model.forward).parameters

    def _logits(self, token_ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        layers = count()  # by order of call, since some models run one module several times
        inputs = {
            "input_ids": token_ids[None],
            "position_ids": positions[None],
            "use_cache": False,
            "attend_next_layer": lambda *arguments: self._attend(next(layers), *arguments),
        }
        if self._selects_rows:
            return self._model(**inputs, logits_to_keep=rows).logits[0]
        return self._model(**inputs).logits[0, rows]


def load_transformers_model(name: str, folder: Path, dtype: DType, attention: str) -> PreTrainedModel:
    verbosity = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()  # its report on the weights is a page long; ours follows
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation=attention,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    finally:
        logging.set_verbosity(verbosity)
    # Transformers would fill these with random numbers and carry on.
    if report["missing_keys"]:
        raise StartError(f"{name} is incomplete: it has no tensor {min(report['missing_keys'])}; download it again")
    if report["mismatched_keys"]:
        tensor, found, expected = min(report["mismatched_keys"])
        raise StartError(
            f"{name} has {tensor} of the shape {list(found)}, but its config.json describes {list(expected)}; "
            "use the config that belongs to these weights"
        )
    return model.eval()


def _paged_attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, head_dim]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attend_next_layer: Callable[..., Tensor],
    scaling: float | None = None,
    softcap: float | None = None,
    **unused: object,
) -> tuple[Tensor, None]:
    q, k, v = (part[0].transpose(0, 1).to(value.dtype).contiguous() for part in (query, key, value))
    return attend_next_layer(q, k, v, q.shape[-1] ** -0.5 if scaling is None else scaling, softcap)[None], None
