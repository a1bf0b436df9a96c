import socket
import subprocess
import threading
from contextlib import closing

import pytest
import valkey

from kv_store import StoreError, StoreSpec
from kv_store.buffer import KVBuffer
from kv_store.factory import open_connector
from llm_engine.spec.errors import StartError
from tests.support.chunks import fill, get, make_chunks, payload, put
from tests.support.stores import free_port, running_store, valkey_client


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One server on a socket, a plain port and a TLS port."""
    folder, port, tls_port = tmp_path_factory.mktemp("tls"), free_port(), free_port()
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), *names.split()], cwd=folder, check=True, capture_output=True)
    settings = [
        *("bind 127.0.0.1", f"port {port}", f"tls-port {tls_port}", "tls-auth-clients no", "proto-max-bulk-len 1mb"),
        *(f"tls-cert-file {folder}/cert.pem", f"tls-key-file {folder}/key.pem"),
        "user tenant on >tenant-secret ~clusterctl:* +@all -@dangerous",
    ]
    with running_store("valkey", settings=settings) as store:
        store.urls = {
            "socket": store.spec.url,
            "plain": f"valkey://127.0.0.1:{port}",
            "redis": f"redis://127.0.0.1:{port}/3",
            "tls": f"valkeys://127.0.0.1:{tls_port}?ca={folder}/cert.pem",
        }
        yield store


def ping_error(server, **changes):
    with server.connector(**changes) as connector, pytest.raises(StoreError) as caught:
        connector.ping()
    return str(caught.value)


@pytest.mark.parametrize("way", ["socket", "plain", "redis", "tls"])
def test_a_chunk_over_the_servers_limit_is_refused_by_name_and_the_rest_pass(server, way):
    chunks = make_chunks([1], 900_000) + make_chunks([2], 8_000_000) + make_chunks([3], 1 << 20) + make_chunks([4])
    with server.connector(url=server.urls[way], namespace=way) as connector:
        buffer = KVBuffer(connector, 60)
        first, *large, last = buffer.insert(chunks, fill)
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


def test_a_restricted_user_is_enough(server):
    url, chunks = server.urls["plain"].replace("//", "//tenant@"), make_chunks([1])
    with server.connector(url=url, password="tenant-secret") as connector:
        assert put(KVBuffer(connector, 60), chunks) == get(KVBuffer(connector, 60), chunks) == [None]
        connector.touch([chunks[0].key], 60)
        connector.delete([stored.key for stored in connector.scan()])
        assert connector.scan() == []


def test_a_wrong_or_absent_password_is_named_but_not_shown(server):
    assert "needs a password" in ping_error(server, password=None)
    message = ping_error(server, password="hunter2")
    assert "refused the password" in message
    assert "hunter2" not in message
    assert server.spec.password not in repr(server.spec)


def test_a_certificate_must_be_trusted_and_name_the_host(server):
    url = server.urls["tls"]
    assert "certificate verify failed" in ping_error(server, url=url.partition("?")[0])
    assert "Hostname mismatch" in ping_error(server, url=url.replace("127.0.0.1", "localhost"))
    assert "cannot read certificates" in ping_error(server, url=url + ".gone")


def test_a_plain_url_for_a_tls_port_gets_a_hint(server):
    assert "valkeys://" in ping_error(server, url=server.urls["tls"].replace("valkeys", "valkey").partition("?")[0])


def test_cluster_mode_is_refused_by_name():
    port, settings = free_port(), ["bind 127.0.0.1", "cluster-enabled yes", f"cluster-port {free_port()}"]
    with pytest.raises(StartError, match="cluster mode"), running_store("valkey", settings=[*settings, f"port {port}"]):
        pass


def test_a_server_of_another_kind_is_named():
    def answer():
        with listener.accept()[0] as peer:
            peer.recv(1024)
            peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        spec = StoreSpec(f"valkey://127.0.0.1:{listener.getsockname()[1]}", 1, timeout_s=30)
        with closing(open_connector(spec)) as connector, pytest.raises(StoreError, match="does not speak"):
            connector.ping()


def test_a_name_server_that_hangs_is_given_up_on(monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: answered.wait(60) and [])
    with pytest.raises(StoreError, match="did not answer"):
        open_connector(StoreSpec("valkey://localhost", 1, timeout_s=0.1)).ping()
    answered.set()
