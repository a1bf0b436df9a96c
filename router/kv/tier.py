"""One store as the router sees it: its ledger, the deletes that the ledger orders, and a circuit breaker."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from kv_store.buffer import PAUSE_S
from kv_store.chunk_format import stored_bytes
from kv_store.connector import Connector, Failure, StoreError
from kv_store.keys import Chunk
from kv_store.ledger import Claim, Ledger
from llm_engine.spec.layout import CHUNK_TOKENS

logger = logging.getLogger("clusterctl.router")
T = TypeVar("T")
CHECK_INTERVAL_S = 0.5
REFUSAL_PAUSE_S = 2.0
SLOW_PINGS = 3


class Tier:
    def __init__(self, index: int, connector: Connector, caching: bool, on_change: Callable[[], None]) -> None:
        self.index, self.spec, self.caching = index, connector.spec, caching
        self.ledger = Ledger(self.spec.capacity_bytes)
        self.fault: str | None = None  # while set, the breaker is open and no request uses this tier
        self.hit_tokens = 0
        self.deleting: set[bytes] = set()
        self._connector, self._on_change = connector, on_change
        self._threads = ThreadPoolExecutor(4, "store")
        self._deleter = asyncio.Lock()
        self._untidy = asyncio.Event()
        self._open_until = 0.0
        self._ledger_stale = True
        self._adopted = False
        self._slow_pings = 0

    def claim(self, chunk: Chunk) -> Claim:
        whole = chunk.roi.end - chunk.roi.start == CHUNK_TOKENS
        return Claim(chunk.key, stored_bytes(chunk.payload_bytes), keep=self.caching and whole)

    def on_put(self, chunk: Chunk, failure: Failure | None, awaited: bool) -> None:
        if not failure and awaited:
            self.ledger.confirm(self.claim(chunk))
        elif not failure:
            self.ledger.disown(chunk.key)
        elif failure.kind == "refused":
            # The store is smaller than the ledger believes, or others have filled it.
            if not self.fault:
                self.ledger.shed(max(self.ledger.cached_bytes // 4, stored_bytes(chunk.payload_bytes)))
            self._state(failure.detail, REFUSAL_PAUSE_S, intact=True)
        elif failure.kind == "unavailable":
            self._state(failure.detail, PAUSE_S)
        self.tidy_soon()

    def on_get(self, chunk: Chunk, failure: Failure | None) -> None:
        if failure and failure.kind == "unavailable":
            self._state(failure.detail, PAUSE_S)
        elif failure:
            self.ledger.forget(chunk.key)
            self._ledger_stale |= self.spec.owned and failure.kind == "missing"  # it may have restarted unnoticed
            self.tidy_soon()

    async def look_up(self, chunks: list[Chunk]) -> None:
        """Bring the ledger in step with a store that others share, for these chunks, and renew them."""
        keys = [chunk.key for chunk in chunks]
        with suppress(StoreError):
            async with self._deleter:  # a chunk that is being deleted must not be taken for present
                if self.fault:
                    return
                known = [self.ledger.has(key) for key in keys]
                present = await self._call(lambda: self._connector.touch(keys, self.spec.ttl_s))
            for chunk, was_known, is_present in reversed(list(zip(chunks, known, present, strict=True))):
                if is_present and not was_known:
                    self.ledger.confirm(self.claim(chunk))
                elif was_known and not is_present:
                    self.ledger.forget(chunk.key)

    def tidy_soon(self) -> None:
        self._untidy.set()

    async def tidy(self) -> None:
        """Carry out the ledger's deletes. A put that follows has its room, and cannot be undone by them."""
        async with self._deleter:
            if not self.fault and (keys := self.ledger.take_deletes()):
                await self._delete(keys)

    async def wipe(self) -> None:
        """Delete the whole namespace, but for what a request is using. Raises StoreError."""
        async with self._deleter:
            self.ledger.adopt(await self._call(self._connector.scan))
            self.ledger.clear()
            if not await self._delete(self.ledger.take_deletes()):
                raise StoreError(self.fault)

    async def check(self) -> None:
        """Ping the store. Close the breaker once it answers in good time and the ledger is in step with it."""
        loop = asyncio.get_running_loop()
        self.ledger.expire(start := loop.time())
        with suppress(StoreError):
            await self._call(self._connector.ping)
            self._slow_pings = self._slow_pings + 1 if loop.time() - start > self.spec.timeout_s / 4 else 0
            if self._slow_pings >= SLOW_PINGS:
                self._state(f"a ping takes {loop.time() - start:.1f} s")
            elif loop.time() >= self._open_until:
                await self._recover()
        self.tidy_soon()

    async def maintain(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_tidy())
            while True:
                await asyncio.sleep(CHECK_INTERVAL_S)
                await self.check()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._connector.close()

    async def _keep_tidy(self) -> None:
        while True:
            await self._untidy.wait()
            self._untidy.clear()
            await self.tidy()

    async def _recover(self) -> None:
        if self._ledger_stale:
            async with self._deleter:
                found = await self._call(self._connector.scan)
                # What others have written since the start is not ours to delete; nor is their cache, if we keep none.
                adopt_all = self.spec.owned or (self.caching and not self._adopted)
                self.ledger.adopt([chunk for chunk in found if adopt_all or self.ledger.has(chunk.key)])
                if self.spec.owned and not self.caching:
                    self.ledger.clear()
                self._ledger_stale, self._adopted = False, True
        if self.fault:
            logger.info("the %s store is in use again", self.spec.kind)
            self.fault = None
            self._on_change()

    async def _delete(self, keys: list[bytes]) -> bool:
        self.deleting = set(keys)
        try:
            await self._call(lambda: self._connector.delete(keys))
        except StoreError:
            for key in keys:
                self.ledger.forget(key)  # to be deleted once the store is back
            return False
        finally:
            self.deleting = set()
        return True

    async def _call(self, call: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, call)
        except StoreError as error:
            self._state(str(error))
            raise

    def _state(self, cause: str, pause_s: float = 0.0, intact: bool = False) -> None:
        """Open the breaker for at least `pause_s`. A store that is `intact` still has what the ledger lists."""
        if not self.fault:
            logger.warning("the %s store is not used for now, and requests recompute: %s", self.spec.kind, cause)
        self.fault, self._ledger_stale = cause, self._ledger_stale or not intact
        self._open_until = max(self._open_until, asyncio.get_running_loop().time() + pause_s)
        self._on_change()
