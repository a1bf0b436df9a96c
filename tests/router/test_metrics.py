"""These tests use monitoring as an operator does, on the shared cluster."""

import asyncio
import json
import math
import re
from functools import partial
from pathlib import Path

import promql_parser
import pytest

from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import wait_until
from tests.support.frontends import http_client, running_frontends
from tests.support.local_cluster import LocalCluster, random_prompt
from tests.support.metrics import scrape, total

ROOT = Path(__file__).parents[2]
DASHBOARD = json.loads((ROOT / "deploy/grafana/clusterctl.json").read_text())


def complete(cluster, prompt, label="", **fields):
    with http_client(cluster.http_url) as http:
        body = {"prompt": prompt, "max_tokens": 9, "ignore_eos": True} | fields
        return http.post("/v1/completions", json=body, headers={"x-request-id": label}).raise_for_status()


def test_the_metrics_grow_by_what_the_answers_say(tiny_cluster):
    url, prompt = f"{tiny_cluster.http_url}/metrics", random_prompt(150, "metrics")
    before = scrape(url)
    answers = [complete(tiny_cluster, prompt, "private-label", cache_salt="private-salt").json() for _ in range(2)]
    after = scrape(url)
    routes = [answer["choices"][0]["route"] for answer in answers]

    def growth(name, **labels):
        return total(after, name, **labels) - total(before, name, **labels)

    assert growth("vllm:prompt_tokens_total") == 300
    assert growth("vllm:generation_tokens_total") == 18
    assert growth("vllm:inter_token_latency_seconds_count") == 16
    assert growth("vllm:request_success_total", finished_reason="length") == 2
    assert growth("vllm:time_to_first_token_seconds_bucket", le="+Inf") == 2
    assert growth("clusterctl_transferred_bytes_total") == sum(route["transferred_bytes"] for route in routes) > 0
    assert growth("clusterctl_cache_hit_tokens_total") == routes[1]["cached_tokens"] > 0
    assert growth("clusterctl_step_seconds_total", role="prefill") > 0
    for name, field in (
        ("vllm:request_queue_time_seconds", "queue_ms"),
        ("vllm:request_prefill_time_seconds", "prefill_ms"),
        ("clusterctl_handoff_time_seconds", "handoff_ms"),
    ):
        assert growth(f"{name}_count") == 2
        assert 1e3 * growth(f"{name}_sum") == pytest.approx(sum(route[field] for route in routes), abs=0.2)
    assert "private" not in repr(after)


def test_every_query_of_the_dashboard_finds_its_series_and_labels(tiny_cluster):
    samples = scrape(f"{tiny_cluster.http_url}/metrics")
    [model] = {sample.labels["model_name"] for sample in samples}

    def labels_of(node):
        """Return the labels that the result of an expression has."""
        match type(node).__name__:
            case "VectorSelector":
                wanted = {matcher.name: matcher.value for matcher in node.matchers.matchers}
                total(samples, node.name, **wanted)
                return {label for sample in samples if sample.name == node.name for label in sample.labels}
            case "MatrixSelector":
                assert node.vector_selector.name.endswith(("_total", "_bucket")), "only a counter has a rate"
                return labels_of(node.vector_selector)
            case "AggregateExpr":
                kept = set(node.modifier.labels if node.modifier else ())
                assert kept <= labels_of(node.expr)
                return kept
            case "BinaryExpr":
                return labels_of(node.lhs) | labels_of(node.rhs)
            case "Call":
                labels = labels_of(node.args[-1])
                assert node.func.name == "rate" or (node.func.name == "histogram_quantile" and "le" in labels)
                return labels - {"le"} if node.func.name != "rate" else labels
        raise AssertionError(node)

    targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
    assert len(targets) > 20
    for target in targets:
        query = target["expr"].replace("$model", model).replace("$__rate_interval", "1m")
        for label in labels_of(promql_parser.parse(query)):
            assert "{{" + label + "}}" in target["legendFormat"], "its lines could not be told apart"


def test_the_manual_lists_every_metric(tiny_cluster):
    page = (ROOT / "docs/metrics.md").read_text()
    names = {sample.name for sample in scrape(f"{tiny_cluster.http_url}/metrics")}
    listed = {name.removesuffix("_bucket").removesuffix("_sum").removesuffix("_count") for name in names}
    assert not [name for name in listed if f"`{name}`" not in page]


def test_rays_export_has_the_same_figures_on_loopback(tiny_cluster):
    complete(tiny_cluster, "hello")
    url = tiny_cluster.status()["endpoints"]["ray_metrics"]
    assert url.startswith("http://127.0.0.1:")
    token = {"authorization": "Bearer " + (tiny_cluster.home / "default/dashboard.token").read_text()}
    own = scrape(f"{tiny_cluster.http_url}/metrics")
    # The bottleneck changes by the mere passing of time, and the stores' bytes as leases end.
    lasting = [sample for sample in own if sample.name.endswith(("_total", "_bucket", "_sum", "_count"))]

    def mirrored():
        by_name = {}
        for sample in scrape(url, headers=token):
            by_name.setdefault(sample.name, []).append(sample)
        return all(
            any(
                sample.labels.items() <= copy.labels.items()
                and (sample not in lasting or math.isclose(copy.value, sample.value))
                for copy in by_name.get("ray_" + sample.name.replace(":", "_"), ())
            )
            for sample in own
        )

    wait_until(mirrored)


