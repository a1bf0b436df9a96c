"""The metrics port needs no key, so it shows no tenant and offers nothing else."""

import socket
import ssl
from pathlib import Path

import pytest

from llm_engine.spec.errors import StartError
from router.frontend.http.server import MAX_HEAD_BYTES
from tests.router.http.test_keys_and_tls import certify
from tests.support.checkpoints import tiny_checkpoint
from tests.support.frontends import http_client, running_frontends, scripted_frontends
from tests.support.local_cluster import LocalCluster, wait_until
from tests.support.metrics import parse, picked, total

NAME = 'odd "name"\\\n} 1'
KEY = {"authorization": "Bearer key"}


@pytest.fixture(scope="module")
def local():
    with LocalCluster(tiny_checkpoint(), prefill=0, stores=()) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def served(local, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text("secret-team: key\n")
    sites = {"allowed_hosts": ("proxy.test",), "allowed_origins": ("*",)}
    settings = {"api_key_file": str(keys), "metrics_port": 0, "served_model_names": (NAME,), **sites}
    with running_frontends(local.config, local.router, local.loop, **settings) as running:
        yield running


@pytest.fixture
def http(served):
    with http_client(f"http://127.0.0.1:{served.frontends.metrics_port}") as client:
        yield client


def test_it_has_the_totals_and_no_tenant_even_for_a_key(served, http):
    body = {"prompt": [5, 6, 7], "max_tokens": 2, "ignore_eos": True}
    served.http.post("/v1/completions", json=body, headers=KEY).raise_for_status()
    wait_until(lambda: total(parse(http.get("/metrics").text), "vllm:prompt_tokens_total", model_name=NAME) == 3)
    text, keyed = http.get("/metrics", headers=KEY).text, served.http.get("/metrics", headers=KEY).text
    assert "secret-team" in keyed and "secret-team" not in text
    assert picked(parse(text), model_name=NAME)["blocks"] == 1024
    left_out = {each.name for each in parse(keyed)} - {each.name for each in parse(text)}
    assert {name for name in left_out if not name.startswith("clusterctl_key_")} == {"clusterctl_own_requests_queued"}


@pytest.mark.parametrize(
    ("method", "path", "headers", "status"),
    [
        ("HEAD", "/metrics", {}, 200),
        ("GET", "/metrics?name[]=up", {"host": "proxy.test:9"}, 200),
        ("GET", "/metrics", {"host": "rebound.test"}, 403),
        ("GET", "/metrics", {"origin": "http://page.test"}, 403),
        ("GET", "/metrics", {"padding": "x" * MAX_HEAD_BYTES}, 400),
        ("POST", "/metrics", {}, 405),
        ("POST", "/v1/completions", KEY, 404),
        ("GET", "/v1/models", KEY, 404),
        ("GET", "/", {}, 404),
    ],
)
def test_it_serves_nothing_else_and_no_web_page(http, method, path, headers, status):
    response = http.request(method, path, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_it_has_the_clusters_tls(local, tmp_path):
    cert, key = certify(tmp_path, "-nodes")
    trust = ssl.create_default_context(cadata=Path(cert).read_text())
    with (
        running_frontends(local.config, local.router, local.loop, metrics_port=0, tls_cert=cert, tls_key=key) as served,
        http_client(f"https://127.0.0.1:{served.frontends.metrics_port}", verify=trust) as http,
    ):
        assert picked(parse(http.get("/metrics").text))["waiting"] == 0


def test_it_is_off_by_default_and_a_port_that_is_taken_names_its_flag(local):
    with scripted_frontends(local.config) as served:
        assert not served.frontends.metrics_port
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(StartError, match="choose another --metrics-port"),
        scripted_frontends(local.config, metrics_port=taken.getsockname()[1]),
    ):
        pass
