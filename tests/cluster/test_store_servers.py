import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import msgspec
import psutil
import pytest

from cluster.stores.servers import note_on_small_store, plan_stores, sizing_config
from kv_store import StoreSpec
from llm_engine.cache.layout import KVLayout
from llm_engine.cache.spec import KV
from llm_engine.config import EngineOptions
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import StartError
from llm_engine.spec.sizes import parse_size
from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import wait_until
from tests.support.stores import PASSWORD, ValkeyNode, free_port, require, running_store

CONFIG = SimpleNamespace(layout=KVLayout((KV(2, 16),) * 2, "float32"), max_model_len=2048)
LLAMA_8B = SimpleNamespace(layout=KVLayout((KV(8, 128),) * 32, "bfloat16"), max_model_len=131_072)
LAUNCHER = """
import sys
from pathlib import Path
from types import SimpleNamespace as Stub
from llm_engine.cache.layout import KVLayout
from llm_engine.cache.spec import KV
from cluster.stores.servers import plan_stores
config = Stub(layout=KVLayout((KV(1, 64),), "float32"), max_model_len=2048)
(store,) = plan_stores([sys.argv[1]], None, config, Path(sys.argv[2]), None)
store.start()
print(store.spec.url, flush=True)
input()
"""


def plan(*stores, size_bytes=None, folder=Path("/tmp/unused"), password=None, config=CONFIG):
    return plan_stores(stores, size_bytes, config, folder, password)


def place(url):
    return Path(unquote(urlsplit(url).path))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("kind", ["vineyard", "valkey"])
@pytest.mark.parametrize("folder_name", ["a b'%41\"", "long" * 30])
def test_an_owned_server_is_private_restarts_and_leaves_nothing(kind, folder_name, tmp_path_factory):
    require(kind)
    (store,) = plan(kind, folder=tmp_path_factory.getbasetemp() / folder_name)
    socket = place(store.spec.url)
    try:
        store.start()
        first = psutil.Process(store.pid)
        assert first.net_connections("inet") == []
        assert socket.parent.stat().st_mode & 0o777 == 0o700
        if kind == "valkey":
            assert (
                store.spec.password not in f"{first.cmdline()} {first.environ()} {(socket.parent / 'log').read_text()}"
            )
        first.kill()
        wait_until(lambda: not store.alive())
        store.start()
        second = psutil.Process(store.pid)
        second.suspend()
        assert store.alive()
    finally:
        store.stop()
    assert not second.is_running()
    assert not socket.parent.exists()


@pytest.mark.parametrize("kind", ["vineyard", "valkey"])
def test_a_killed_launcher_takes_its_server_along(kind, tmp_path):
    require(kind)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", LAUNCHER, kind, tmp_path], **pipes) as launcher:
        socket = place(launcher.stdout.readline().strip())
        children = psutil.Process(launcher.pid).children(recursive=True)
        assert socket.exists()
        assert all(os.getpgid(child.pid) != os.getpgid(launcher.pid) for child in children)  # Ctrl-C spares them
        launcher.kill()
    wait_until(lambda: all(map(has_ended, children)))
    assert len(children) == 2
    assert not socket.parent.exists()


def test_auto_is_vineyard_or_else_a_private_folder(tmp_path, monkeypatch):
    require("vineyard")
    assert plan("auto")[0].spec.kind == "vineyard"
    for module in ("stores.servers", "stores.processes"):
        monkeypatch.setattr(f"cluster.{module}.find_vineyardd", lambda: None)
    with pytest.raises(StartError, match="Vineyard is not installed"):
        plan("vineyard")
    (store,) = plan("auto", folder=tmp_path)
    store.start()
    assert (store.spec.kind, store.spec.owned, store.pid, store.alive()) == ("file", True, None, True)
    assert list(tmp_path.iterdir()) == [place(store.spec.url)]
    store.stop()
    assert list(tmp_path.iterdir()) == []


def test_a_users_folder_is_made_and_kept(tmp_path):
    (store,) = plan(f"file://{tmp_path}/new/cache")
    store.start()
    store.stop()
    assert not store.spec.owned
    assert (tmp_path / "new/cache/clusterctl.v1/usage").exists()


