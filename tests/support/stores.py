"""Real store servers for tests, and ways to harm them.

with running_store("valkey") as store:  # "vineyard", "valkey" or "file"
    store.spec                          # for workers and the dispatcher
    store.kill(); store.start()         # a restart, which empties a server
    with store.hung(): ...
    store.damage(key)
"""

import fcntl
import os
import secrets
import shutil
import signal
import socket
import tempfile
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import valkey

from cluster.stores.processes import Launch, find_vineyardd, valkey_launch, vineyard_launch
from cluster.stores.servers import Store
from kv_store import Item, StoreSpec
from kv_store.connectors.vineyard_ipc import VineyardConnection, request
from kv_store.factory import open_connector

KINDS = ("vineyard", "valkey", "file")


def require(kind):
    """Skips the test if the store's server is not installed. CI must have Valkey."""
    if kind == "vineyard" and find_vineyardd() is None:
        pytest.skip("Vineyard has no wheel for this Python")
    if kind == "valkey" and shutil.which("valkey-server") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("valkey-server is not on PATH")


def free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


class RunningStore(Store):
    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        self._keeper.server.wait()

    @contextmanager
    def hung(self):
        """A server is stopped. A folder has its lock held, which hangs all but reads."""
        if self.spec.kind == "file":
            with (self._folder / f"{self.spec.namespace}.v1" / "usage").open() as usage:
                fcntl.flock(usage, fcntl.LOCK_EX)
                yield
            return
        server = psutil.Process(self.pid)
        server.suspend()
        os.waitpid(self.pid, os.WUNTRACED)
        try:
            yield
        finally:
            server.resume()

    def connector(self, **changes):
        return closing(open_connector(replace(self.spec, **changes)))

    def scan(self):
        with self.connector(timeout_s=30) as connector:
            return connector.scan()

    def delete(self, keys):
        with self.connector(timeout_s=30) as connector:
            connector.delete(keys)

    def damage(self, key):
        """Flips one bit in the value's last byte."""
        (item,) = [Item(key, stored.size_bytes) for stored in self.scan() if stored.key == key]
        value = bytearray()

        def fill(_, view):
            view[:] = value
            return True

        with self.connector(timeout_s=30) as connector:
            assert connector.get([item], lambda _, view: value.extend(view), self.spec.ttl_s) == [None]
            value[-1] ^= 1
            connector.delete([key])
            assert connector.put([item], fill, self.spec.ttl_s) == [None]


@contextmanager
def running_store(kind, capacity_bytes=64 << 20, settings=(), **spec_fields):
    """`settings` are more lines for Valkey's configuration, or more flags for vineyardd. They win."""
    require(kind)
    folder = Path(tempfile.mkdtemp(prefix="store-", dir="/tmp"))
    path = folder if kind == "file" else folder / "socket"
    password = secrets.token_hex(8) if kind == "valkey" else None
    # The product's timeout is too short for a loaded test machine.
    defaults = {"url": f"{kind}://{path}", "password": password, "timeout_s": 20.0}
    spec = StoreSpec(capacity_bytes=capacity_bytes, **defaults | spec_fields)
    launch = None
    if kind == "valkey":
        launch = valkey_launch(spec, path)
        launch = Launch(launch.arguments, launch.settings + "".join(f"{line}\n" for line in settings))
    elif kind == "vineyard":
        launch = Launch((*vineyard_launch(spec, path).arguments, *settings))
    store = RunningStore(spec, folder, launch)
    try:
        store.start()
        yield store
    finally:
        store.stop()


def valkey_client(store):
    return valkey.Valkey(unix_socket_path=store.spec.url.removeprefix("valkey://"), password=store.spec.password)


def vineyard_used_bytes(store):
    with closing(VineyardConnection(store.spec.url.removeprefix("vineyard://"), 30)) as server:
        return server.call([request("instance_status")])[0]["meta"]["memory_usage"]
