"""What one layer keeps for a sequence: the KV of all its tokens or of a window, their latents, or a fixed-size state.

A cache spec gives its bytes, the first token that it needs, the grid on which it can be a hit, and how tensor
parallelism splits it. The allocator, the scheduler and the stores know no more of a layer than that.
"""

import math
from typing import ClassVar, Literal, NamedTuple, Self

import msgspec
from msgspec.structs import replace

from llm_engine.spec.formats import DTYPE_BYTES, DType

KVDType = DType | Literal["int8"]
SCALE_BYTES = 4  # in the int8 KV format, where a token's key and its value each have a scale
FLOAT_BYTES = 4
CHUNK_TOKENS = 64
SNAPSHOT_TOKENS = 512


class _Cache(msgspec.Struct, frozen=True, tag=True):
    """Every cache is divided by KV heads, among ranks and among a store's chunks."""

    kv_heads: int

    def can_split(self, degree: int) -> bool:
        return self.kv_heads % degree == 0

    def split(self, degree: int) -> Self:
        """Return the spec of one rank among `degree`."""
        return replace(self, kv_heads=max(1, self.kv_heads // degree))


class KV(_Cache, frozen=True):
    """Keys and values, of every token or of a sliding window. A row is one token's key, or its value, in one head."""

    head_dim: int
    window: int | None = None  # None for full attention
    hit_tokens: ClassVar[int] = CHUNK_TOKENS  # the grid on which a store can have it
    planes: ClassVar[int] = 2  # a token's rows in each head

    def first_needed_token(self, computed: int) -> int:
        """Return the first position that the next token sees: itself, and the window - 1 tokens before it."""
        return 0 if self.window is None else max(0, computed - self.window + 1)

    def row_size(self, dtype: KVDType) -> int:
        """Return the elements in a row, counting the bytes of an int8 row's scales."""
        return self.head_dim + scale_bytes(self.planes) if dtype == "int8" else self.head_dim

    def head_bytes(self, dtype: KVDType) -> int:
        """Return the size of one token's key and value in one head."""
        element_bytes = 1 if dtype == "int8" else DTYPE_BYTES[dtype]
        return self.planes * self.row_size(dtype) * element_bytes

    def token_bytes(self, dtype: KVDType) -> int:
        return self.kv_heads * self.head_bytes(dtype)

    def can_split(self, degree: int) -> bool:
        """With more ranks than heads, several ranks hold a copy of one head."""
        return super().can_split(degree) or degree % self.kv_heads == 0


class Latent(KV, frozen=True, kw_only=True):
    """The cache of latent attention: one row for each token, which all query heads share and every rank holds.

    The row is the latent and then the rotary key. All of it is the key, and the latent alone is the value.
    """

    rank: int  # the channels of the latent
    planes: ClassVar[int] = 1

    @property
    def parts(self) -> tuple[range, range]:
        """The channels of the latent and those of the rotary key, which in the int8 format have a scale each."""
        return range(self.rank), range(self.rank, self.head_dim)


def scale_bytes(planes: int) -> int:
    """Return the size of the scales that follow the codes of an int8 row. A head has two for each token."""
    return 2 // planes * SCALE_BYTES


class StateTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of the part that goes with one KV head

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class State(_Cache, frozen=True):
    """The state of a recurrent layer: named tensors that only that layer understands. It needs no earlier token.

    It is float32 whatever the engine's dtype, since its rounding errors would add up from token to token.
    """

    tensors: tuple[StateTensor, ...]  # in the order in which they are stored
    hit_tokens: int = SNAPSHOT_TOKENS  # the grid of its snapshots; a whole number of chunks and of blocks

    @property
    def head_floats(self) -> int:
        return sum(tensor.size for tensor in self.tensors)


CacheSpec = KV | Latent | State