def test_a_missing_or_broken_valkey_server_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(StartError, match="not on PATH; install it"):
        plan("valkey")
    (tmp_path / "valkey-server").write_text("#!/bin/sh\necho libssl is missing\n")
    (tmp_path / "valkey-server").chmod(0o755)
    with pytest.raises(StartError, match="ended at once: libssl is missing"):
        plan("valkey", folder=tmp_path / "run")[0].start()
    assert list((tmp_path / "run").iterdir()) == []


def test_a_store_that_does_not_answer_fails_the_start_with_its_cause():
    port = free_port()
    with pytest.raises(StartError, match=f"valkey://127.0.0.1:{port}: Connection refused"):
        plan(f"valkey://:hunter2@127.0.0.1:{port}")[0].start()


def test_each_tier_has_its_own_options_and_password():
    first, second, third = plan(
        "auto?size=8MiB&namespace=a",
        "valkeys://me:p%40ss%2F@127.0.0.1:7000/2?ca=/etc/my%20ca.pem&ttl=1m&timeout=0.5",
        "redis://[::1]",
        size_bytes=5_000_000,
        password="shared",
    )
    assert (first.spec.capacity_bytes, first.spec.namespace, first.spec.password) == (8 << 20, "a", None)
    url = "valkeys://me@127.0.0.1:7000/2?ca=/etc/my+ca.pem"
    assert second.spec == StoreSpec(url, 5_000_000, password="p@ss/", ttl_s=60, timeout_s=0.5)
    assert (third.spec.kind, third.spec.password) == ("valkey", "shared")
    assert msgspec.json.decode(msgspec.json.encode(second.spec), type=StoreSpec) == second.spec


def test_the_default_size_follows_the_model_and_free_memory(monkeypatch):
    require("vineyard")
    monkeypatch.setattr("cluster.stores.servers.free_memory_bytes", lambda: 1 << 30)
    assert plan("vineyard")[0].spec.capacity_bytes == 256 << 20
    monkeypatch.setattr("cluster.stores.servers.free_memory_bytes", lambda: 8 << 30)
    assert plan("vineyard")[0].spec.capacity_bytes == 1 << 30 > 65_536 * CONFIG.layout.token_bytes
    monkeypatch.setattr("cluster.stores.servers.free_memory_bytes", lambda: 40 << 20)
    assert plan("vineyard")[0].spec.capacity_bytes == 10 << 20
    with pytest.raises(StartError, match="41 MiB, but 40 MiB is free"):
        plan("vineyard?size=41MiB")


def test_every_model_fits_beside_a_shared_store_and_one_that_leaves_little_is_named():
    planned = plan_engine(EngineOptions(str(tiny_checkpoint())), workers=1)

    def shared(*sizes_mib):
        configs = [replace(planned, store_bytes=size << 20, model=f"leaves-{size}") for size in sizes_mib]
        size_bytes = sizing_config(configs).store_bytes
        return size_bytes >> 20, note_on_small_store(configs, StoreSpec("vineyard:///socket", size_bytes))

    assert [shared(9), shared(600, 600), shared(600, 100)] == [(9, None), (300, None), (100, None)]
    size_mib, note = shared(600, 9, 600)
    assert size_mib == 9 and note.startswith("leaves-9 leaves only 9.0 MiB")


def size_once_started(url, **options):
    (store,) = plan(f"{url}?timeout=30", **{"config": LLAMA_8B, "password": PASSWORD} | options)
    store.start()
    return store.spec.capacity_bytes


def test_the_default_size_on_a_users_valkey_is_half_its_maxmemory_or_else_modest():
    with ValkeyNode(f"user least on >{PASSWORD} ~* +set +getex +pexpire +del +scan +strlen +pttl") as server:
        url = f"valkey://{server.address}"
        assert size_once_started(url) == 1 << 30
        server.client.config_set("maxmemory", "6gb")
        assert size_once_started(url) == 3 << 30
        assert size_once_started(url, config=CONFIG) == 65_536 * CONFIG.layout.token_bytes
        assert size_once_started(url, size_bytes=5 << 30) == 5 << 30
        assert size_once_started(f"valkey://least@{server.address}") == 1 << 30  # It may not ask.
        server.client.config_set("maxmemory", "10mb")
        with pytest.raises(StartError, match="half of its memory limit cannot hold one chunk"):
            size_once_started(url)


