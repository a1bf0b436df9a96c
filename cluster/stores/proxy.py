"""The router reaches a store on another host through this proxy, which goes by way of the supervisor and Ray."""

import asyncio
from collections.abc import Sequence
from typing import Any

import msgspec

from cluster.process.rpc import CallError, ChannelClosedError, RpcChannel
from kv_store.connector import Connector, Consume, Failure, Fill, Item, Stored, StoreError
from kv_store.spec import StoreSpec

SCAN_TIMEOUTS = 10  # vineyardd shows no progress while it lists its objects.
KEYS_PER_TIMEOUT = 1000  # A proxy sees no progress, so a call with many keys gets a longer timeout.


class StoreProxy(Connector):
    """A proxy is made on the event loop, and called from other threads. An unused store looks empty through it."""

    def __init__(self, spec: StoreSpec, index: int, supervisor: RpcChannel) -> None:
        super().__init__(spec)
        self._index, self._supervisor, self._loop = index, supervisor, asyncio.get_running_loop()

    def put(self, items: Sequence[Item], fill: Fill, ttl_s: float) -> list[Failure | None]:
        raise StoreError("only the workers on its host can write to it")

    def get(self, items: Sequence[Item], consume: Consume, ttl_s: float) -> list[Failure | None]:
        raise StoreError("only the workers on its host can read from it")

    def touch(self, keys: Sequence[bytes], ttl_s: float) -> list[bool]:
        return self._call("touch", [keys, ttl_s], 1 + len(keys) // KEYS_PER_TIMEOUT) or [False] * len(keys)

    def delete(self, keys: Sequence[bytes]) -> None:
        self._call("delete", [keys], 1 + len(keys) // KEYS_PER_TIMEOUT)

    def scan(self) -> list[Stored]:
        return msgspec.convert(self._call("scan", [], SCAN_TIMEOUTS) or [], list[Stored])

    def ping(self) -> None:
        self._call("ping", [], 1)

    def close(self) -> None:
        """Do nothing: the router owns the channel, and the actor owns the connection to the store."""

    def _call(self, method: str, arguments: list[object], timeouts: int) -> Any:
        timeout_s = timeouts * self.spec.timeout_s
        call = self._supervisor.call("store", self._index, method, arguments, timeout_s)
        reply = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return reply.result(timeout_s)
        except CallError as error:
            raise StoreError(str(error)) from None
        except (TimeoutError, ChannelClosedError):
            reply.cancel()
            raise StoreError(f"its host did not answer within {timeout_s:g} s") from None
