"""Replace the weights of a running engine. Everything is checked before anything is written."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING, Any, cast

from llm_engine.backends.base import UpdatableModel
from llm_engine.checkpoint.files import open_checkpoint
from llm_engine.config import EngineConfig
from llm_engine.core.engine import Engine
from llm_engine.spec.errors import WeightsError
from llm_engine.weights_id import system_fingerprint

if TYPE_CHECKING:
    from llm_engine.updates.matching import WeightNames
    from llm_engine.updates.tower import FrozenTower

NewWeights = str | PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]


class WeightUpdater:
    """It knows which weights an engine has now. Only an update imports torch."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._refusal = _refusal(config)
        # This is read now, since a trainer may save over the checkpoint.
        self._checkpoint = None if self._refusal else open_checkpoint(config.model, Path(config.folder))
        self._names: WeightNames | None = None
        self._tower: FrozenTower | None = None

    def system_fingerprint(self, adapter_id: str) -> str:
        return system_fingerprint(self._config, adapter_id)

    def update(self, engine: Engine, weights: NewWeights) -> None:
        """Write the weights into an idle engine. Raise `WeightsError` or `StartError`, with nothing changed."""
        if not self._checkpoint:
            raise WeightsError(self._refusal)
        from llm_engine.updates.matching import match_weights
        from llm_engine.updates.sources import read_folder, read_named

        self._names = self._names or self._read_names(engine)
        if isinstance(weights, str | PathLike):
            tensors, is_checkpoint = read_folder(Path(weights), self._checkpoint), True
        else:
            tensors, is_checkpoint = read_named(weights), False
        if self._config.vision:
            from llm_engine.updates.tower import FrozenTower

            self._tower = self._tower or FrozenTower(self._config)
            self._tower.check_unchanged(tensors)
        matched = match_weights(self._names, tensors, is_checkpoint)
        # These come first, so that they also hold after a write that is interrupted.
        engine.clear_prefix_cache()
        self._config = replace(self._config, weights_id=token_hex())  # A hash would take longer than the update.
        cast(UpdatableModel, engine.model).write_weights(matched)

    def close(self) -> None:
        self._names = self._tower = None  # They may refer to the model.

    def _read_names(self, engine: Engine) -> "WeightNames":
        assert self._checkpoint
        if self._config.decoder:
            from llm_engine.updates.decoder_names import DecoderNames

            return DecoderNames(self._config, self._checkpoint)
        from llm_engine.backends.encoder import EncoderModel
        from llm_engine.backends.transformers import TransformersModel
        from llm_engine.updates.module_names import ModuleNames

        assert isinstance(engine.model, TransformersModel | EncoderModel)
        return ModuleNames(engine.model.module, self._checkpoint)


def _refusal(config: EngineConfig) -> str | None:
    """Say why this model's weights cannot be updated, if they cannot."""
    if Path(config.folder).is_file():
        return f"{config.model} is a GGUF file, whose weights cannot be updated; load the model's safetensors"
    if pooling := config.pooling:  # The pooler holds these weights, and not the model.
        if any(each.kind == "dense" for each in pooling.projections):
            return f"{config.model} has Dense layers after its pooling, which cannot be updated; make a new LLM"
        if pooling.head == "classifier" and not config.is_encoder:
            return f"{config.model} is a decoder with a classification head, which cannot be updated; make a new LLM"
    if config.quantizer_version is not None:
        return f"weights cannot be updated with quantization={config.quantization!r}; leave that option out"
    if config.weight_formats:
        return (
            f"{config.model} is quantised ({config.quantization}), so its weights cannot be updated; "
            "load the model's 16-bit checkpoint"
        )
    return None
