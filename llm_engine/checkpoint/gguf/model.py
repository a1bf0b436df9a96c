"""All that a start needs to know of a GGUF model, apart from its vocabulary."""

from dataclasses import dataclass
from pathlib import Path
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
class Share:
    """A weight's rows in a tensor that holds others too: of every `period` rows, `size` from the `first` on."""

    first: int
    size: int
    period: int

    def stored_rows(self, rows: int) -> int:
        """Return the rows of the tensor, if the weight has so many."""
        return rows // self.size * self.period


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that lies from `start` to `end` in one part of the model."""

    part: int
    type: str  # as GGUF names it: "Q4_K"
    shape: tuple[int, ...]
    start: int
    end: int
    interleaved: bool = False  # within a head, the rows of the two halves alternate
    tiling: Tiling | None = None
    share: Share | None = None
    scale_at: tuple[int, int] | None = None  # the part and the offset of a float32 that multiplies the whole matrix

    def read_rows(self, file: Path, rows: range, head_dim: int) -> np.ndarray:
        """Return a copy of the bytes of these rows of Transformers' tensor. Each value of a vector counts as a row."""
        content = np.asarray(np.memmap(file, np.uint8, "r", self.start, self.end - self.start))
        stored_rows = self.share.stored_rows(self.shape[0]) if self.share else self.shape[0]
        return content.reshape(stored_rows, -1)[self._row_sources(stored_rows, head_dim)[rows.start : rows.stop]]

    def _row_sources(self, stored_rows: int, head_dim: int) -> np.ndarray:
        sources = np.arange(stored_rows)
        if self.interleaved:
            return sources.reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()
        if self.tiling and not self.tiling.axis:
            return self.tiling.sources(stored_rows)
        if share := self.share:
            return sources.reshape(-1, share.period)[:, share.first : share.first + share.size].ravel()
        return sources


@dataclass(frozen=True)
class GGUFModel:
    """A model, as Transformers would describe it."""

    settings: dict[str, Any]  # as in config.json
    generation: dict[str, Any]  # as in generation_config.json
    tensors: dict[str, StoredTensor]  # by the names of Transformers, without a prefix
