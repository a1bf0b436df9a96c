"""A copier moves chunks between a KV pool and the stores. It blocks, so it runs on a transfer thread."""

from collections.abc import Sequence
from typing import Literal, Protocol

from kv_store.buffer import Failure, KVBuffer
from kv_store.keys import Chunk
from llm_engine.spec.batch import Ints, KVPool

Traffic = Literal["load", "publish", "fill"]  # a fill is a publish that no request waits for


class Copier(Protocol):
    """A copier serves a whole worker: it is a `KVCopier`, or the leader of a TP group, which has one on each rank."""

    def copy_chunks(self, tier: int, traffic: Traffic, slots: dict[Chunk, Ints]) -> list[Failure | None]:
        """Copy each chunk to or from its slots of the pool, and block until all have arrived or failed."""


class KVCopier:
    """This class copies chunks to and from the KV pool of its own process."""

    def __init__(self, buffers: Sequence[KVBuffer], kv: KVPool, first_head: int = 0) -> None:
        """`first_head` is the number, in the whole model, of the pool's first KV head."""
        self._buffers, self._kv, self._first_head = buffers, kv, first_head

    def copy_chunks(self, tier: int, traffic: Traffic, slots: dict[Chunk, Ints]) -> list[Failure | None]:
        """Return each chunk's failure, or None where it has been copied."""
        buffer, kv, chunks = self._buffers[tier], self._kv, list(slots)
        if traffic == "load":
            return buffer.drop_select(chunks, lambda c, data: kv.write(c.roi.group, slots[c], self._heads(c), data))
        return buffer.insert(chunks, lambda c, out: kv.read(c.roi.group, slots[c], self._heads(c), out))

    def _heads(self, chunk: Chunk) -> range:
        return range(chunk.heads[0] - self._first_head, chunk.heads[1] - self._first_head)
