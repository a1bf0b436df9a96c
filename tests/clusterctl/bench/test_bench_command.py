import asyncio
import json
import re
from html.parser import HTMLParser
from itertools import count
from unittest.mock import AsyncMock

import pytest
from rich.progress import Progress
from typer.testing import CliRunner

from clusterctl.__main__ import app
from clusterctl.bench import compare, layouts, measure, search
from clusterctl.bench.client import ClientOptions, Server
from clusterctl.bench.results import Goodput, LatencySlos
from clusterctl.bench.texts import PROMPTS
from clusterctl.bench.workloads import synthetic
from clusterctl.errors import UsageError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.scripted_server import scripted_server, whole_answer

SMALL = ("--requests", 10, "--input-tokens", 32, "--output-tokens", 4)


@pytest.fixture
def bench(tmp_path):
    """Runs the command. Gives what it printed, the JSON report and the HTML report."""

    def run(*arguments):
        command = ["bench", *([] if "--out" in arguments else ["--out", tmp_path / "report"]), *arguments]
        result = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout, json.loads((tmp_path / "report.json").read_text()), (tmp_path / "report.html").read_text()

    return run


@pytest.fixture
def default_cluster(tiny_cluster, monkeypatch):
    monkeypatch.setenv("CLUSTERCTL_HOME", str(tiny_cluster.home))


def only_run(report):
    ((run,),) = (result["runs"] for result in report["results"])
    return run


def tags(page):
    parser, found = HTMLParser(), []
    parser.handle_starttag = lambda tag, attributes: found.append(tag)
    parser.feed(page)
    return found


@pytest.mark.parametrize("form", ["ids", "text", "chat"])
def test_a_cluster_is_measured_in_each_prompt_form(bench, default_cluster, form):
    printed, report, _ = bench("--prompt-form", form, "--rate", 50, "--json", *SMALL)
    run = only_run(report)
    assert json.loads(printed) == report and report["version"] == 2
    assert [(record["output_tokens"], record["error"]) for record in run["records"]] == [(4, None)] * 10
    assert 0 < run["ttft_ms"]["p50"] <= run["ttft_ms"]["max"] < run["latency_ms"]["max"]
    if form == "ids":
        assert (run["prompt_tokens"], run["cached_tokens"]) == (320, 0)
    assert report["results"][0]["cluster"].startswith("1 prefill and 1 decode workers") and "GiB" in report["machine"]


def test_a_replayed_trace_hits_its_ceiling_each_time(bench, tiny_cluster, tmp_path, monkeypatch):
    prompts = [[0, 1, 2], [0, 1, 3], [4, 5], [0, 1, 2, 6], [4, 7]]
    lines = [json.dumps({"timestamp": 7 * at, "output_length": 20, "hash_ids": ids}) for at, ids in enumerate(prompts)]
    (tmp_path / "trace.jsonl").write_text("\n".join(lines))
    monkeypatch.setenv("CLUSTERCTL_ADMIN_KEY", tiny_cluster.endpoint.admin_key)
    for target in (("--url", tiny_cluster.http_url + "/v1/"), ("--address", tiny_cluster.grpc_address)):
        printed, report, _ = bench(*target, "--trace", tmp_path / "trace.jsonl", "--concurrency", 1)
        assert [record["cached_tokens"] for record in only_run(report)["records"]] == [0, 128, 0, 192, 64]
        assert "The ceiling is 384, so 100.0% of it was reached" in printed


def test_prompts_that_are_too_long_are_failures_with_the_cluster_s_cause(bench, default_cluster, tmp_path):
    with pytest.raises(UsageError, match="every request failed"):
        bench("--requests", 3, "--input-tokens", 50_000)
    ((cause, times),) = only_run(json.loads((tmp_path / "report.json").read_text()))["failures"].items()
    assert re.match("HTTP 400: .*50,?000", cause) and times == 3


