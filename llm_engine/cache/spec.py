"""What one layer keeps for a sequence: the KV of all its tokens, that of a window, or a state of fixed size.

A cache spec gives its bytes, the first token that it needs, the grid on which it can be a hit, and how tensor
parallelism splits it. The allocator, the scheduler and the stores know no more of a layer than that.
"""

import math
from typing import ClassVar, Literal, NamedTuple, Self

import msgspec
from msgspec.structs import replace

from llm_engine.spec.formats import DTYPE_BYTES, DType

KVDType = DType | Literal["int8"]
SCALE_BYTES = 4  # of a row in the int8 KV format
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

    def first_needed_token(self, computed: int) -> int:
        """Return the first position that the next token sees: itself, and the window - 1 tokens before it."""
        return 0 if self.window is None else max(0, computed - self.window + 1)

    def row_size(self, dtype: KVDType) -> int:
        """Return the elements in a row, counting the bytes of an int8 row's scale."""
        return self.head_dim + SCALE_BYTES if dtype == "int8" else self.head_dim

    def head_bytes(self, dtype: KVDType) -> int:
        """Return the size of one token's key and value in one head."""
        element_bytes = 1 if dtype == "int8" else DTYPE_BYTES[dtype]
        return 2 * self.row_size(dtype) * element_bytes

    def token_bytes(self, dtype: KVDType) -> int:
        return self.kv_heads * self.head_bytes(dtype)

    def can_split(self, degree: int) -> bool:
        """With more ranks than heads, several ranks hold a copy of one head."""
        return super().can_split(degree) or degree % self.kv_heads == 0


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


CacheSpec = KV | State
