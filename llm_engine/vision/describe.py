"""Read with Transformers how a checkpoint takes images."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from llm_engine.checkpoint.files import Checkpoint
from llm_engine.spec.errors import StartError
from llm_engine.spec.images import Vision
from llm_engine.vision.families.family import CannotSee, Tower
from llm_engine.vision.families.table import empty_tower
from llm_engine.vision.gguf.files import TextHalf
from llm_engine.vision.gguf.types import open_projector, whole_settings
from llm_engine.vision.sources import CheckpointSource, TowerSource
from llm_engine.vision.weights import tower_id

_LIVE_ACTIVATIONS = 14  # The peak of a layer, in float32 copies of its input: while it rotates queries and keys.
_PIXEL_BYTES = 3 * 4 * 5  # The processor holds several float32 copies of the three channels.


class Describer:
    """It gives a `Vision` in float32 and without a fingerprint, or else a clause that says why there is none.

    Where the family lets an image's size decide its tokens, larger images are shrunk to `max_tokens`.
    """

    def __init__(self, checkpoint: Checkpoint, added_tokens: dict[str, int], max_tokens: int) -> None:
        self._checkpoint, self._token_ids, self._max_tokens = checkpoint, added_tokens, max_tokens

    def of_folder(self, processor: dict[str, Any]) -> Vision | str:
        model = {name: value for name, value in self._checkpoint.settings.items() if name != "quantization_config"}
        try:
            return self._describe(model, processor, lambda tower: CheckpointSource(tower, self._checkpoint))
        except Exception as error:
            return _cause(error)

    def of_projectors(self, paths: list[Path], half: TextHalf) -> Vision | str:
        """Take the first of these files that suits the GGUF model. A folder may hold those of several models."""
        causes = []
        for path in paths:
            try:
                return self._of_projector(path, half)
            except Exception as error:
                causes.append(_cause(error))
        return causes[0]

    def _of_projector(self, path: Path, half: TextHalf) -> Vision:
        projector = open_projector(path)
        model = whole_settings(projector, self._checkpoint.settings, half)
        vision = self._describe(model, projector.processor_settings(), lambda tower: projector)
        relative = os.path.relpath(path, self._checkpoint.folder.parent)
        return replace(vision, settings=vision.settings | {"projector": relative})

    def _describe(
        self, model: dict[str, Any], processor: dict[str, Any], open_source: Callable[[Tower], TowerSource]
    ) -> Vision:
        tower = empty_tower(model, processor)
        if smaller := tower.settings_within(self._max_tokens):
            processor = processor | smaller
            tower = empty_tower(model, processor)
        token = next((each for each in tower.tokens if each in self._token_ids), None)
        rule, text = tower.layout_rule(token or tower.tokens[0]), tower.config.get_text_config()
        if missing := [each for each in (rule.token, *rule.markers) if each not in self._token_ids]:
            raise CannotSee(f"its tokenizer has no token {missing[0]}")
        token_id = self._token_ids[rule.token]
        fields: dict[str, Any] = {"stand_in_id": token_id if token_id < text.vocab_size else 0} | tower.decoder_fields()
        activations = tower.max_activations(rule.max_tokens)
        return Vision(
            family=model["model_type"],
            placeholder=tower.placeholder or rule.token,
            token_id=token_id,
            max_tokens=rule.max_tokens,
            hidden_size=text.hidden_size,
            dtype="float32",
            fingerprint="",
            weight_bytes=sum(4 * tensor.numel() for tensor in tower.state_dict().values()),
            work_bytes=4 * _LIVE_ACTIVATIONS * activations + _PIXEL_BYTES * rule.max_tokens * rule.token_edge**2,
            settings={
                "layout": msgspec.to_builtins(rule),
                "model": model,
                "processor": processor,
                "tower_id": tower_id(tower, open_source(tower)),
                "shrinks": bool(smaller),
            },
            **fields,
        )


def _cause(error: Exception) -> str:
    """Say what went wrong. Transformers rejects a config with errors of many types."""
    if isinstance(error, CannotSee | StartError):
        return str(error)
    detail = " ".join(str(error).split())[:200]
    return f"its vision tower or image processor cannot be built ({type(error).__name__}: {detail})"
