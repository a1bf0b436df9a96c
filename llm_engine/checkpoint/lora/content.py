"""The disk cache holds a copy of each adapter's content, from which every worker loads it by its id.

So a worker needs no list of adapters, and nothing that happens to the user's files can change a request's tokens.
"""

from collections.abc import Iterator
from functools import lru_cache
from hashlib import sha256
from typing import BinaryIO, NoReturn

import msgspec
import numpy as np
from numpy.typing import NDArray

from llm_engine.disk_cache import cached_bytes, hold_file
from llm_engine.layers.graph import Decoder
from llm_engine.layers.parts import Linear, Matrix
from llm_engine.spec.errors import RequestError

CONTENT_VERSION = 1
MAX_RANK = 512
OPEN_ADAPTERS = 256
"""A process keeps this many adapters mapped. They take memory only in the page cache, which all workers share."""


class LowRank(msgspec.Struct, frozen=True, array_like=True):
    """An adapter adds `up @ down` to a matrix. These are PEFT's B, times its scale, and A, both in float32."""

    rank: int
    down: memoryview  # [rank, inputs]
    up: memoryview  # [outputs, rank]

    def cut(self, matrix: Matrix) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return `down` and `up` for the part of the matrix that one tensor-parallel rank holds."""
        down = np.frombuffer(self.down, np.float32).reshape(self.rank, -1)
        up = np.frombuffer(self.up, np.float32).reshape(-1, self.rank)
        return down[:, matrix.inputs.start : matrix.inputs.stop], up[matrix.outputs.start : matrix.outputs.stop]


Updates = dict[str, LowRank]  # by the names of a `Decoder`'s matrices


def adaptable_linears(decoder: Decoder) -> Iterator[Linear]:
    """Yield the linear layers that an adapter may change: all but the embeddings and the head."""
    for operation in (*decoder.preludes, *decoder.operations):
        yield from (each for each in operation.weights if isinstance(each, Linear) and each not in operation.tables)


def encode_adapter(updates: Updates) -> bytes:
    return msgspec.msgpack.encode((CONTENT_VERSION, updates), order="sorted")


def store_adapter(content: bytes) -> str:
    """Put an encoded adapter into this host's disk cache, and return its id."""
    adapter_id = sha256(content).hexdigest()
    cached_bytes(f"adapters/{adapter_id}", lambda: [content])
    return adapter_id


def stored_adapter(adapter_id: str) -> memoryview:
    """Return an encoded adapter from this host's disk cache, or raise RequestError."""

    def lost() -> NoReturn:
        message = "the adapter's copy in the disk cache is missing or damaged; add it again with `clusterctl lora add`"
        raise RequestError("internal_error", message)

    return cached_bytes(f"adapters/{adapter_id}", lost)


def hold_adapter(adapter_id: str) -> BinaryIO:
    """Open an adapter's copy. Nothing removes it from the disk cache until this file is closed."""
    return hold_file(f"adapters/{adapter_id}")


@lru_cache(OPEN_ADAPTERS)
def open_adapter(adapter_id: str) -> Updates:
    """Map an adapter's matrices, or raise RequestError."""
    return msgspec.msgpack.decode(stored_adapter(adapter_id), type=tuple[int, Updates])[1]
