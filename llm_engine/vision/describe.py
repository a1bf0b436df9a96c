"""Read with Transformers how a checkpoint takes images."""

from typing import Any

import msgspec

from llm_engine.checkpoint.files import Checkpoint
from llm_engine.spec.images import Vision
from llm_engine.vision.families.family import CannotSee
from llm_engine.vision.families.table import empty_tower
from llm_engine.vision.weights import stored_names

_LIVE_ACTIVATIONS = 14  # The peak of a layer, in float32 copies of its input: while it rotates queries and keys.
_PIXEL_BYTES = 3 * 4 * 5  # The processor holds several float32 copies of the three channels.


def describe_vision(
    checkpoint: Checkpoint, processor: dict[str, Any], max_tokens: int, token_ids: dict[str, int]
) -> Vision:
    """Return a `Vision` in float32 and without a fingerprint, or raise `CannotSee`.

    Where the family lets an image's size decide its tokens, larger images are shrunk to `max_tokens`.
    """
    model = {name: value for name, value in checkpoint.settings.items() if name != "quantization_config"}
    tower = empty_tower(model, processor)
    stored_names(tower, checkpoint)
    if smaller := tower.settings_within(max_tokens):
        processor = processor | smaller
        tower = empty_tower(model, processor)
    token_id, text = tower.config.image_token_id, tower.config.get_text_config()
    if token_ids.get(tower.token) != token_id:
        raise CannotSee(f"its tokenizer does not have {tower.token} as token {token_id}")
    rule = tower.layout_rule()
    pixels = rule.max_tokens * rule.token_edge**2
    fields: dict[str, Any] = {"stand_in_id": token_id if token_id < text.vocab_size else 0} | tower.decoder_fields()
    return Vision(
        family=model["model_type"],
        placeholder=tower.placeholder or tower.token,
        token_id=token_id,
        max_tokens=rule.max_tokens,
        hidden_size=text.hidden_size,
        dtype="float32",
        fingerprint="",
        weight_bytes=sum(4 * tensor.numel() for tensor in tower.state_dict().values()),
        work_bytes=4 * _LIVE_ACTIVATIONS * tower.max_activations() + _PIXEL_BYTES * pixels,
        settings={
            "layout": msgspec.to_builtins(rule),
            "model": model,
            "processor": processor,
            "shrinks": bool(smaller),
        },
        **fields,
    )
