"""The connector for Valkey and Redis, which keeps each value as a string with an expiry."""

import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from valkey import exceptions

from kv_store.connector import Connector, Consume, Failure, Fill, Item, Stored
from kv_store.connectors.batching import ScratchBuffer, by_count, by_size
from kv_store.connectors.failures import MISSING, UNREADABLE, unavailable, wrong_size
from kv_store.connectors.valkey.connection import Command, ValueTooLargeError
from kv_store.connectors.valkey.topology import CLIENT_ERRORS, TOPOLOGIES
from kv_store.connectors.valkey.url import Address, ValkeyUrl
from kv_store.spec import StoreSpec

# This is the least that proto-max-bulk-len can be, so a value that breaks that limit is alone in its batch.
_BATCH_BYTES = 1 << 20
_PING_KEY_TRIES = 1000


class ValkeyConnector(Connector):
    def __init__(self, spec: StoreSpec) -> None:
        super().__init__(spec)
        url = ValkeyUrl(spec)
        self._topology = TOPOLOGIES[url.mode](url)
        self._prefix = f"{spec.namespace}:v1:".encode()
        self._scratch = ScratchBuffer()

    def put(self, items: Sequence[Item], fill: Fill, ttl_s: float) -> list[Failure | None]:
        failures: list[Failure | None] = [UNREADABLE] * len(items)
        for batch in by_size(items, _BATCH_BYTES):
            commands: dict[int, Command] = {
                index: ("SET", self._name(items[index].key), view, "PX", _milliseconds(ttl_s))
                for index, view in self._scratch.views(batch).items()
                if fill(index, view)
            }
            try:
                with self._reporting_errors():
                    outcomes = [_set_failure(reply) for reply in self._topology.run(list(commands.values()))]
            except ValueTooLargeError:
                detail = f"a chunk of {items[min(batch)].size_bytes:,} bytes exceeds Valkey's proto-max-bulk-len"
                outcomes = [Failure("refused", detail)] * len(commands)
            for index, outcome in zip(commands, outcomes, strict=True):
                failures[index] = outcome
        return failures

    def get(self, items: Sequence[Item], consume: Consume, ttl_s: float) -> list[Failure | None]:
        failures: list[Failure | None] = []
        for batch in by_size(items, _BATCH_BYTES):
            views = self._scratch.views(batch)
            commands = [("GETEX", self._name(item.key), "PX", _milliseconds(ttl_s)) for item in batch.values()]
            with self._reporting_errors():
                failures += map(_get_failure, self._topology.run(commands, list(views.values())), batch.values())
            for index, view in views.items():
                if failures[index] is None:
                    consume(index, view)
        return failures

    def touch(self, keys: Sequence[bytes], ttl_s: float) -> list[bool]:
        replies = self._run([("PEXPIRE", self._name(key), _milliseconds(ttl_s)) for key in reversed(keys)])
        return [reply == 1 for reply in reversed(replies)]

    def delete(self, keys: Sequence[bytes]) -> None:
        # A Cluster refuses a command whose keys lie in several hash slots, so each key has a command of its own.
        self._run([("DEL", self._name(key)) for key in keys])

    def scan(self) -> list[Stored]:
        with self._reporting_errors():
            found = {chunk.key: chunk for primary in self._topology.primaries() for chunk in self._scan_on(primary)}
        return list(found.values())  # SCAN may have named a key twice.

    def ping(self) -> None:
        """Send each primary a write that stores nothing. PING also succeeds on a replica, and for a read-only user."""
        with self._reporting_errors():
            for reply in self._topology.run([("SET", name, "", "PX", 1, "XX") for name in self._ping_names()]):
                _set_failure(reply)  # A full server is usable: it serves hits, and the ledger can make room in it.

    def memory_limit_bytes(self) -> int | None:
        """Return the lowest `maxmemory` times the number of primaries, since keys spread evenly over them."""
        with self._reporting_errors():
            replies = [self._topology.run_on(each, [("INFO", "memory")])[0] for each in self._topology.primaries()]
        limits = [limit for reply in replies if (limit := _maxmemory(reply))]
        return min(limits) * len(replies) if limits else None

    def close(self) -> None:
        self._topology.close()

    def _name(self, key: bytes) -> bytes:
        return self._prefix + key.hex().encode()

    def _ping_names(self) -> list[bytes]:
        """Return the name of an absent key on each primary."""
        names: dict[Address, bytes] = {}
        primaries = self._topology.primaries()
        for number in range(_PING_KEY_TRIES):
            name = self._prefix + b"ping-%d" % number
            names.setdefault(self._topology.primary_of(name), name)
            if len(names) >= len(primaries):
                break
        return list(names.values())

    def _scan_on(self, primary: Address) -> Iterator[Stored]:
        pattern = self._prefix + b"[0-9a-f]" * 64
        cursor = None
        while cursor != b"0":
            scan = ("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000, "TYPE", "string")
            cursor, names = _checked(self._topology.run_on(primary, [scan])[0])
            replies = self._run([(command, name) for name in names for command in ("STRLEN", "PTTL")])
            for name, size_bytes, ttl_ms in zip(names, replies[::2], replies[1::2], strict=True):
                if size_bytes:
                    last_use = time.time() + ttl_ms / 1000 - self.spec.ttl_s
                    yield Stored(bytes.fromhex(name[-64:].decode()), size_bytes, last_use)

    def _run(self, commands: Sequence[Command]) -> list[Any]:
        """Run small commands, none of which may fail."""
        with self._reporting_errors():
            return [_checked(reply) for batch in by_count(commands) for reply in self._topology.run(batch)]

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """Turn the client's errors into StoreError. The next call then connects, and finds the primaries, anew."""
        try:
            yield
        except CLIENT_ERRORS as error:
            self._topology.reset()
            cause = _cause_of(error)
            raise unavailable(self.spec, cause) from cause


def _cause_of(error: Exception) -> BaseException:
    """Return the system's own error, where valkey-py has wrapped one in a message of its own."""
    if isinstance(error, exceptions.ResponseError):
        return ValueError(f"the server answered {str(error)!r}")
    wrapped = None if error.__suppress_context__ else error.__context__
    return wrapped if isinstance(wrapped, OSError) else error


def _checked(reply: Any) -> Any:
    if isinstance(reply, exceptions.ResponseError):
        raise reply
    return reply


def _maxmemory(info: Any) -> int:
    """Read a reply to INFO, which is an error for a user who may not ask. 0 stands for no limit."""
    found = re.search(rb"^maxmemory:(\d+)", info, re.MULTILINE) if isinstance(info, bytes) else None
    return int(found[1]) if found else 0


def _milliseconds(ttl_s: float) -> int:
    return math.ceil(ttl_s * 1000)


def _set_failure(reply: Any) -> Failure | None:
    if isinstance(reply, exceptions.OutOfMemoryError):
        return Failure("refused", "Valkey has reached its maxmemory")
    _checked(reply)
    return None


def _get_failure(reply: Any, item: Item) -> Failure | None:
    if reply is None:
        return MISSING
    if isinstance(reply, exceptions.ResponseError) and str(reply).startswith("WRONGTYPE"):
        return Failure("damaged", "the key does not hold a string")
    return None if isinstance(_checked(reply), memoryview) else wrong_size(len(reply), item)
