"""Requests are judged by their objectives as `bench` judges them, and counted by tenant."""

import asyncio
import io
import json
from itertools import accumulate
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from clusterctl.bench.results import LatencySlos
from clusterctl.bench.statistics import meets, record_of
from clusterctl.commands.status import render
from clusterctl.launch.state import Endpoint
from clusterctl.sdk.admin_client import AdminClient
from llm_engine.spec.objectives import Objectives
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from router.frontend.accounting import DEADLINE_SLACK_S
from router.frontend.llm_d_headers import TPOT_HEADER, TTFT_HEADER
from router.frontend.request import FrontendRequest
from router.messages import QueueState
from router.settings import TenantSettings
from router.stats.attainment import latencies
from router.stats.meters import no_verdicts
from router.stats.status import ObjectivesStatus
from tests.support.checkpoints import tiny_checkpoint
from tests.support.fake_model import fake_config
from tests.support.frontends import ScriptedDispatcher, running_frontends
from tests.support.local_cluster import LocalCluster, wait_until
from tests.support.one_model import one_model

TIMES_S = st.integers(1, 64).map(lambda count: count / 64)
LIMITS_S = st.none() | TIMES_S.map(lambda time_s: time_s + 1e-6)
KEYS = "red: red-key\nblue: blue-key\nidle: idle-key\nunnamed-key\n"
TENANTS = {"blue": TenantSettings(tokens_per_minute=12), "idle": TenantSettings(weight=3)}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(TIMES_S, st.lists(st.lists(TIMES_S, max_size=35), min_size=1, max_size=3), st.tuples(*[LIMITS_S] * 3))
def test_a_request_meets_its_objectives_if_bench_says_so_of_each_sample(ttft_s, samples, limits_s):
    def by_bench(gaps_s):
        times_s = list(accumulate([ttft_s, *gaps_s]))
        counts = {"prompt_tokens": 1, "cached_tokens": 0, "output_tokens": len(times_s)}
        record = record_of(SimpleNamespace(error=None, sent_s=0, token_times_s=times_s, **counts), 0)
        return meets(record, LatencySlos(*(limit_s and limit_s * 1e3 for limit_s in limits_s)))

    assert latencies(ttft_s, samples).meet(Objectives(*limits_s)) == all(map(by_bench, samples))


def test_one_line_tells_the_objectives_and_which_were_measured():
    def line(in_force, given):
        return ObjectivesStatus.of(in_force, given, no_verdicts(), step_s=0.01234).summary

    strict = Objectives(itl_s=0.001)
    assert line(strict, strict) == "ITL 1 ms (out of reach: one step takes 12 ms)"
    assert line(Objectives(2, None, 0.0625), Objectives(2)) == "TTFT 2 s, ITL 62.5 ms (from measured costs)"
    assert line(Objectives(), Objectives()) == "none"


