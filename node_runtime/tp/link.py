"""The leader and a follower exchange these messages. They share a host, and prove that they know the secret."""

import asyncio
from typing import NamedTuple

import numpy as np

from kv_store.connector import Failure
from kv_store.keys import Chunk
from llm_engine.spec.batch import Batch, BatchImages, Ints, States
from node_runtime.kv_transfer.copier import Traffic
from worker_link.messages import LinkMessage
from worker_link.stream import Link, StreamLink, shake_hands

LOOPBACK = "127.0.0.1"


class Join(LinkMessage, frozen=True):
    """Join the collective, whose ranks meet at this path."""

    rendezvous: str


class CopyBlock(LinkMessage, frozen=True):
    """Copy one KV block within the pool."""

    source: int
    target: int


class PackedImages(NamedTuple):
    """The arrays of a `BatchImages`."""

    rows: bytes
    embeddings: bytes
    rotary_positions: bytes
    last_seen: bytes
    shape: tuple[int, ...]  # of the embeddings

    @classmethod
    def of(cls, images: BatchImages) -> "PackedImages":
        rows, embeddings, rotary_positions, last_seen = (array.tobytes() for array in images)
        return cls(rows, embeddings, rotary_positions, last_seen, images.embeddings.shape)

    def unpack(self) -> BatchImages:
        embeddings = np.frombuffer(self.embeddings, np.float32).reshape(self.shape)
        return BatchImages(
            ints(self.rows), embeddings, ints(self.rotary_positions).reshape(3, -1), ints(self.last_seen)
        )


class Forward(LinkMessage, frozen=True):
    """Run a step on this `Batch`, which comes with only the part of the block tables that it uses."""

    token_ids: bytes
    positions: bytes
    query_starts: bytes
    table_rows: bytes
    tables: bytes
    logit_rows: bytes
    adapters: tuple[str, ...]
    states: tuple[bytes, bytes] | None
    images: PackedImages | None

    @classmethod
    def of(cls, batch: Batch, block_size: int) -> "Forward":
        tables = batch.block_tables[batch.table_rows, :, : batch.positions.max() // block_size + 1]
        arrays = batch.token_ids, batch.positions, batch.query_starts, batch.table_rows, tables, batch.logit_rows
        token_ids, positions, starts, rows, used, logit_rows = (array.tobytes() for array in arrays)
        states = (batch.states.blocks.tobytes(), batch.states.tentative.tobytes()) if batch.states else None
        images = PackedImages.of(batch.images) if batch.images else None
        return cls(token_ids, positions, starts, rows, used, logit_rows, batch.adapters, states, images)

    def batch(self, block_tables: Ints) -> Batch:
        """Rebuild the batch, and bring the follower's own `block_tables` up to date."""
        rows = ints(self.table_rows)
        tables = ints(self.tables).reshape(len(rows), block_tables.shape[1], -1)
        block_tables[rows, :, : tables.shape[2]] = tables
        tokens = ints(self.token_ids), ints(self.positions), ints(self.query_starts)
        states = States(ints(self.states[0]).reshape(len(rows), -1), ints(self.states[1])) if self.states else None
        images = self.images.unpack() if self.images else None
        return Batch(*tokens, rows, block_tables, ints(self.logit_rows), states, self.adapters, images=images)


class Accept(LinkMessage, frozen=True):
    """Take this many of the last step's tentative tokens into each sequence's recurrent state."""

    counts: bytes


class DropAdapters(LinkMessage, frozen=True):
    """Free these LoRA adapters."""

    ids: list[str]


class CopyChunks(LinkMessage, frozen=True):
    """Copy these chunks, each to or from its slots. The follower answers with `ChunksCopied`."""

    serial: int
    tier: int
    traffic: Traffic
    slots: list[tuple[Chunk, bytes]]


class ChunksCopied(LinkMessage, frozen=True):
    """The follower tells how each chunk of the `CopyChunks` with this serial number has fared."""

    serial: int
    failures: list[Failure | None]


ToFollower = Join | CopyBlock | Forward | Accept | DropAdapters | CopyChunks
LeaderLink = Link[ChunksCopied, ToFollower]  # an empty frame from the follower is its heartbeat
FollowerLink = Link[ToFollower, ChunksCopied]


def ints(data: bytes) -> Ints:
    return np.frombuffer(data, np.int32).copy()  # torch takes only writable arrays


async def dial(port: int, secret: str) -> LeaderLink:
    reader, writer = await asyncio.open_connection(LOOPBACK, port)
    await shake_hands(reader, writer, secret, own_side="leader", other_side="follower", listening=False)
    return StreamLink(reader, writer, ChunksCopied)


async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secret: str) -> FollowerLink:
    await shake_hands(reader, writer, secret, own_side="follower", other_side="leader", listening=True)
    return StreamLink(reader, writer, ToFollower)