def test_the_default_size_on_a_users_vineyard_is_half_its_size():
    with running_store("vineyard", settings=[f"--size={64 << 20}"]) as server:
        assert size_once_started(server.spec.url) == 32 << 20


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must be auto, vineyard, valkey or a URL"),
        ("/var/cache", "file:///folder"),
        ("localhost:6379", "or a URL"),
        ("user:hunter2@localhost", "or a URL"),
        ("memcached://:hunter2@localhost", "no connector takes memcached://"),
        ("file://cache", "three slashes"),
        ("file:///a#b", "%23"),
        ("file:///a?sise=1GB", "no option 'sise'"),
        ("vineyard://localhost:9600", "its socket on this host"),
        ("auto?sise=1GB", "no option 'sise'"),
        ("auto?size=1GB&size=2GB", "given twice"),
        ("auto?size=lots", "not a size"),
        ("auto?size=1KB", "cannot hold one chunk"),
        ("auto?namespace=../up", "a namespace is"),
        ("auto?namespace=a*", "a namespace is"),
        ("auto?ttl=nan", "number of seconds"),
        ("auto?timeout=0", "number of seconds"),
        ("valkey://", "HOST:PORT"),
        ("valkey://localhost/cache", "HOST:PORT"),
        ("valkey://localhost:99999", "host or port"),
        ("valkey://:hunter2/x@localhost", "%-encoding"),
        ("valkey://:12/hunter2@localhost", "%2F"),
        ("valkey://:12?hunter2@localhost", "%3F"),
        ("valkey://hunter2@localhost", "a user but no password"),
        ("valkey://localhost?passwd=hunter2", "no option 'passwd'"),
        ("valkey://localhost?password=a&hunter2", "%26"),
        ("valkey://localhost?username=me", "a user but no password"),
        ("valkey://localhost?db=hunter2", "number of a database"),
        ("valkey://localhost?timeout=1&socket_timeout=2", "the same option"),
        ("valkey://localhost?sentinel_password=hunter2", "no option 'sentinel_password'"),
        ("valkey://127.0.0.1:1,127.0.0.1:2", "several hosts need"),
        ("valkey+sentinel://:hunter2@127.0.0.1:1,127.0.0.1:2", "/SERVICE"),
        ("valkey+sentinel://127.0.0.1:1,127.0.0.1:x/kv", "host or port"),
        ("valkey+clustre://localhost", "not by .clustre"),
        ("unix://relative/socket", "absolute path"),
        ("valkeys://localhost?ssl_cert_reqs=maybe", "required, optional or none"),
        ("valkeys://localhost?ssl_check_hostname=maybe", "true or false"),
        ("valkeys://localhost?ssl_keyfile=/key.pem&ssl_password=hunter2", "needs ssl_certfile"),
        ("valkey://localhost?ca=/ca.pem", "no option 'ca'"),
        ("valkeys://localhost?ca=ca.pem", "absolute path"),
    ],
)
def test_a_mistake_is_named_without_the_password(text, cause):
    with pytest.raises(StartError, match=cause) as caught:
        plan(text)
    assert "hunter2" not in str(caught.value)


def test_a_repeated_tier_is_refused():
    with pytest.raises(StartError, match="number 2: it repeats an earlier tier"):
        plan("file:///tmp/unused", "file:///tmp/unused/?size=1GB")
    with pytest.raises(StartError, match="number 2: it repeats an earlier tier"):
        plan("valkey://localhost/3", "redis://localhost:6379?db=3")


def test_sizes():
    assert list(map(parse_size, ["1048576", "4GiB", "1.5 gb", "500M"])) == [1 << 20, 4 << 30, 15 * 10**8, 5 * 10**8]
    for text in ("0", "-1", "1e99", "4Gbit", "4GiB or so", "9" * 400, "1.2.3"):
        with pytest.raises(ValueError, match="not a size"):
            parse_size(text)
