"""Run a Transformers model on a few tokens, to learn its attention and check that ours can replace it.

A config does not tell this reliably: each model reads its own settings in its own way.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface, PreTrainedConfig

from llm_engine.backends.transformers import empty_transformers_model, load_transformers_model, run_with_attention
from llm_engine.cache.spec import KV
from llm_engine.checkpoint.encoders import ENCODER_TYPES
from llm_engine.checkpoint.files import Checkpoint
from llm_engine.families.table import FAMILIES
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import DType

_NAME = "clusterctl_probe"
_TOKENS = 8
_TOLERANCE = 0.02  # of the logits' norm; above the rounding of 16 bits


class _Unsupported(Exception):
    """The message completes the sentence "The model ..."."""


def probe_attention(checkpoint: Checkpoint, dtype: DType, fallback_reason: str) -> tuple[int, tuple[KV, ...]]:
    """Return the query heads, and the cache of each call of attention. Raise `StartError` if ours cannot serve."""
    AttentionMaskInterface.register(_NAME, _mask)
    model = load_transformers_model(checkpoint.name, checkpoint.folder, dtype, _NAME)
    try:
        return _probe(model)
    except _Unsupported as error:
        raise _refusal(checkpoint, error, fallback_reason) from error


def probe_without_weights(checkpoint: Checkpoint, config: PreTrainedConfig, fallback_reason: str) -> None:
    """Raise `StartError` if a run on tensors that have only shapes shows that our attention does not suit the model."""
    AttentionMaskInterface.register(_NAME, _mask)
    try:
        with torch.device("meta"):
            # Without a mask, Transformers would read the positions to look for packed sequences.
            _probe(empty_transformers_model(config, _NAME), attention_mask=torch.ones(1, _TOKENS))
    except _Unsupported as error:
        raise _refusal(checkpoint, error, fallback_reason) from error
    except Exception:  # The run ends where it first needs a value, and the probe with weights decides the rest.
        return


def _refusal(checkpoint: Checkpoint, error: _Unsupported, fallback_reason: str) -> StartError:
    remedy = f"use a decoder, or one of {', '.join(ENCODER_TYPES)}" if checkpoint.pooling else "use another model"
    model_type = checkpoint.settings["model_type"]
    if model_type in FAMILIES:  # The family is served, so one of this model's settings is at fault.
        return StartError(
            f"{checkpoint.name} ({model_type}) {error}, which only the tuned decoder supports, and that does not "
            f"cover {fallback_reason}; {remedy}"
        )
    return StartError(f"{checkpoint.name} ({model_type}) {error}, which paged attention cannot reproduce; {remedy}")


@torch.inference_mode()
def _probe(model: Any, **more: Tensor) -> tuple[int, tuple[KV, ...]]:
    config = model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise _Unsupported(f"has layers of the type {min(others)}")

    def run(order: Tensor) -> tuple[Tensor, list[tuple[int, KV]]]:
        layers: list[tuple[int, KV]] = []
        token_ids = (order + 1) * (config.vocab_size // (2 * _TOKENS))
        return run_with_attention(model, partial(_attend, layers), token_ids, order, **more).float(), layers

    order = torch.arange(_TOKENS)
    logits, layers = run(order)
    shapes = {(heads, kv.kv_heads, kv.head_dim) for heads, kv in layers}
    if not shapes:
        raise _Unsupported("has no attention or a kind of its own, such as ALiBi")
    if len(shapes) > 1:
        raise _Unsupported("has layers that differ in their heads")
    # A step packs many sequences into one row. That is right only if tokens meet nowhere but in attention and
    # take their place from `position_ids`; and then, as `_attend` mixes none, their order makes no difference.
    shuffled = order.roll(_TOKENS // 2 - 1)
    difference = (run(shuffled)[0] - logits[shuffled]).norm(dim=-1) / logits[shuffled].norm(dim=-1)
    if difference.median() > _TOLERANCE:
        raise _Unsupported("mixes or places its tokens outside attention")
    return layers[0][0], tuple(kv for _, kv in layers)


def _mask(
    q_length: int, mask_function: Callable[..., Tensor], local_size: int | None = None, **unused: object
) -> Tensor:
    """Stand in for the mask, and carry its window to `_attend`."""
    first, second = torch.arange(2, device="cpu")
    if mask_function(first, first, first, second):
        raise _Unsupported("attends in both directions")
    mask = torch.zeros(1, 1, q_length, q_length)
    mask.window = local_size  # lost if the model derives another mask from this one
    return mask


def _attend(
    layers: list[tuple[int, KV]], q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
) -> Tensor:
    """Check one layer's call and add its query heads and its cache to `layers`."""
    if not hasattr(mask, "window"):
        raise _Unsupported("builds its own attention mask, as for ALiBi")
    if options.get("s_aux") is not None:
        raise _Unsupported("uses attention sinks")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in ("position_ids", "cache_position"):
            raise _Unsupported(f"passes {name} to its attention")
    tokens, heads, head_dim = q.shape
    if k.shape != v.shape or k.shape[::2] != (tokens, head_dim):
        raise _Unsupported("has keys and values of different sizes, as in latent attention")
    layers.append((heads, KV(k.shape[1], head_dim, mask.window)))
    # Any function of one token's own query, key and value will do.
    return q.tanh() + (k.tanh() + v).repeat_interleave(heads // k.shape[1], dim=1)
