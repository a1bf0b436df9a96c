"""Get the embeddings of an image to a worker that has asked for them: from a store, or else from an encoder.

A worker asks only for what its KV does not cover, whether it prefills, resumes or recomputes. So an image costs
nothing once its KV is cached, and nothing has to follow a request that moves.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary

from kv_store.keys import Chunk, image_chunk
from llm_engine.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.spec.images import PromptImage
from llm_engine.spec.request import EngineRequest
from router.dispatch.kv.tier import Tier
from router.dispatch.placement.selection import best_encoders
from router.dispatch.suspects import DeathRecord
from router.dispatch.worker import AttachedWorker, RemoteRequest, RemoteRequestEnded
from router.dispatch.worker_registry import WorkerRegistry
from router.stats.meters import Meters
from worker_link import messages as m

RETRY_S = 0.1
"""An image that waits for an encoder looks again this often, since workers come and go, and their streams end."""


@dataclass(eq=False)
class ImageOrder:
    """One image that one worker waits for. It is the owner of its leases."""

    request: EngineRequest
    image: PromptImage
    target: RemoteRequest
    deadline_s: float
    deaths: DeathRecord
    fetch_file: Callable[[bytes], Awaitable[bytes]]  # from the frontend, by the digest
    on_encoded: Callable[[AttachedWorker], None]


class ImageSupply:
    """One deployment's encoding. A worker encodes one image at a time, and the tenants take turns."""

    def __init__(
        self,
        config: EngineConfig,
        registry: WorkerRegistry,
        tiers: Sequence[Tier],
        meters: Meters,
        on_room: Callable[[], None],
    ) -> None:
        self._config, self._registry, self._tiers = config, registry, tiers
        self._meters, self._on_room = meters, on_room
        self._by_key: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._by_tenant: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._line, self._encoder_freed = asyncio.Lock(), asyncio.Event()
        self._encoding: set[AttachedWorker] = set()

    async def deliver(self, order: ImageOrder) -> None:
        """Raise RequestError if the image cannot be encoded, and RemoteRequestEnded if the worker no longer waits."""
        assert self._config.vision
        chunk, target = image_chunk(self._config.vision, order.request, order.image), order.target
        try:
            # A second request with this image waits here, and then finds it in a store.
            async with self._by_key.setdefault(chunk.key, asyncio.Lock()):
                await self._look_up(chunk)
                embeddings = b"" if self._lease_stored(order, chunk) else await self._encode(order, chunk)
            while not embeddings and (stored := self._lease_stored(order, chunk)):
                if await self._load(order, stored):
                    return
            embeddings = embeddings or await self._encode(order, chunk, sends_back=True)
            target.send(m.LoadImage(target.id, order.image.digest, embeddings))
        finally:
            for tier in self._tiers:
                tier.ledger.release(order)
                tier.tidy_soon()
            self._on_room()

    async def _look_up(self, chunk: Chunk) -> None:
        """Learn whether another cluster has put the embeddings into a store that it shares."""
        for tier in self._tiers:
            if self._config.prefix_cache and tier.caching and not (tier.spec.owned or tier.fault):
                await tier.look_up([chunk])

    def _lease_stored(self, order: ImageOrder, chunk: Chunk) -> m.Transfer | None:
        for tier in self._reached_by(order.target.worker):
            if tier.ledger.has(chunk.key) and self._lease(order, tier, chunk):
                return m.Transfer(tier.index, chunk, urgent=False)
        return None

    async def _load(self, order: ImageOrder, stored: m.Transfer) -> bool:
        """Have the worker load the embeddings, and return whether it could. If not, the tier has heard of that."""
        target, digest = order.target, order.image.digest
        target.send(m.LoadImage(target.id, digest, stored))
        await target.until(lambda: digest in target.loaded_images)
        return target.loaded_images.pop(digest)

    async def _encode(self, order: ImageOrder, chunk: Chunk, sends_back: bool = False) -> bytes:
        """Have the image encoded into the stores. Return the embeddings, unless the target can load them."""
        file = await order.fetch_file(order.image.digest)
        while True:
            if error := order.deaths.error():
                raise error
            async with self._encoder(order.request.tenant) as remote:
                if order.target.closed:
                    raise RemoteRequestEnded(order.target.worker)
                try:
                    return await self._encode_on(remote, order, chunk, file, sends_back)
                except RemoteRequestEnded:
                    pass  # Another worker gets the image.
                finally:
                    if remote.worker.lost and remote.working:
                        order.deaths.note_encoder(remote.worker)

    async def _encode_on(
        self, remote: RemoteRequest, order: ImageOrder, chunk: Chunk, file: bytes, sends_back: bool
    ) -> bytes:
        publish = []
        for tier in self._reached_by(remote.worker):
            if not tier.ledger.has(chunk.key) and self._lease(order, tier, chunk):
                await tier.wait_for_deletes([*tier.start_deletes(), chunk.key])
                publish.append(m.Transfer(tier.index, chunk, urgent=False))
        sends_back |= all(each.tier in order.target.worker.unreachable for each in publish)
        remote.send(m.Encode(remote.id, order.image, file, publish, sends_back))
        remote.working = True
        clock = asyncio.get_running_loop().time
        sent_at_s = clock()
        await remote.until(lambda: remote.encoded)
        assert remote.encoded
        if isinstance(remote.encoded, m.Failed):
            raise RequestError(remote.encoded.code, remote.encoded.message)
        self._meters.images_encoded += 1
        self._meters.image_encode_s += clock() - sent_at_s
        order.on_encoded(remote.worker)
        return remote.encoded.embeddings

    @asynccontextmanager
    async def _encoder(self, tenant: str) -> AsyncIterator[RemoteRequest]:
        """Wait in line for one of the workers that are best placed to encode. A tenant has one place in that line."""
        async with self._by_tenant.setdefault(tenant, asyncio.Lock()), self._line:
            while not (free := self._free_encoders()):
                self._encoder_freed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(RETRY_S):
                        await self._encoder_freed.wait()
        remote = RemoteRequest(free[0], lambda *_: None, self._on_room)
        self._encoding.add(remote.worker)
        try:
            yield remote
        finally:
            remote.close()
            self._encoding.remove(remote.worker)
            self._encoder_freed.set()

    def _free_encoders(self) -> list[AttachedWorker]:
        """If all the workers are being drained, they still encode, since their requests finish where they are."""
        workers = self._registry.ready or list(self._registry.workers.values())
        return [worker for worker in best_encoders(workers) if worker not in self._encoding]

    def _lease(self, order: ImageOrder, tier: Tier, chunk: Chunk) -> bool:
        tier.tidy_soon()
        return tier.ledger.lease(order, [tier.claim(chunk, self._config.prefix_cache)], order.deadline_s)

    def _reached_by(self, worker: AttachedWorker) -> list[Tier]:
        return [tier for tier in self._tiers if not tier.fault and tier.index not in worker.unreachable]
