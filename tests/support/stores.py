"""These helpers start real store servers for tests, and inject faults into them.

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
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from cluster.stores.processes import ServerCommand, find_vineyardd, valkey_launch, vineyard_launch
from cluster.stores.servers import Store, plan_stores
from kv_store import Item, StoreError, StoreSpec
from kv_store.connectors.vineyard.ipc import VineyardConnection, request
from kv_store.factory import open_connector
from llm_engine.cache.layout import KVLayout
from llm_engine.cache.spec import KV

KINDS = ("vineyard", "valkey", "file")
with suppress(ImportError):  # The tests of a GPU use a folder store, and run without this package.
    import valkey

PASSWORD = "hunter2"


def require(kind):
    """Skip the test if the store's server is not installed. CI must have Valkey."""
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
        self._reaper.server.wait()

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
        """Flip one bit in the value's last byte."""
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
        launch = ServerCommand(launch.arguments, launch.settings + "".join(f"{line}\n" for line in settings))
    elif kind == "vineyard":
        launch = ServerCommand((*vineyard_launch(spec, path).arguments, *settings))
    store = RunningStore(spec, folder, launch)
    try:
        store.start()
        yield store
    finally:
        store.stop()


def valkey_client(store):
    return valkey.Valkey(unix_socket_path=store.spec.url.removeprefix("valkey://"), password=store.spec.password)


def planned_store(text, password=None):
    """Return the tier that `--store text` gives."""
    config = SimpleNamespace(layout=KVLayout((KV(1, 64),), "float32"), max_model_len=2048)
    return plan_stores([text], 64 << 20, config, Path("/tmp/unused"), password)[0]


def eventually(condition):
    """Wait until the condition holds. A server that is not up yet counts as a no."""
    deadline = time.monotonic() + 90
    while True:
        with suppress(valkey.ValkeyError, StoreError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


class ValkeyNode:
    """A node is one valkey-server on a loopback port, with a client that logs in by PASSWORD."""

    def __init__(self, *settings, sentinel=False, password=PASSWORD):
        require("valkey")
        self.port, self._folder = free_port(), tempfile.TemporaryDirectory(prefix="valkey-")
        self.address = f"127.0.0.1:{self.port}"
        own = [] if sentinel else ['save ""', f"masterauth {PASSWORD}", "repl-diskless-sync-delay 0"]
        lines = ["bind 127.0.0.1", f"port {self.port}", f'requirepass "{password}"', *own, *settings]
        Path(self._folder.name, "conf").write_text("\n".join(lines) + "\n")
        arguments = ["valkey-server", "conf", *["--sentinel"] * sentinel]
        self.process = subprocess.Popen(arguments, cwd=self._folder.name, stdout=subprocess.DEVNULL)
        self.client = valkey.Valkey("127.0.0.1", self.port, password=password, socket_timeout=30)
        self.run = self.client.execute_command

    def __enter__(self):
        eventually(self.client.ping)
        return self

    def __exit__(self, *_):
        self.client.close()
        self.kill()
        self._folder.cleanup()

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def running_sentinels(passwords=("", ""), down_after_ms=30_000):
    """Start a primary, its replica, and a sentinel for each password. The service is called kv."""
    with ExitStack() as stack:
        primary = stack.enter_context(ValkeyNode())
        replica = stack.enter_context(ValkeyNode(f"replicaof 127.0.0.1 {primary.port}"))
        eventually(lambda: replica.client.info("replication")["master_link_status"] == "up")
        settings = [
            f"sentinel monitor kv 127.0.0.1 {primary.port} 1",
            f"sentinel auth-pass kv {PASSWORD}",
            f"sentinel down-after-milliseconds kv {down_after_ms}",
            "sentinel failover-timeout kv 3000",
        ]
        sentinels = [stack.enter_context(ValkeyNode(*settings, sentinel=True, password=own)) for own in passwords]
        for sentinel in sentinels:
            replicas = partial(sentinel.client.sentinel_slaves, "kv")
            eventually(lambda replicas=replicas: [known["master-link-status"] for known in replicas()] == ["ok"])
        url = f"valkey+sentinel://{','.join(sentinel.address for sentinel in sentinels)}/kv"
        spec = StoreSpec(url, 64 << 20, password=PASSWORD, timeout_s=20.0)
        yield SimpleNamespace(spec=spec, primary=primary, replica=replica, sentinels=sentinels)


@contextmanager
def running_valkey_cluster():
    """Start three primaries, each with a third of the hash slots. The URL names only the first."""
    with ExitStack() as stack:
        nodes = []
        for first in range(0, 16384, 5462):
            bus = free_port()
            node = stack.enter_context(ValkeyNode("cluster-enabled yes", f"cluster-port {bus}"))
            node.id = node.run("CLUSTER", "MYID").decode()
            node.run("CLUSTER", "SET-CONFIG-EPOCH", len(nodes) + 1)
            node.run("CLUSTER", "ADDSLOTSRANGE", first, min(first + 5461, 16383))
            for other in nodes:
                other.run("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
            nodes.append(node)
        eventually(lambda: all(b"cluster_state:ok" in node.run("CLUSTER", "INFO") for node in nodes))
        spec = StoreSpec(f"valkey+cluster://{nodes[0].address}", 64 << 20, password=PASSWORD, timeout_s=20.0)
        yield SimpleNamespace(spec=spec, nodes=nodes)


def vineyard_used_bytes(store):
    with closing(VineyardConnection(store.spec.url.removeprefix("vineyard://"), 30)) as server:
        return server.call([request("instance_status")])[0]["meta"]["memory_usage"]
