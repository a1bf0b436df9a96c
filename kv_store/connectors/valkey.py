"""valkey://, valkeys://, redis:// and rediss://: each value is a string with an expiry."""

import math
import re
import socket
import ssl
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from urllib.parse import unquote, urlsplit

from kv_store.connector import Connector, Consume, Failure, Fill, Item, Stored, StoreError
from kv_store.connectors.batching import MISSING, UNREADABLE, Scratch, by_count, by_size, wrong_size
from kv_store.connectors.patience import Patience
from kv_store.connectors.pool import Pool, connect_unix
from kv_store.connectors.resp import Command, Refusal, RespConnection
from kv_store.spec import StoreSpec

# The least that proto-max-bulk-len can be, so a value that breaks the limit is alone in its batch.
_BATCH_BYTES = 1 << 20


class _TooLargeError(Exception):
    """The server hangs up on a value over its limit."""


class ValkeyConnector(Connector):
    def __init__(self, spec: StoreSpec) -> None:
        super().__init__(spec)
        url = self._url = urlsplit(spec.url)
        self._secure = url.scheme in ("valkeys", "rediss")
        self._ca_file = spec.options(*(["ca"] if self._secure else [])).get("ca")
        if self._ca_file is not None and not self._ca_file.startswith("/"):
            raise ValueError("ca needs the absolute path of a PEM file")
        self._port = url.port or 6379
        if not (re.fullmatch(r"/?[0-9]*", url.path) if url.hostname else url.path.startswith("/") and not self._secure):
            raise ValueError(f"write {url.scheme}://HOST:PORT, with /NUMBER after it to choose a database")
        self._prefix = f"{spec.namespace}:v1:".encode()
        self._pool = Pool(spec, self._connect)
        self._patience, self._scratch = Patience(spec.timeout_s), Scratch()

    def put(self, items: Sequence[Item], fill: Fill, ttl_s: float) -> list[Failure | None]:
        failures: list[Failure | None] = [UNREADABLE] * len(items)
        for batch in by_size(items, _BATCH_BYTES):
            commands = {
                index: ("SET", self._name(items[index].key), view, "PX", _milliseconds(ttl_s))
                for index, view in self._scratch.views(batch).items()
                if fill(index, view)
            }
            try:
                outcomes = self._set(list(commands.values()))
            except _TooLargeError:
                detail = f"a chunk of {items[min(batch)].size_bytes:,} bytes exceeds Valkey's proto-max-bulk-len"
                outcomes = [Failure("refused", detail)] * len(commands)
            for index, outcome in zip(commands, outcomes, strict=True):
                failures[index] = outcome
        return failures

    def get(self, items: Sequence[Item], consume: Consume, ttl_s: float) -> list[Failure | None]:
        failures: list[Failure | None] = []
        with self._pool.borrow() as server:
            for batch in by_size(items, _BATCH_BYTES):
                server.send(("GETEX", self._name(item.key), "PX", _milliseconds(ttl_s)) for item in batch.values())
                for index, view in self._scratch.views(batch).items():
                    reply = server.read(into=view)
                    if reply == len(view):
                        consume(index, view)
                    failures.append(_get_failure(reply, items[index]))
        return failures

    def touch(self, keys: Sequence[bytes], ttl_s: float) -> list[bool]:
        replies = []
        with self._pool.borrow() as server:
            for batch in by_count(keys[::-1]):
                replies += server.call([("PEXPIRE", self._name(key), _milliseconds(ttl_s)) for key in batch])
        return [reply == 1 for reply in reversed(replies)]

    def delete(self, keys: Sequence[bytes]) -> None:
        with self._pool.borrow() as server:
            for batch in by_count(keys):
                server.call([("DEL", *map(self._name, batch))])

    def scan(self) -> list[Stored]:
        found: dict[bytes, Stored] = {}  # SCAN may name a key twice
        pattern, cursor = self._prefix + b"[0-9a-f]" * 64, None
        with self._pool.borrow() as server:
            while cursor != b"0":
                ((cursor, names),) = server.call(
                    [("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000, "TYPE", "string")]
                )
                for batch in by_count(names):
                    replies = server.call([(command, name) for name in batch for command in ("STRLEN", "PTTL")])
                    for name, size_bytes, left_ms in zip(batch, replies[::2], replies[1::2], strict=True):
                        if size_bytes:
                            key = bytes.fromhex(name[-64:].decode())
                            found[key] = Stored(key, size_bytes, time.time() + left_ms / 1000 - self.spec.ttl_s)
        return list(found.values())

    def ping(self) -> None:
        with self._pool.borrow() as server:
            server.call([("PING",)])

    def close(self) -> None:
        self._pool.close()

    def _name(self, key: bytes) -> bytes:
        return self._prefix + key.hex().encode()

    def _set(self, commands: Sequence[Command]) -> list[Failure | None]:
        with self._pool.borrow() as server:
            try:
                server.send(commands)
            except (ConnectionError, ssl.SSLError):
                _set_failure(server.read())  # the server may have said why it hung up
                raise
            return [_set_failure(server.read()) for _ in commands]

    def _connect(self) -> RespConnection:
        server = RespConnection(self._open_socket())
        try:
            self._greet(server)
        except BaseException as error:
            server.close()
            if isinstance(error, ConnectionError) and self._url.hostname and not self._secure:
                raise StoreError(f"{self.spec.url} hung up at once; if it expects TLS, write valkeys://") from error
            raise
        return server

    def _greet(self, server: RespConnection) -> None:
        if self.spec.password:
            user = [unquote(self._url.username)] if self._url.username else []
            server.send([("AUTH", *user, self.spec.password)])
            if isinstance(reply := server.read(), Refusal):
                reason = reply.message.partition(", with args")[0]  # "unknown command" goes on to quote them
                raise StoreError(f"{self.spec.url} refused the password: {reason!r}")
        server.send([("HELLO", 2)])
        reply = server.read()
        if isinstance(reply, Refusal) and reply.message.startswith("NOAUTH"):
            raise StoreError(f"{self.spec.url} needs a password; set $CLUSTERCTL_STORE_PASSWORD")
        if not isinstance(reply, list):
            raise ValueError(f"the server answered {getattr(reply, 'message', reply)!r}")
        facts = dict(zip(reply[::2], reply[1::2], strict=True))
        if (mode := facts.get(b"mode", b"standalone")) != b"standalone":
            raise StoreError(
                f"{self.spec.url} is in {mode.decode()} mode, which is not supported; use a standalone one"
            )
        if facts.get(b"role") == b"replica":
            raise StoreError(f"{self.spec.url} is a replica; use its primary")
        if self._url.hostname and (database := self._url.path.lstrip("/")):
            server.call([("SELECT", database)])

    def _open_socket(self) -> socket.socket:
        if not self._url.hostname:
            return connect_unix(unquote(self._url.path), self.spec.timeout_s)
        (sock,) = self._patience.collect(self._dial())  # looking up a name has no timeout of its own
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._tls.wrap_socket(sock, server_hostname=self._url.hostname) if self._secure else sock

    def _dial(self) -> Iterator[socket.socket]:
        yield socket.create_connection((self._url.hostname, self._port), self.spec.timeout_s)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self._ca_file)
        except OSError as error:
            raise StoreError(f"cannot read certificates from {self._ca_file}: {error.strerror}") from error


def _milliseconds(ttl_s: float) -> int:
    return math.ceil(ttl_s * 1000)


def _set_failure(reply: object) -> Failure | None:
    if not isinstance(reply, Refusal):
        return None
    if "invalid bulk length" in reply.message:
        raise _TooLargeError
    if reply.message.startswith("OOM"):
        return Failure("refused", "Valkey has reached its maxmemory")
    raise ValueError(f"the server answered {reply.message!r}")


def _get_failure(reply: int | Refusal | None, item: Item) -> Failure | None:
    if reply is None:
        return MISSING
    if not isinstance(reply, Refusal):
        return None if reply == item.size_bytes else wrong_size(reply, item)
    if reply.message.startswith("WRONGTYPE"):
        return Failure("damaged", "the key does not hold a string")
    raise ValueError(f"the server answered {reply.message!r}")
