"""The router's way to a store on another host, through the supervisor and Ray."""

import asyncio
from collections.abc import Sequence
from typing import Any

from kv_store.connector import Connector, Consume, Failure, Fill, Item, Stored, StoreError
from kv_store.spec import StoreSpec
from worker_link.rpc import CallError, ChannelClosedError, Result, RpcCall, RpcChannel

SCAN_TIMEOUTS = 10  # vineyardd shows no progress while it lists its objects.
KEYS_PER_TIMEOUT = 1000  # A proxy sees no progress, so a call with many keys gets a longer timeout.


class StoreCall(RpcCall[Result], frozen=True):
    """One call of a connector, on its way to the store's host."""

    tier: int
    timeout_s: float

    def run(self, connector: Connector | None) -> Result:
        """Make the call. A store that is unused has no connector, and looks empty."""
        raise NotImplementedError


class TouchKeys(StoreCall[list[bool]], frozen=True):
    keys: list[bytes]
    ttl_s: float

    def run(self, connector: Connector | None) -> list[bool]:
        return connector.touch(self.keys, self.ttl_s) if connector else [False] * len(self.keys)


class DeleteKeys(StoreCall[None], frozen=True):
    keys: list[bytes]

    def run(self, connector: Connector | None) -> None:
        if connector:
            connector.delete(self.keys)


class ScanStore(StoreCall[list[Stored]], frozen=True):
    def run(self, connector: Connector | None) -> list[Stored]:
        return connector.scan() if connector else []


class PingStore(StoreCall[None], frozen=True):
    def run(self, connector: Connector | None) -> None:
        if connector:
            connector.ping()


STORE_CALLS: list[type[StoreCall[Any]]] = [TouchKeys, DeleteKeys, ScanStore, PingStore]


class StoreProxy(Connector):
    """A connector that is made on the event loop, and called from other threads."""

    def __init__(self, spec: StoreSpec, index: int, supervisor: RpcChannel) -> None:
        super().__init__(spec)
        self._index, self._supervisor, self._loop = index, supervisor, asyncio.get_running_loop()

    def put(self, items: Sequence[Item], fill: Fill, ttl_s: float) -> list[Failure | None]:
        raise StoreError("only the workers on its host can write to it")

    def get(self, items: Sequence[Item], consume: Consume, ttl_s: float) -> list[Failure | None]:
        raise StoreError("only the workers on its host can read from it")

    def touch(self, keys: Sequence[bytes], ttl_s: float) -> list[bool]:
        return self._call(TouchKeys(self._index, self._timeout_s(keys), list(keys), ttl_s))

    def delete(self, keys: Sequence[bytes]) -> None:
        self._call(DeleteKeys(self._index, self._timeout_s(keys), list(keys)))

    def scan(self) -> list[Stored]:
        return self._call(ScanStore(self._index, SCAN_TIMEOUTS * self.spec.timeout_s))

    def ping(self) -> None:
        self._call(PingStore(self._index, self.spec.timeout_s))

    def close(self) -> None:
        """Do nothing: the router owns the channel, and the actor owns the connection to the store."""

    def _timeout_s(self, keys: Sequence[bytes]) -> float:
        return (1 + len(keys) // KEYS_PER_TIMEOUT) * self.spec.timeout_s

    def _call(self, call: StoreCall[Result]) -> Result:
        reply = asyncio.run_coroutine_threadsafe(self._supervisor.call(call), self._loop)
        try:
            return reply.result(call.timeout_s)
        except CallError as error:
            raise StoreError(str(error)) from None
        except (TimeoutError, ChannelClosedError):
            reply.cancel()
            raise StoreError(f"its host did not answer within {call.timeout_s:g} s") from None
