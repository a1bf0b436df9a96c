"""A vision tower cannot be updated. Its tensors may come with the others, as a frozen tower's do, but not changed."""

from collections.abc import Mapping

import torch
from torch import Tensor

from llm_engine.config import EngineConfig
from llm_engine.spec.errors import WeightsError
from llm_engine.vision.families.table import empty_tower
from llm_engine.vision.weights import mapped_weights


class FrozenTower:
    def __init__(self, config: EngineConfig) -> None:
        assert config.vision
        self._tower = empty_tower(config.vision.settings["model"], config.vision.settings["processor"])
        self._weights = mapped_weights(self._tower, config)

    def check_unchanged(self, tensors: Mapping[str, Tensor]) -> None:
        """Raise `WeightsError` if one of the tower's tensors differs by more than the rounding of either dtype."""
        for name, new in tensors.items():
            if (old := self._weights.get(self._tower.own_name(name))) is not None:
                dtype = min(old.dtype, new.dtype, key=lambda each: each.itemsize)
                if not torch.equal(new.to("cpu", dtype), old.to(dtype)):
                    raise WeightsError(
                        f"{name} has changed, but the vision tower cannot be updated; freeze the tower, make a new "
                        "LLM, or pass max_images=0 if the prompts have no images"
                    )
