"""Turn an image into the embeddings that take the place of its tokens."""

import weakref
from collections.abc import Callable

import torch
from PIL.Image import Image
from transformers import PreTrainedModel

from llm_engine.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.vision.families.family import Tower
from llm_engine.vision.families.table import empty_tower
from llm_engine.vision.layout import image_layout
from llm_engine.vision.operations import replace_operations
from llm_engine.vision.threads import TowerThreads
from llm_engine.vision.weights import mapped_weights


class VisionTower:
    """A model's image processor, tower and projector. Any thread may use it, and it encodes one image at a time."""

    def __init__(self, config: EngineConfig) -> None:
        assert config.vision, "this model takes no images"
        self._vision = config.vision
        self._threads = TowerThreads()
        weakref.finalize(self, self._threads.close)
        self._tower = self._threads.run(lambda: _load(config), lambda: 1)

    def encode(self, image: Image, threads: Callable[[], int]) -> bytes:
        """Return an RGB image's embeddings, as `Vision` describes them. The number of threads changes no bit."""
        tokens = image_layout(self._vision, *image.size).tokens
        return self._threads.run(lambda: self._encode(image, tokens), threads)

    def close(self) -> None:
        self._threads.close()

    def _encode(self, image: Image, tokens: int) -> bytes:
        vision = self._vision
        embeddings = self._tower.embed(image).to("cpu", getattr(torch, vision.dtype))
        if not embeddings.isfinite().all():
            raise RequestError(
                "non_finite_logits", "the vision tower made NaN or infinity of an image; check its weights"
            )
        planes = embeddings.reshape(tokens, 1 + vision.deep_layers, vision.hidden_size)
        return planes.contiguous().view(torch.uint8).numpy().tobytes()


def _load(config: EngineConfig) -> Tower:
    assert config.vision
    tower = empty_tower(config.vision.settings["model"], config.vision.settings["processor"])
    _compute_buffers(tower)
    tower.load_state_dict(mapped_weights(tower, config), assign=True)
    replace_operations(tower.to(config.device), config.device)
    return tower


def _compute_buffers(tower: Tower) -> None:
    """Fill the buffers that no checkpoint holds, such as rotary frequencies, as `from_pretrained` does."""
    for model in tower.children():
        for module in model.modules() if isinstance(model, PreTrainedModel) else ():
            if names := module._non_persistent_buffers_set:
                for name in names:
                    setattr(module, name, torch.empty_like(getattr(module, name), device="cpu"))
                model._init_weights(module)
