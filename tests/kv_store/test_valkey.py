import socket
import subprocess
import threading
import traceback
import tracemalloc
import zlib
from contextlib import closing, contextmanager
from dataclasses import replace

import msgspec
import pytest
import valkey

from kv_store import Item, StoreError, StoreSpec
from kv_store.buffer import KVBuffer
from kv_store.factory import open_connector, probe_store
from llm_engine.spec.errors import StartError
from tests.support.chunks import fill, get, make_chunks, payload, put
from tests.support.stores import ValkeyNode, free_port, planned_store, running_store, valkey_client


def make_certificate(folder, name, *more):
    command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout {name}.key -out {name}.pem"
    names = f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), *names.split(), *more], cwd=folder, check=True, capture_output=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """This one server listens on a socket, a plain port and a TLS port."""
    folder, port, tls_port = tmp_path_factory.mktemp("tls"), free_port(), free_port()
    make_certificate(folder, "server", "-nodes")
    make_certificate(folder, "client", "-passout", "pass:key-secret")
    settings = [
        *("bind 127.0.0.1", f"port {port}", f"tls-port {tls_port}", "tls-auth-clients no", "proto-max-bulk-len 1mb"),
        *(f"tls-cert-file {folder}/server.pem", f"tls-key-file {folder}/server.key"),
        f"tls-ca-cert-file {folder}/client.pem",
        "user tenant on >tenant-secret ~clusterctl:* +@all -@dangerous",
        "user least on >hunter2 ~clusterctl:v1:* +set +getex +pexpire +del +scan +strlen +pttl",
        "user me@home on >p@ss/hunter2 ~* +@all",
        "user reader on >hunter2 ~* +@read +@connection",
        "user writer on >hunter2 ~* +@all -getex",
    ]
    with running_store("valkey", settings=settings, password="hunter2") as store:
        store.places = {"socket": store.spec.url.removeprefix("valkey://"), "port": port, "tls": tls_port, "in": folder}
        store.urls = {
            "socket": store.spec.url,
            "plain": f"valkey://127.0.0.1:{port}",
            "redis": f"redis://127.0.0.1:{port}/3",
            "tls": f"valkeys://127.0.0.1:{tls_port}?ca={folder}/server.pem",
        }
        yield store


def start(text, password=None):
    store = planned_store(f"{text}{'&' if '?' in text else '?'}socket_timeout=30", password)
    store.start()
    return store.spec


def start_error(text, password=None):
    with pytest.raises(StartError) as caught:
        start(text, password)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value, limit=0))
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "db"),
    [
        ("valkey://:hunter2@127.0.0.1:{port}?db=3", 3),
        ("redis://default:hunter2@localhost:{port}/2?db=4", 4),
        ("valkey://127.0.0.1:{port}/1?username=me@home&password=p@ss/hunter2", 1),
        ("valkey://me%40home:p%40ss%2Fhunter2@127.0.0.1:{port}/", 0),
        ("valkey://127.0.0.1:{port}?password=hunter2&socket_connect_timeout=30&socket_keepalive=True&client_name=a", 0),
        ("redis://:hunter2@:{port}/5?decode_responses=True&protocol=3&health_check_interval=1&retry_on_timeout=1", 5),
        ("unix://{socket}?db=2&password=hunter2", 2),
        ("unix://default:hunter2@{socket}", 0),
        ("unix:{socket}?password=hunter2", 0),
        ("valkey+unix://:hunter2@{socket}?db=6", 6),
        ("rediss://:hunter2@127.0.0.1:{tls}/7?ssl_ca_certs={in}/server.pem&ssl_cert_reqs=required", 7),
        ("valkeys://:hunter2@localhost:{tls}?ssl_cert_reqs=none", 0),
        ("valkeys://:hunter2@localhost:{tls}?ssl_ca_certs={in}/server.pem&ssl_check_hostname=false", 0),
    ],
)
def test_a_valkey_py_url_reaches_its_database_and_shows_no_password(server, text, db):
    spec, chunks = start(text.format(**server.places)), make_chunks([zlib.crc32(text.encode())])
    assert (spec.kind, spec.timeout_s) == ("valkey", 30)
    assert "hunter2" not in repr(spec)
    with closing(open_connector(replace(spec, namespace="urls"))) as connector:
        assert put(KVBuffer(connector, 60), chunks) == get(KVBuffer(connector, 60), chunks) == [None]
    with valkey.from_url(f"{server.urls['plain']}/{db}", password="hunter2") as client:
        assert client.exists(f"urls:v1:{chunks[0].key.hex()}")