def test_rays_agent_takes_a_free_port_so_that_a_second_clusters_dashboard_has_logs_too(tiny_cluster):
    run_folder = Path(json.loads((tiny_cluster.home / "default/state.json").read_text())["run_folder"])
    log = run_folder / "ray/session_latest/logs/dashboard_agent.log"
    [port] = wait_until(lambda: re.findall(r"agent http address: 127.0.0.1:(\d+)", log.read_text()))
    assert int(port) != 52365


def test_one_id_joins_the_logs_of_router_prefill_and_decode(tiny_cluster):
    other, request_id = (complete(tiny_cluster, "hello").headers["x-request-id"] for _ in range(2))

    def lines():
        found = tiny_cluster.cli("logs", "--request", request_id).stdout.splitlines()
        return len(found) >= 3 and found

    prefill, decode, router = wait_until(lines)
    assert "prefill-0" in prefill and "decode-0" in decode and "router" in router
    assert all(request_id in line and other not in line for line in (prefill, decode, router))


def test_status_tells_of_the_last_seconds_and_the_bottleneck(tiny_cluster):
    def measured():
        complete(tiny_cluster, "hello")
        status = tiny_cluster.status()
        return status["recent"]["token_gap_mean_s"] is not None and status

    status = wait_until(measured)
    assert (status["recent"]["prefill"]["workers"], status["recent"]["decode"]["workers"]) == (1, 1)
    assert set(status["bottleneck"]) == {"part", "reason"}
    assert "Bottleneck: " in tiny_cluster.cli("status").stdout


def test_a_full_decode_pool_is_named_and_refusals_are_counted_behind_the_key():
    name = 'odd "name"\\'
    with (
        LocalCluster(tiny_checkpoint(), max_num_seqs=1, max_queued=1) as cluster,
        running_frontends(cluster.config, cluster.router, cluster.loop, api_keys=("k",), served_model_names=(name,))
        as served,
    ):  # fmt: skip

        async def crowd():
            """One runs and one waits."""
            dispatcher, frontend = cluster.dispatcher, cluster.frontend
            with frontend.submit(request("a")), frontend.submit(request("b")):
                while not dispatcher.status().queued:
                    await asyncio.sleep(0)
                with pytest.raises(RequestError), frontend.submit(request("c")) as refused:
                    await anext(refused)
                return dispatcher.status().bottleneck

        assert cluster.call(crowd()).part == "decode"
        assert served.http.get("/metrics").status_code == 401
        samples = scrape(f"{served.url}/metrics", headers={"authorization": "Bearer k"})
    assert total(samples, "clusterctl_requests_refused_total", model_name=name) == 1
    assert total(samples, "clusterctl_requests_cancelled_total") == 2


def test_rejections_are_counted_by_code_and_usage_by_the_name_of_the_key(tmp_path, caplog):
    caplog.set_level("INFO", "clusterctl.requests")
    (tmp_path / "keys").write_text("search: k\nunnamed\n")
    key, prompt = {"authorization": "Bearer k"}, {"prompt": [5, 6, 7], "max_tokens": 2, "ignore_eos": True}
    with (
        LocalCluster(tiny_checkpoint()) as cluster,
        running_frontends(cluster.config, cluster.router, cluster.loop, api_key_file=str(tmp_path / "keys")) as served,
    ):
        post = partial(served.http.post, "/v1/completions")
        answers = [
            post(json=prompt, headers=key),
            post(json=prompt, headers={"x-api-key": "unnamed"}),
            post(json=prompt),
        ]
        answers += [
            post(json=prompt | bad, headers=key) for bad in ({"logit_bias": {"private": 1}}, {"model": "private"})
        ]
        answers.append(served.http.get("/private"))
        samples = scrape(f"{served.url}/metrics", headers=key)
    assert [answer.status_code for answer in answers] == [200, 200, 401, 400, 404, 404]
    rejected = {
        each.labels["code"]: each.value for each in samples if each.name == "clusterctl_requests_rejected_total"
    }
    assert rejected == {"invalid_api_key": 1, "invalid_request": 2, "model_not_found": 1}
    used = [
        total(samples, f"clusterctl_key_{what}_total") for what in ("requests", "prompt_tokens", "generation_tokens")
    ]
    assert used == [1, 3, 2]
    lines = [json.loads(record.message) for record in caplog.records if record.name == "clusterctl.requests"]
    assert [line["key"] for line in lines] == ["search", None, None, "search", "search", None]
    assert [line["param"] for line in lines[3:5]] == ["logit_bias", "model"] and "private" not in json.dumps(lines)


def request(name):
    return EngineRequest(name, [5, 6, 7], Sampling(200))