@pytest.mark.cluster
def test_a_comparison_measures_the_clusters_that_start_and_reports_those_that_do_not(bench, tmp_path, monkeypatch):
    good, bad, chosen = layouts.auto_layout(2, LatencySlos(itl_ms=30_000)), layouts.Layout("always", 0, 2), []

    def only_a_bad_rival(status, *arguments):  # Each start takes several seconds.
        assert all(worker["costs"]["alone"]["step_s"] > 0 for worker in status["workers"])
        chosen[:] = layouts.rivals(status, *arguments)
        return [layouts.Rival(bad, 1.0)]

    monkeypatch.setattr(compare, "rivals", only_a_bad_rival)
    monkeypatch.setenv("CLUSTERCTL_HOME", str(tmp_path / "home"))
    (tmp_path / "up.yaml").write_text("dtype: float32\nserved-model-name: tiny\nworker-timeout: 60\n")
    shared = "--model", tiny_checkpoint(), "--config", tmp_path / "up.yaml"
    printed, report, page = bench("--compare", *shared, "--itl-slo=30s", "--concurrency=2", *SMALL)
    assert {rival.layout.disaggregate for rival in chosen} == {"always", "never"}
    measured, failed = report["results"]
    assert (measured["name"], measured["model"], measured["runs"][0]["failed"]) == (good.flags, "tiny", 0)
    assert "needs a prefill worker" in failed["error"]
    command = f"clusterctl up {good.flags} --model {tiny_checkpoint()} --config {tmp_path / 'up.yaml'}"
    for text in (printed, page):
        assert f"Recommended: {command}" in text and "Not measured" in text


def test_the_search_lengthens_its_runs_and_finds_where_a_server_starts_to_refuse(bench, monkeypatch):
    monkeypatch.setattr(search, "SUSTAINED_SHARE", 0)  # A busy machine must not decide which runs pass.
    monkeypatch.setattr(search, "RUN_LENGTH", 10)
    calls = count()

    def script(body):  # five trial requests, then two good runs
        return whole_answer(body) if next(calls) < 5 + 10 + 20 else (429, "busy")

    with scripted_server(script) as (url, received):
        printed, report, page = bench("--url", url, "--ttft-slo=1m", "--tpot-slo=20s", "--itl-slo=30s", *SMALL[2:])
    (result,) = report["results"]
    assert report["objectives"] == {"ttft_ms": 60_000, "tpot_ms": 20_000, "itl_ms": 30_000}
    assert [run["met_share"] for run in result["runs"]] == [1, 1, 0, 0, 0, 0]
    assert [run["requests"] for run in result["runs"]] == [10, 20, 40, 28, 24, 22]
    assert result["goodput"]["rate"] == result["runs"][1]["load"]["rate"]
    assert len({tuple(body["prompt"][:16]) for _, _, body in received}) == len(received)
    assert "Goodput: " in printed and tags(page).count("svg") == 7


def test_a_comparison_stops_sending_once_a_run_cannot_pass(monkeypatch):
    monkeypatch.setattr(measure, "own_rate", AsyncMock(return_value=100))
    calls, requests = count(), synthetic("chat", 100, 8, 2)
    estimate = search.Estimate(rate=40, lowest_rate=50)
    plan = measure.BenchPlan(requests, None, None, LatencySlos(60_000), 0, ClientOptions(), estimate)
    with scripted_server(lambda body: whole_answer(body) if next(calls) < 4 else (429, "busy")) as (url, _):
        result = asyncio.run(measure.measure("server", Server(url), plan, Progress(disable=True)))
    (run,) = result.runs
    assert search.MIN_REQUESTS <= run.requests == run.failed < 100
    assert result.goodput == Goodput(0, 50)