class Supervisor:
    """It describes a cluster of one worker."""

    def __init__(self, model):
        self._model = {"name": model, "state": "serving", "last_error": ""}

    async def call(self, _):
        process = {"restarts": 0, "last_error": None}
        worker = {"id": "decode-0", "role": "decode", "state": "ready", "host": "", "pids": []} | process
        parts = {"workers": [worker], "stores": [], "frontends": [], "router": process, "degraded": []}
        parts["models"] = [self._model]
        return parts | {"model": "tiny", "state": "serving", "endpoints": {}, "supervisor": {"task_failures": {}}}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Red meets the objectives twice and misses its own once. Blue meets them once, and is then refused twice."""
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(KEYS)
    options = {"objectives": Objectives(500.0, None, 400.0), "tenants": TENANTS, "disaggregate": "never"}
    access = {"api_key_file": str(keys), "admin_keys": ("admin-key",)}
    with (
        LocalCluster(tiny_checkpoint(), stores=(), prefill=0, **options) as local,
        running_frontends(local.config, local.router, local.loop, Supervisor(local.config.name), **access) as served,
    ):

        def post(key, headers=None, **fields):
            body = {"prompt": [5] * 12, "max_tokens": 4, "ignore_eos": True} | fields
            return served.http.post("/v1/completions", json=body, headers={"x-api-key": key} | (headers or {}))

        answers = [
            post("red-key"),
            post("red-key", {TPOT_HEADER: "1e6"}, n=2),
            post("red-key", {TTFT_HEADER: "1"}, prompt=[6] * 400),
        ]
        answers += [post("red-key", max_tokens=-7), post("unnamed-key")]
        answers += [post("blue-key"), post("blue-key"), post("blue-key", stream=True)]
        assert [answer.status_code for answer in answers] == [200, 200, 200, 400, 200, 200, 429, 429]
        assert 1 < int(answers[-1].headers["retry-after"]) <= 60
        local.submit([5, 6, 7], max_tokens=400).wait_for(1).cancel()
        local.wait_until_at_rest()
        yield served


def status(served, key):
    with AdminClient(Endpoint(f"127.0.0.1:{served.frontends.grpc_port}", admin_key=key)) as admin:
        return admin.status()


def metrics(served, key):
    text = served.http.get("/metrics", headers={"x-api-key": key}).raise_for_status().text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {
        (each.name, *(v for k, v in sorted(each.labels.items()) if k != "model_name")): each.value for each in samples
    }


def test_status_has_the_objectives_and_the_share_that_met_them(served):
    assert wait_until(lambda: status(served, "red-key")["recent"]["met_share"] is not None)
    expected = {"ttft_s": 500, "tpot_s": None, "itl_s": 400, "measured": [], "met": 4, "missed": 1, "met_share": 4 / 5}
    assert status(served, "unnamed-key")["objectives"] == expected | {"summary": "TTFT 500 s, ITL 400 s"}


def test_status_has_each_tenant_that_the_key_may_see(served):
    blue, idle, red = status(served, "admin-key")["tenants"]
    fields = "name", "prompt_tokens", "generated_tokens", "refusals", "met", "missed"
    assert [red[field] for field in fields] == ["red", 424, 16, {}, 2, 1]
    assert [blue[field] for field in fields] == ["blue", 12, 4, {"rate_limited": 2}, 1, 0]
    assert (idle["weight"], idle["requests"], idle["met_share"], blue["tokens_per_minute"]) == (3, 0, None, 12)
    assert red["ttft_p90_s"] > 0 and red["itl_p90_s"] >= red["tpot_p90_s"] > 0
    assert [status(served, key)["tenants"] for key in ("red-key", "unnamed-key")] == [[red], []]
    assert "blue" not in json.dumps(status(served, "red-key"))


def test_the_metrics_say_the_same(served):
    found = metrics(served, "admin-key")
    expected = {
        ("clusterctl_objective_seconds", "itl", "given"): 400,
        ("clusterctl_objective_requests_total", "met"): 4,
        ("clusterctl_objective_requests_total", "missed"): 1,
        ("clusterctl_objective_met_share", "all"): 4 / 5,
        ("clusterctl_requests_refused_total",): 2,
        ("clusterctl_key_requests_refused_total", "rate_limited", "blue"): 2,
        ("clusterctl_key_objective_requests_total", "red", "missed"): 1,
        ("clusterctl_key_ttft_seconds_bucket", "red", "1000.0"): 3,
        ("clusterctl_key_itl_seconds_count", "blue"): 1,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert "blue" not in str(metrics(served, "red-key"))


def test_the_text_of_status_shows_them_and_a_worker_that_serves_the_other_pool(served):
    shown, text = status(served, "admin-key"), io.StringIO()
    shown["workers"][0]["works_as"] = "prefill"
    Console(file=text, width=120).print(render(shown))
    for part in (
        "Objectives: TTFT 500 s, ITL 400 s\nMet by 80.0% of 5 requests since the start",
        "ready, works as prefill",
        "Refusals of blue: 2 rate_limited",
    ):
        assert part in text.getvalue()


@pytest.mark.parametrize(("timeout_s", "missed"), [(None, 0), (DEADLINE_SLACK_S, 1)])
def test_a_cancel_does_not_count_unless_it_is_the_clients_deadline(timeout_s, missed):
    sender = ScriptedDispatcher(one_model(fake_config()))
    sender.view("").queue, sender.forget = QueueState({}, Objectives(500.0)), lambda _: None

    async def cancel():
        FrontendRequest(
            sender, 0, EngineRequest("a", [5], Sampling(8), timeout_s=timeout_s), None, {}
        ).generation.close()

    asyncio.run(cancel())
    assert sender.view("").totals.meters.verdicts == {"met": 0, "missed": missed}
