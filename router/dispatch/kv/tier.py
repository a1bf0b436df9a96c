"""A tier: one store as the router sees it: its ledger, the deletes that the ledger orders, and a circuit breaker.

No lock is held over a store call, so a slow call delays only those who need its result. Instead, a call that reads
the store's contents ignores what it learns about chunks that were written or deleted while it ran.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from kv_store.buffer import PAUSE_S
from kv_store.chunk_format import stored_bytes
from kv_store.connector import Connector, Failure, Stored, StoreError
from kv_store.keys import Chunk
from kv_store.ledger import Claim, Ledger
from router.dispatch.kv.speed import TransferSpeed
from router.stats.status import StoreStatus

logger = logging.getLogger("clusterctl.router")
T = TypeVar("T")
CHECK_INTERVAL_S = 0.5
PIN_RENEWAL_INTERVAL_S = 5.0
REFUSAL_PAUSE_S = 2.0
SLOW_PINGS = 3
MAX_STORE_CALLS = 32

Changes = dict[bytes, int | None]  # It maps a key to the size that was written, or to None if it was deleted.


class Tier:
    def __init__(self, index: int, connector: Connector, caching: bool, on_change: Callable[[], None]) -> None:
        self.index, self.spec, self.caching = index, connector.spec, caching
        self.ledger = Ledger(self.spec.capacity_bytes)
        self.fault: str | None = None  # While this is set, the breaker is open and no request uses this tier.
        self.publish_speed, self.load_speed = TransferSpeed(), TransferSpeed()
        self._connector, self._on_change = connector, on_change
        self._threads = ThreadPoolExecutor(MAX_STORE_CALLS, "store")
        self._deletes: dict[asyncio.Task[bool], set[bytes]] = {}  # These are under way, each with its keys.
        self._changes_by_reader: dict[object, Changes] = {}
        self._untidy = asyncio.Event()
        self._open_until = 0.0
        self._ledger_stale = True
        self._adopted = False
        self._slow_pings = 0

    @property
    def deleting(self) -> set[bytes]:
        """The keys that are being deleted. A put of one could be undone."""
        return set().union(*self._deletes.values())

    def status(self, hit_tokens: int, prompt_tokens: int) -> StoreStatus:
        ledger = self.ledger
        sizes = ledger.capacity_bytes, ledger.leased_bytes, ledger.cached_bytes, ledger.pinned_bytes
        state = "degraded" if self.fault else "ready"
        return StoreStatus(self.spec.kind, state, self.fault, *sizes, hit_tokens, hit_tokens / max(1, prompt_tokens))

    def claim(self, chunk: Chunk, keep: bool = True) -> Claim:
        """Return a claim to a chunk's room. Without `keep`, its model has no prefix cache."""
        return Claim(chunk.key, stored_bytes(chunk.payload_bytes), keep=keep and self.caching and chunk.roi.on_grid)

    def on_put(self, chunk: Chunk, failure: Failure | None, awaited: bool, keep: bool = True) -> None:
        if not failure and awaited:
            self.ledger.confirm(claim := self.claim(chunk, keep))
            self._note_changes({claim.key: claim.size_bytes})
        elif not failure:
            self.ledger.disown(chunk.key)
        elif failure.kind == "refused":
            # The store is smaller than the ledger believes, or others have filled it.
            if not self.fault:
                self.ledger.shed(max(self.ledger.cached_bytes // 4, stored_bytes(chunk.payload_bytes)))
            self._open_breaker(failure.detail, REFUSAL_PAUSE_S, intact=True)
        elif failure.kind == "unavailable":
            self._open_breaker(failure.detail, PAUSE_S)
        self.tidy_soon()

    def on_get(self, chunk: Chunk, failure: Failure | None) -> None:
        if failure and failure.kind == "unavailable":
            self._open_breaker(failure.detail, PAUSE_S)
        elif failure:
            self.ledger.forget(chunk.key)
            self._ledger_stale |= self.spec.owned and failure.kind == "missing"  # It may have restarted unnoticed.
            self.tidy_soon()

    async def look_up(self, chunks: list[Chunk]) -> None:
        """Renew these chunks, and tell the ledger which of them the store has. Other clusters may share the store."""
        await self._renew([self.claim(chunk) for chunk in chunks])

    def start_deletes(self) -> list[bytes]:
        """Start the deletes that the ledger has ordered, and return their keys."""
        keys = [] if self.fault else self.ledger.take_deletes()
        if keys:
            self._start_delete(keys)
        return keys

    async def wait_for_deletes(self, keys: Iterable[bytes]) -> None:
        """Wait until no delete of these keys is ordered or under way. A put that follows cannot be undone by one."""
        self.start_deletes()
        wanted = set(keys)
        if deletes := [task for task, own in self._deletes.items() if not own.isdisjoint(wanted)]:
            await asyncio.wait(deletes)

    def tidy_soon(self) -> None:
        """Have the ledger's deletes carried out in the background."""
        self._untidy.set()

    async def tidy(self) -> None:
        """Carry out all of the ledger's deletes."""
        self.start_deletes()
        await self.wait_for_deletes(self.deleting)

    async def wipe(self) -> None:
        """Delete the whole namespace, except what a request is using. Raise StoreError if that fails."""
        self.ledger.adopt(await self._scan())
        self.ledger.clear()
        self._start_delete(self.ledger.take_deletes())
        finished, _ = await asyncio.wait(list(self._deletes))
        if not all(task.result() for task in finished):
            raise StoreError(self.fault)

    async def check(self) -> None:
        """Ping the store. Close the breaker once it answers in good time and the ledger is in step with it."""
        loop = asyncio.get_running_loop()
        self.ledger.expire(start := loop.time())
        with suppress(StoreError):
            await self._call(self._connector.ping)
            self._slow_pings = self._slow_pings + 1 if loop.time() - start > self.spec.timeout_s / 4 else 0
            if self._slow_pings >= SLOW_PINGS:
                self._open_breaker(f"a ping takes {loop.time() - start:.1f} s")
            elif loop.time() >= self._open_until:
                await self._recover()
        self.tidy_soon()

    async def maintain(self) -> None:
        """Check the store, carry out deletes and renew pins, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_tidy())
            tasks.create_task(self._keep_pins_alive())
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
            await self.wait_for_deletes(self.start_deletes())

    async def _keep_pins_alive(self) -> None:
        # This goes on while the breaker is open: a store that is only full or slow must not let its pins expire.
        while True:
            await asyncio.sleep(min(PIN_RENEWAL_INTERVAL_S, self.spec.ttl_s / 4))
            if pinned := self.ledger.pinned():
                await self._renew(pinned)

    async def _recover(self) -> None:
        if self._ledger_stale:
            found = await self._scan()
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

    async def _renew(self, claims: list[Claim]) -> None:
        keys = [claim.key for claim in claims]
        known = [self.ledger.has(key) for key in keys]
        with suppress(StoreError):
            present, changes = await self._read(lambda: self._connector.touch(keys, self.spec.ttl_s))
            for claim, was_known, is_present in reversed(list(zip(claims, known, present, strict=True))):
                if claim.key in changes or is_present == was_known:
                    continue
                if is_present:
                    self.ledger.confirm(claim)
                else:
                    self.ledger.forget(claim.key)

    async def _scan(self) -> list[Stored]:
        found, changes = await self._read(self._connector.scan)
        written = [Stored(key, size, math.inf) for key, size in changes.items() if size and self.ledger.has(key)]
        return [chunk for chunk in found if chunk.key not in changes] + written

    async def _read(self, call: Callable[[], T]) -> tuple[T, Changes]:
        """Return the call's result, and the chunks about which that result may already be out of date."""
        changes = self._changes_by_reader[reader := object()] = dict.fromkeys(self.deleting)
        try:
            return await self._call(call), changes
        finally:
            del self._changes_by_reader[reader]

    def _note_changes(self, new: Changes) -> None:
        for changes in self._changes_by_reader.values():
            changes.update(new)

    def _start_delete(self, keys: list[bytes]) -> None:
        self._note_changes(dict.fromkeys(keys))
        task = asyncio.create_task(self._delete(keys))
        self._deletes[task] = set(keys)
        task.add_done_callback(self._deletes.pop)

    async def _delete(self, keys: list[bytes]) -> bool:
        try:
            await self._call(lambda: self._connector.delete(keys))
        except StoreError:
            for key in keys:
                self.ledger.forget(key)  # The ledger orders the delete again, for when the store is back.
            return False
        return True

    async def _call(self, call: Callable[[], T]) -> T:
        """Run a connector's call on a thread. Whatever it raises opens the breaker, and becomes a StoreError."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, call)
        except StoreError as error:
            self._open_breaker(str(error))
            raise
        except Exception as error:
            cause = f"the connector raised {type(error).__name__}"  # Its message could hold a password.
            if self.fault != cause:
                logger.exception("the %s connector failed", self.spec.kind)
            self._open_breaker(cause, PAUSE_S)
            raise StoreError(cause) from error

    def _open_breaker(self, cause: str, pause_s: float = 0.0, intact: bool = False) -> None:
        """Open the breaker for at least `pause_s`. A store that is `intact` still has what the ledger lists."""
        if not self.fault:
            logger.warning("the %s store is not used for now, and requests recompute: %s", self.spec.kind, cause)
        self.fault, self._ledger_stale = cause, self._ledger_stale or not intact
        self._open_until = max(self._open_until, asyncio.get_running_loop().time() + pause_s)
        self._on_change()