def test_a_search_with_a_few_requests_keeps_to_them_and_names_no_goodput(bench):
    with scripted_server() as (url, _):
        printed, report, _ = bench("--url", url, "--itl-slo=1m", *SMALL)
    (result,) = report["results"]
    assert {run["requests"] for run in result["runs"]} == {10} and result["goodput"]["too_short"]
    assert "too short to find the goodput" in printed and "Goodput: " not in printed


def test_a_trace_with_no_load_given_goes_at_the_server_s_own_pace(bench, tmp_path):
    (tmp_path / "trace.jsonl").write_text(
        "".join(f'{{"timestamp": {hour * 3_600_000}, "output_length": 1, "hash_ids": [1]}}\n' for hour in range(3))
    )
    with scripted_server() as (url, _):
        printed, report, _ = bench("--url", url, "--trace", tmp_path / "trace.jsonl", "--block-tokens", 16)
    run = only_run(report)
    assert (run["requests"], run["failed"], run["cached_tokens"], run["ceiling_tokens"]) == (3, 0, None, 32)
    assert "does not report cache hits" in printed


def test_a_server_s_words_stay_text_and_the_page_needs_nothing_else(bench):
    calls, words = count(), "<script>alert(1)</script> [/bold] :smile:"

    def script(body):
        return (500, words) if next(calls) in (6, 7) else whole_answer(body)

    with scripted_server(script, model="<img src=x>\x1b[2J") as (url, _):
        printed, _, page = bench("--url", url, *SMALL)
    assert f"2 failed with: HTTP 500: {words}" in printed and "\x1b[2J" not in printed
    assert "&lt;script&gt;alert(1)" in page
    assert not {"script", "img", "link", "a"} & set(tags(page))


def test_only_the_key_meant_for_a_url_goes_to_it_and_no_report_holds_it(bench, monkeypatch):
    monkeypatch.setenv("CLUSTERCTL_API_KEY", "for-the-cluster")
    with scripted_server() as (url, received):
        bench("--url", url, *SMALL)
        assert {headers["Authorization"] for _, headers, _ in received} == {None}
        monkeypatch.setenv("CLUSTERCTL_BENCH_KEY", "for-the-url\n")
        outputs = bench("--url", url, *SMALL)
    assert received[-1][1]["Authorization"] == "Bearer for-the-url"
    assert "for-the-url" not in str(outputs)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--url URL --rate 1 --concurrency 2", "--concurrency cannot be used with --rate"),
        ("--url URL --compare", "--url cannot be used with --compare"),
        ("--url URL --workers 3", "--workers cannot be used without --compare"),
        ("--url URL --trace missing.jsonl", "cannot read the trace"),
        ("--url URL --out missing/report", "cannot write reports"),
        ("--url URL/elsewhere", "cannot read .*/elsewhere/v1/models .HTTP 404"),
        ("--url URL?key=1", "--url must look like"),
        ("--url URL", "a trial request failed .HTTP 401: who are you"),
        ("--name never-started", "no cluster named"),
        ("--compare --config missing.yaml", "cannot read"),
    ],
)
def test_a_mistake_is_one_line_with_its_cause(bench, arguments, cause):
    with scripted_server(lambda body: (401, "who are you")) as (url, _), pytest.raises(UsageError, match=cause):
        bench(*arguments.replace("URL", url).split())


def test_real_text_goes_to_the_chat_route_with_a_salt_for_each_request_and_may_end_early(bench):
    with scripted_server(lambda body: whole_answer(body | {"max_tokens": 3})) as (url, received):
        _, report, _ = bench("--url", url, "--workload", "edit", "--requests", 6)
    sent = [(path, body) for path, _, body in received if "cache_salt" in body]
    assert {path for path, _ in sent} == {"/v1/chat/completions"}
    assert {body["messages"][0]["content"] for _, body in sent} == set(PROMPTS["edit"])
    assert len({body["cache_salt"] for _, body in sent}) == 6
    assert not any("ignore_eos" in body for _, body in sent)
    assert (only_run(report)["failed"], only_run(report)["short"]) == (0, 0)
