"""What a family that takes images must state."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from PIL.Image import Image
from torch import Tensor, nn
from transformers import PreTrainedConfig

from llm_engine.vision.layout import LayoutRule


class CannotSee(Exception):
    """A checkpoint's images cannot be served. The message is a clause that says why."""


class Tower(nn.Module, ABC):
    """One family's way from an image to its embeddings. Its modules have the names that checkpoints give them."""

    tokens: ClassVar[tuple[str, ...]]  # The image token is the first of these that the tokenizer has.
    placeholder: ClassVar[str | None] = None  # what a chat template writes for an image, if not that token
    processor_class: ClassVar[Any]  # Transformers' image processor on Pillow
    renamed: ClassVar[tuple[tuple[str, str], ...]] = ()  # other beginnings of tensors' names, and ours for each

    def __init__(self, config: PreTrainedConfig, processor_settings: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        self.processor = self.processor_class.from_dict(processor_settings | self.required_settings())
        if not self.processor.do_resize:
            raise CannotSee("its image processor does not resize, so nothing would bound an image's tokens")
        self.build()

    @classmethod
    def own_name(cls, tensor: str) -> str:
        """Return our name for a tensor that is named as in a checkpoint, or as Transformers has it in memory."""
        name = tensor.removeprefix("model.")
        return next((new + name.removeprefix(old) for old, new in cls.renamed if name.startswith(old)), name)

    def required_settings(self) -> dict[str, Any]:
        """Return the settings that the family's processor gives its image processor, whatever its file says."""
        return {}

    @abstractmethod
    def build(self) -> None:
        """Make the modules. They get their weights afterwards."""

    @abstractmethod
    def layout_rule(self, token: str) -> LayoutRule: ...

    def settings_within(self, max_tokens: int) -> dict[str, Any]:
        """Return settings of the processor that shrink larger images to `max_tokens`, if it needs and has such."""
        return {}

    @abstractmethod
    def max_activations(self, tokens: int) -> int:
        """Return the patches that are computed at one time for so many tokens, times their hidden size."""

    def decoder_fields(self) -> dict[str, Any]:
        """Return the fields of `Vision` in which the family's decoder departs from the usual."""
        return {}

    @abstractmethod
    def embed(self, image: Image) -> Tensor:
        """Return [tokens, hidden_size], or with further planes [tokens, planes, hidden_size]."""

    def preprocess(self, image: Image) -> dict[str, Tensor]:
        """Return the processor's tensors, on the tower's device."""
        return self.processor([image], return_tensors="pt").to(next(self.parameters()).device)
