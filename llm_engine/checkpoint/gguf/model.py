"""All that a start needs to know of a GGUF model, apart from its vocabulary."""

from dataclasses import dataclass
from typing import Any

import numpy as np

ROPE_DIVISORS = "rope_divisors"
"""The tensor that divides each rotary frequency, which is how a GGUF file states Llama 3's rotary scaling."""
LONG_ROPE_DIVISORS = "long_rope_divisors"
"""The tensor that takes its place in LongRoPE's rotation for long sequences."""


@dataclass(frozen=True)
class Tiling:
    """A file's order of value heads, along an axis and from `first` on.

    The file has each key head's first value head, then each one's second. Transformers keeps a key head's together.
    """

    axis: int
    first: int
    key_heads: int
    size: int  # of a value head

    def sources(self, length: int) -> np.ndarray:
        """Return the file's index for each of Transformers' indexes along the axis."""
        tiled = np.arange(self.first, length).reshape(-1, self.key_heads, self.size)
        return np.concatenate([np.arange(self.first), tiled.swapaxes(0, 1).ravel()])


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that lies from `start` to `end` in one part of the model."""

    part: int
    type: str  # as GGUF names it: "Q4_K"
    shape: tuple[int, ...]
    start: int
    end: int
    interleaved: bool  # within a head, the rows of the two halves alternate
    tiling: Tiling | None = None


@dataclass(frozen=True)
class GGUFModel:
    """A model, as Transformers would describe it."""

    settings: dict[str, Any]  # as in config.json
    generation: dict[str, Any]  # as in generation_config.json
    tensors: dict[str, StoredTensor]  # by the names of Transformers, without a prefix
