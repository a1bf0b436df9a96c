"""The leader makes all ranks of a worker look like one model to the runner, and like one copier of KV chunks.

Every rank's pool has the same blocks, so one scheduler's tables and slots hold for all. A step ends with a sum
that every rank enters only once its KV is written, so whatever rank 0 may then publish, the others may too.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from kv_store.buffer import KVBuffer
from kv_store.connector import Failure
from kv_store.keys import Chunk
from llm_engine.backends.base import AdaptableModel, RecurrentModel
from llm_engine.config import EngineConfig
from llm_engine.core.loader import load_shard
from llm_engine.parallel.cores import CoreShare
from llm_engine.parallel.sharding import held_kv_heads, shard_config
from llm_engine.sampling.sampler import LogitTask
from llm_engine.sampling.selection import Floats
from llm_engine.spec.batch import Batch, Ints, KVPool
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Token
from node_runtime.kv_transfer.copier import KVCopier, Traffic
from node_runtime.tp.followers import Followers
from node_runtime.tp.link import Accept, CopyBlock, DropAdapters, Forward, Join


class TPModel:
    """A `Model` and a `Copier`, once its followers have joined it."""

    def __init__(self, config: EngineConfig, degree: int, cores: CoreShare, buffers: Sequence[KVBuffer]) -> None:
        shards = [shard_config(config, rank, degree) for rank in range(degree)]
        self._heads, self._block_size = [held_kv_heads(shard) for shard in shards], config.layout.block_size
        self._own, self._collective = load_shard(shards[0], cores)
        self._copier = KVCopier(buffers, self._own.kv)
        self._followers: Followers | None = None

    @property
    def followers(self) -> Followers:
        assert self._followers, "the TP group has not formed"
        return self._followers

    @property
    def kv(self) -> KVPool:
        return _TPPool(self._own.kv, self)

    @property
    def progress(self) -> int:
        return self._own.progress  # it waits for the slowest rank twice a layer

    def form(self, followers: Followers, folder: Path | None) -> None:
        """Join the followers in one collective. The ranks meet in a private folder inside `folder`."""
        self._followers, self._meeting_place = followers, TemporaryDirectory(prefix="tp-", dir=folder)
        rendezvous = str(Path(self._meeting_place.name, "rendezvous"))
        followers.tell(Join(rendezvous))
        self._collective.join(rendezvous)

    def step(self, batch: Batch, tasks: Sequence[LogitTask]) -> list[Token | RequestError]:
        self.followers.tell(Forward.of(batch, self._block_size))
        return self._own.step(batch, tasks)

    def forward(self, batch: Batch) -> Floats:
        self.followers.tell(Forward.of(batch, self._block_size))
        return self._own.forward(batch)

    def accept(self, counts: Ints) -> None:
        self.followers.tell(Accept(counts.tobytes()))
        cast(RecurrentModel, self._own).accept(counts)

    def drop_adapters(self, adapter_ids: Collection[str]) -> None:
        self.followers.tell(DropAdapters(list(adapter_ids)))
        cast(AdaptableModel, self._own).drop_adapters(adapter_ids)

    def copy_chunks(self, tier: int, traffic: Traffic, slots: dict[Chunk, Ints]) -> list[Failure | None]:
        """Have each rank copy its own chunks. A chunk has loaded only if every rank that holds its heads has it."""
        shares: list[dict[Chunk, Ints]] = [{} for _ in self._heads]
        for chunk in slots:
            holders = [rank for rank, heads in enumerate(self._heads) if chunk.heads[0] in heads]
            for rank in holders if traffic == "load" else holders[:1]:
                shares[rank][chunk] = slots[chunk]
        own, *others = shares
        asked = [(s, self.followers.copy_chunks(rank, tier, traffic, s)) for rank, s in enumerate(others, 1) if s]
        results = [(own, self._copier.copy_chunks(tier, traffic, own))] if own else []
        results += [(share, answer.result()) for share, answer in asked]
        failed = {c: failure for share, each in results for c, failure in zip(share, each, strict=True) if failure}
        return [failed.get(chunk) for chunk in slots]

    def close(self) -> None:
        self._collective.close()
        self._own.close()
        if self._followers:
            self._followers.close()
            self._meeting_place.cleanup()


class _TPPool:
    """Rank 0's KV pool, wrapped so that the other ranks repeat each copy of a block."""

    def __init__(self, own: KVPool, tp_group: TPModel) -> None:
        self._own, self._tp_group = own, tp_group
        self.read, self.write, self.discard = own.read, own.write, own.discard

    def copy_block(self, source: int, target: int) -> None:
        self._tp_group.followers.tell(CopyBlock(source, target))
        self._own.copy_block(source, target)
