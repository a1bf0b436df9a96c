"""The pools of a real cluster are resized while it serves. The last test leaves it without workers."""

import shutil

import psutil
import pytest

from clusterctl.launch.processes import has_ended
from llm_engine.spec.errors import RequestError
from tests.support import reference
from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import TestCluster, wait_until
from tests.support.load import steady_load
from tests.support.ray_dashboard import QUICK_REFRESH, RayDashboard

pytestmark = pytest.mark.cluster
MODEL_NAME = "<b>modèle</b>"
PROMPTS = [list(range(start, start + 100)) for start in (10, 50, 90)]
TOKENS = 60


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return shutil.copytree(tiny_checkpoint(), tmp_path_factory.mktemp("replaceable") / "model")


@pytest.fixture(scope="module")
def pools(tmp_path_factory, model):
    flags = {"model": model, "dtype": "float32", "disaggregate": "always", "routing": "round-robin"}
    cluster = TestCluster(tmp_path_factory.mktemp("pools"), served_model_name=MODEL_NAME, **flags)
    cluster.env |= QUICK_REFRESH
    with cluster:
        yield cluster


def pids(cluster):
    status = cluster.status()
    assert status["degraded"] == []
    for worker in status["workers"]:
        assert (worker["state"], worker["role"]) == ("ready", worker["id"].split("-")[0])
    return {worker["id"]: worker["pids"][0] for worker in status["workers"]}


def test_growing_changing_roles_and_shrinking_under_load_change_no_token(pools):
    expected = [reference.greedy(tiny_checkpoint(), prompt, TOKENS) for prompt in PROMPTS]

    def ask(number):
        which = number % len(PROMPTS)
        options = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "cache_salt": str(number)}
        reply = client.generate(PROMPTS[which], **options)
        assert reply.token_ids == expected[which]
        return reply.route

    first, dashboard = pids(pools), RayDashboard.of(pools)
    with pools.client() as client, steady_load(ask) as load:
        assert "2 prefill and 2 decode" in pools.call("scale", "--prefill", 2, "--decode", 2).stdout
        grown = pids(pools)
        assert list(grown) == ["prefill-0", "prefill-1", "decode-0", "decode-1"]
        added = [psutil.Process(grown[name]) for name in ("prefill-1", "decode-1")]
        load.wait_for(lambda route: route.prefill_worker == "prefill-1")
        load.wait_for(lambda route: route.decode_worker == "decode-1")

        pools.scale(prefill=3, decode=1)
        assert pids(pools) == first | {"prefill-1": grown["prefill-1"], "prefill-2": grown["decode-1"]}
        load.wait_for(lambda route: route.prefill_worker == "prefill-2")
        wait_until(lambda: "prefill-2 INFO was decode-1" in pools.call("logs", "prefill-2", check=False).stdout)
        title = f"ray::prefill-2 serving {MODEL_NAME}"
        wait_until(lambda: dashboard.titles().get(grown["decode-1"]) == title, every_s=0.5)
        assert dashboard.actors()[grown["decode-1"]]["reprName"] == f"{MODEL_NAME}, started as decode-1"
        wait_until(lambda: "decode-1 is now prefill-2" in dashboard.events(), every_s=0.5)
        pools.scale(prefill=2, decode=2)
        assert pids(pools) == grown
        load.wait_for(lambda route: route.decode_worker == "decode-1")

        pools.scale(prefill=1, decode=1)
        assert pids(pools) == first
        assert all(map(has_ended, added))
        pools.scale(decode=2)  # under a name that has been used before
        load.wait_for(lambda route: route.decode_worker == "decode-1")
        pools.scale(decode=1)
        load.wait_for(lambda route: route.decode_worker == "decode-0", 4)
    assert pools.status()["counters"]["recomputed_tokens"] == 0


def test_rays_dashboard_has_the_metrics_and_the_routers_log(pools):
    dashboard = RayDashboard.of(pools)
    with pools.client() as client:
        reply = client.generate(PROMPTS[0], max_tokens=3, ignore_eos=True)
    wait_until(lambda: reply.request_id in dashboard.file("clusterctl-default/router.log"))
    row = f"\n{MODEL_NAME}: clusterctl_requests_total {pools.status()['counters']['requests']:,}\n"
    wait_until(lambda: row in dashboard.file("clusterctl-default/metrics.txt"), every_s=0.5)
    assert pools.status()["supervisor"]["task_failures"] == {}


def test_sizes_that_cannot_be_are_refused_and_harm_nothing(pools):
    before = pids(pools)
    refusals = [
        ({"decode": 0}, "--decode must be from 1 to 128"),
        ({"prefill": 0}, "always needs a prefill worker"),
        ({"decode": 2**40}, "whole number"),
    ]
    if psutil.virtual_memory().total < 64 << 30:
        refusals.append(({"prefill": 128, "decode": 128}, "iB of memory, and 127.0.0.1 has"))
    for sizes, cause in refusals:
        with pytest.raises(RequestError, match=cause):
            pools.scale(**sizes)
    assert "give --prefill, --decode or both" in pools.call("scale", check=False).stderr
    assert "the only node" in pools.call("drain", "--node", "127.0.0.1", check=False).stderr
    assert pids(pools) == before


def test_after_the_weights_are_replaced_drains_fail_the_last_worker_stays_and_status_tells(pools, model):
    last = pids(pools)["prefill-0"]
    (model / "model.safetensors").unlink()
    shutil.copy(tiny_checkpoint(seed=1) / "model.safetensors", model)
    for name, outcome in (("decode-0", "the replacement of decode-0 did not start"), ("prefill-0", "is kept")):
        drained = pools.call("drain", name, check=False)
        assert drained.returncode == 1
        assert outcome in drained.stderr and "have changed since the start" in drained.stderr
    assert "decode-0 does not serve" in pools.call("scale", "--decode", 1).stdout
    assert pools.status()["state"] == "serving"
    with pools.client() as client:
        reply = client.generate(PROMPTS[0], max_tokens=8, temperature=0, ignore_eos=True)
    assert reply.token_ids == reference.greedy(tiny_checkpoint(), PROMPTS[0], 8)

    psutil.Process(last).kill()
    wait_until(lambda: pools.status()["state"] == "unavailable")
    assert "no worker serves" in pools.call("status").stdout
