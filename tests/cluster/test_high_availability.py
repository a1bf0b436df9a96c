"""Two clusters share a store, behind the HAProxy configuration that is shipped."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.support import reference
from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import TestCluster, wait_until
from tests.support.frontends import http_client, scripted_frontends
from tests.support.load import steady_load
from tests.support.stores import free_port, running_store
from tests.support.text_models import smollm2_config

CONFIG = Path(__file__).parents[2] / "deploy" / "haproxy.cfg"
HAPROXY = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")
PROMPT, CACHED_PROMPT = list(range(10, 110)), list(range(100, 300))


@pytest.fixture(autouse=True)
def _needs_haproxy():
    if not HAPROXY:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("haproxy is not installed")


@contextmanager
def balancer(blue_url, green_url):
    address = f"127.0.0.1:{free_port()}"
    backends = {name: url.removeprefix("http://") for name, url in (("BLUE", blue_url), ("GREEN", green_url))}

    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/ready", trust_env=False).is_success

    with subprocess.Popen([HAPROXY, "-db", "-f", CONFIG], env={"LISTEN": address, **backends}) as process:
        try:
            wait_until(answers)
            yield f"http://{address}"
        finally:
            process.kill()


def test_a_client_finds_its_stored_responses_and_moves_when_its_cluster_is_not_ready():
    def respond(**body):
        with http_client(url) as http:  # a new connection each time
            return http.post("/v1/responses", json={"input": "hello", **body})

    config = smollm2_config()
    with scripted_frontends(config) as blue, scripted_frontends(config) as green, balancer(blue.url, green.url) as url:
        blue.dispatcher.script = green.dispatcher.script = [827, 2]
        previous = None
        for _ in range(10):
            previous = respond(previous_response_id=previous).raise_for_status().json()["id"]
        other, own = sorted((blue, green), key=lambda each: len(each.dispatcher.jobs))
        assert (len(own.dispatcher.jobs), len(other.dispatcher.jobs)) == (10, 0)
        own.dispatcher.ready = False
        wait_until(lambda: respond().raise_for_status() and other.dispatcher.jobs)


@pytest.mark.cluster
def test_one_of_two_clusters_goes_down_under_load_and_the_other_has_its_cache(tmp_path):
    with running_store("valkey") as store, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLUSTERCTL_STORE_PASSWORD", store.spec.password)
        flags = {"model": tiny_checkpoint(), "dtype": "float32", "served_model_name": "tiny", "prefill": 0}
        flags["store"] = f"{store.spec.url}?timeout=20"
        with (
            TestCluster(tmp_path / "blue", shutdown_delay=5, **flags) as blue,
            TestCluster(tmp_path / "green", **flags) as green,
            balancer(blue.http_url, green.http_url) as url,
            httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
        ):
            with blue.client() as client:
                assert client.generate(CACHED_PROMPT, max_tokens=4, temperature=0).route.cached_tokens == 0
            wait_until(lambda: len(store.scan()) >= 3)

            def ask(_):
                body = {"model": "tiny", "prompt": PROMPT, "max_tokens": 40, "temperature": 0, "ignore_eos": True}
                return http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]["text"]

            with steady_load(ask) as load:
                wait_until(lambda: all(each.status()["counters"]["requests"] > 4 for each in (blue, green)))
                blue.cli("down")
                load.wait_for(bool, 8)
            with green.client() as client:
                assert set(load.results) == {client.detokenize(reference.greedy(tiny_checkpoint(), PROMPT, 40))}
                assert client.generate(CACHED_PROMPT, max_tokens=4, temperature=0).route.cached_tokens == 192
