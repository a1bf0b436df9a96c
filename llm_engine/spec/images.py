"""What every process knows of images: how a model takes them, and where they stand in a prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Literal, NamedTuple

from llm_engine.spec.formats import DTYPE_BYTES

ImageFiles = Mapping[bytes, bytes]
"""The files of a request's images, as the client sent them, by their `PromptImage.digest`."""


class PromptImage(NamedTuple):
    """One image of a prompt. Each image token from `start` up to `end` takes the next row of its embeddings."""

    digest: bytes
    start: int  # the position of its first image token
    end: int  # one past its last. Other tokens may stand between them, as at the end of a row of patches.
    tokens: int  # the image tokens alone
    columns: int = 0  # the tokens in each row of its grid, for a model whose positions have several axes


@dataclass(frozen=True)
class Vision:
    """How a model takes images. An image's embeddings are [tokens, 1 + deep_layers, hidden_size], in `dtype`."""

    family: str  # the checkpoint's `model_type`
    placeholder: str  # what a chat template writes for an image
    token_id: int  # of the image token
    stand_in_id: int  # The decoder looks this token up in its place, which matters to Gemma 4's per-layer inputs.
    max_tokens: int  # the image tokens of the largest image
    hidden_size: int
    dtype: Literal["float32", "bfloat16"]
    fingerprint: str  # of all that shapes the bits of the embeddings
    weight_bytes: int  # of the tower, which the workers of a host map
    work_bytes: int  # what a worker needs besides to encode the largest image
    deep_layers: int = 0  # The output of each of this many first layers has a further embedding added to it.
    rotary_axes: tuple[int, ...] = ()  # for each rotary frequency, what turns it: 0 time, 1 the row, 2 the column
    bidirectional: Literal["never", "windowed", "always"] = "never"  # the layers in which an image sees all of itself
    tower_dtype: Literal["float32", "bfloat16"] = "float32"  # of the tower's weights and arithmetic on this host
    arithmetic: str = ""  # what on this host shapes the bits: that dtype, the processor and the libraries
    settings: dict[str, Any] = field(default_factory=dict)  # what the family's layout and its tower read

    def digest(self, file: bytes) -> bytes:
        """Return the name of the embeddings that this model makes of an image file."""
        return sha256(self.fingerprint.encode() + sha256(file).digest()).digest()

    def embedding_bytes(self, image: PromptImage) -> int:
        return image.tokens * (1 + self.deep_layers) * self.hidden_size * DTYPE_BYTES[self.dtype]

    def is_bidirectional(self, window: int | None) -> bool:
        """Tell whether an image token sees the later tokens of its image, in a layer with this window."""
        return self.bidirectional == "always" or (self.bidirectional == "windowed" and window is not None)