def test_a_server_that_demands_a_client_certificate_gets_it(server):
    files = "ssl_certfile={in}/client.pem&ssl_keyfile={in}/client.key".format(**server.places)
    with valkey_client(server) as client:
        client.config_set("tls-auth-clients", "yes")
        try:
            assert "client certificate" in start_error(server.urls["tls"], "hunter2")
            assert "cannot load the client certificate" in start_error(f"{server.urls['tls']}&{files}", "hunter2")
            spec = start(f"{server.urls['tls']}&{files}&ssl_password=key-secret", "hunter2")
            assert "key-secret" not in repr(spec)
            assert msgspec.json.decode(msgspec.json.encode(spec), type=StoreSpec) == spec
        finally:
            client.config_set("tls-auth-clients", "no")


@pytest.mark.parametrize(("user", "command"), [("reader", "set"), ("writer", "getex")])
def test_a_user_who_may_not_move_kv_fails_the_start(server, user, command):
    message = start_error(server.urls["plain"].replace("//", f"//{user}:hunter2@"))
    assert f"no permissions to run the '{command}' command" in message


def test_a_primary_that_becomes_a_replica_fails_the_ping_and_the_start():
    with ValkeyNode() as node, ValkeyNode() as other:
        url = f"valkey://:hunter2@{node.address}"
        with closing(open_connector(start(url))) as connector:
            connector.ping()
            assert node.client.dbsize() == 0
            node.client.replicaof("127.0.0.1", other.port)
            with pytest.raises(StoreError, match="read only replica"):
                connector.ping()
        assert "use its primary" in start_error(url)


def test_a_full_server_starts_and_the_probe_names_its_limit():
    with ValkeyNode("maxmemory 1") as node:
        spec = start(f"valkey://:hunter2@{node.address}")
        with closing(open_connector(spec)) as connector:
            assert "maxmemory" in probe_store(connector).detail


def test_a_server_that_quotes_the_password_is_not_quoted():
    with ValkeyNode('rename-command AUTH ""', password="") as node:
        assert "unknown command" in start_error(f"valkey://:hunter2@{node.address}")


def test_a_large_value_is_not_copied_on_its_way(server):
    chunks, size_bytes = make_chunks([5], 1_000_000), 1_000_000
    with server.connector(namespace="copies") as connector:
        buffer = KVBuffer(connector, 60)
        put(buffer, chunks)
        tracemalloc.start()
        failures = buffer.put(chunks, lambda *_: True) + buffer.get(chunks, lambda *_: None)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert failures == [None, None]
    assert peak_bytes < size_bytes / 4


def ping_error(server, **changes):
    with server.connector(**changes) as connector, pytest.raises(StoreError) as caught:
        connector.ping()
    return str(caught.value)


@pytest.mark.parametrize("way", ["socket", "plain", "redis", "tls"])
def test_a_chunk_over_the_servers_limit_is_refused_by_name_and_the_rest_pass(server, way):
    chunks = make_chunks([1], 900_000) + make_chunks([2], 8_000_000) + make_chunks([3], 1 << 20) + make_chunks([4])
    with server.connector(url=server.urls[way], namespace=way) as connector:
        buffer = KVBuffer(connector, 60)
        first, *large, last = buffer.put(chunks, fill)
        assert first is last is None
        assert all(failure.kind == "refused" and "proto-max-bulk-len" in failure.detail for failure in large), large
        assert get(buffer, chunks) == [None, "missing", "missing", None]


def test_another_client_sees_the_documented_key_in_the_chosen_database(server):
    (chunk,) = make_chunks([1])
    with server.connector(url=server.urls["redis"], namespace="seen") as connector:
        put(KVBuffer(connector, 600), [chunk])
    with valkey.from_url(server.urls["redis"], password=server.spec.password) as client:
        name = f"seen:v1:{chunk.key.hex()}"
        assert client.get(name)[64:] == payload(chunk)
        assert 500 < client.ttl(name) <= 600


def test_keys_that_are_not_chunks_are_left_alone(server):
    (chunk,) = make_chunks([1])
    names = ["mine", "mixed:v1:notes", f"mixed:v2:{chunk.key.hex()}", f"mixed2:v1:{chunk.key.hex()}"]
    with valkey_client(server) as client, server.connector(namespace="mixed") as connector:
        client.mset(dict.fromkeys(names, "text"))
        client.rpush(f"mixed:v1:{chunk.key.hex()}", "a list")
        assert connector.scan() == []
        assert get(KVBuffer(connector, 60), [chunk]) == ["damaged"]
        connector.delete([chunk.key])
        assert client.exists(*names) == len(names)


@pytest.mark.parametrize(("user", "password"), [("tenant", "tenant-secret"), ("least", "hunter2")])
def test_a_restricted_user_is_enough(server, user, password):
    url, chunks = server.urls["plain"].replace("//", f"//{user}@"), make_chunks([1])
    with closing(open_connector(start(url, password))) as connector:
        assert put(KVBuffer(connector, 60), chunks) == get(KVBuffer(connector, 60), chunks) == [None]
        connector.touch([chunks[0].key], 60)
        connector.delete([stored.key for stored in connector.scan()])
        assert connector.scan() == []


def test_a_wrong_or_absent_password_is_named_but_not_shown(server):
    assert "needs a password" in ping_error(server, password=None)
    message = ping_error(server, password="hunter3")
    assert "refused the password" in message
    assert "hunter3" not in message
    assert server.spec.password not in repr(server.spec)


def test_a_certificate_must_be_trusted_and_name_the_host(server):
    url = server.urls["tls"]
    assert "certificate verify failed" in ping_error(server, url=url.partition("?")[0])
    assert "Hostname mismatch" in ping_error(server, url=url.replace("127.0.0.1", "localhost"))
    assert "cannot read certificates" in ping_error(server, url=url + ".gone")


def test_a_plain_url_for_a_tls_port_gets_a_hint(server):
    assert "valkeys://" in ping_error(server, url=server.urls["tls"].replace("valkeys", "valkey").partition("?")[0])


@contextmanager
def scripted_server(*replies):
    """Yield a connector whose server answers its requests with `replies`, and then closes the connection."""

    def answer():
        with listener.accept()[0] as peer:
            for reply in replies:
                peer.recv(1024)
                peer.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        spec = StoreSpec(f"valkey://127.0.0.1:{listener.getsockname()[1]}", 1, timeout_s=30)
        with closing(open_connector(spec)) as connector:
            yield connector


def test_a_server_of_another_kind_is_named():
    with (
        scripted_server(b"HTTP/1.1 400 Bad Request\r\n\r\n") as connector,
        pytest.raises(StoreError, match="does not speak"),
    ):
        connector.ping()


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (b"$10", "closed by server"),
        (b"$10\r\nhalf", "closed by server"),
        (b"$10\r\n0123456789", "closed by server"),
        (b"$20\r\nhalf", "closed by server"),
        (b"-LOADING it is loading\r\n", "it is loading"),
        (b"?\r\n", "does not speak"),
    ],
)
def test_a_reply_that_is_cut_short_or_no_value_is_never_consumed(reply, message):
    hello, consumed = b"*0\r\n", []
    with scripted_server(hello, reply) as connector, pytest.raises(StoreError, match=message):
        connector.get([Item(bytes(32), 10)], lambda index, _: consumed.append(index), 60)
    assert consumed == []


def test_a_name_server_that_hangs_is_given_up_on(monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: answered.wait(60) and [])
    with pytest.raises(StoreError, match="did not answer"):
        open_connector(StoreSpec("valkey://localhost", 1, timeout_s=0.1)).ping()
    answered.set()
