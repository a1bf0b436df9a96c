"""Prometheus's own tool checks our metrics, and evaluates the alert rules on series from a real cluster's scrapes."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.clusters import wait_until
from tests.support.frontends import http_client
from tests.support.metrics import scrape, series, total

pytestmark = pytest.mark.skipif(not (shutil.which("promtool") or os.environ.get("CI")), reason="no promtool on PATH")
ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "deploy/prometheus"
GROUPS = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
RULES = {rule["alert"]: rule for group in GROUPS for rule in group["rules"]}
JOB = yaml.safe_load((FOLDER / "prometheus.yml").read_text())["scrape_configs"][0]["job_name"]
MINUTES, REQUESTS, PROMPT_TOKENS = 20, 4, 100  # Each minute repeats the traffic between the two scrapes.

# Each fault gives some series another value, which for a counter is its growth in a minute.
FAULTS = {
    "ClusterctlDown": [("up", {}, 0)],
    "ClusterctlModelNotReady": [("clusterctl_model_ready", {}, 0), ("vllm:kv_cache_usage_perc", {}, 1)],
    "ClusterctlRequestsFailing": [("clusterctl_requests_failed_total", {}, 1)],
    "ClusterctlWorkersMissing": [("clusterctl_workers_missing", {}, 1)],
    "ClusterctlProcessesRestarting": [("clusterctl_processes_lost_total", {"process": "worker"}, 1)],
    "ClusterctlRouterTasksFailing": [("clusterctl_task_failures_total", {}, 1)],
    "ClusterctlQueueLong": [("vllm:num_requests_waiting", {}, 1), ("vllm:request_queue_time_seconds_count", {}, 0)],
    "ClusterctlRequestsShed": [("clusterctl_requests_shed_total", {}, 1)],
    "ClusterctlObjectivesMissed": [("clusterctl_objective_requests_total", {"verdict": "missed"}, 1)],
    "ClusterctlKVNearlyFull": [("vllm:kv_cache_usage_perc", {}, 0.95)],
    "ClusterctlKVRecomputed": [("clusterctl_recomputed_tokens_total", {}, PROMPT_TOKENS)],
    "ClusterctlStoreDown": [("clusterctl_store_up", {}, 0)],
}
HARMLESS = {
    "the traffic as it was": [],
    "a queue that moves": [("vllm:num_requests_waiting", {}, 1)],
    "a tenant over its limit": [("clusterctl_requests_refused_total", {}, 100)],
    "a few slow requests": [
        ("clusterctl_objective_requests_total", {"verdict": "met"}, 0),
        ("clusterctl_objective_requests_total", {"verdict": "missed"}, 1),
    ],
    "sleep": [
        ("clusterctl_model_asleep", {}, 1),
        ("clusterctl_workers", {}, 0),
        ("clusterctl_requests_total", {}, 0),
        ("clusterctl_objective_requests_total", {}, 0),
        ("vllm:request_queue_time_seconds_count", {}, 0),
        ("vllm:prompt_tokens_total", {}, 0),
    ],
}


def promtool(*arguments, **options):
    return subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)


def is_counter(sample):
    return sample.name.endswith(("_total", "_count", "_sum"))


def healthy_minute(cluster):
    """Return a scrape of the metrics port after some traffic, in which a counter has only its growth."""
    before = scrape(f"{cluster.http_url}/metrics")
    patient = {"x-llm-d-slo-ttft-ms": "600000", "x-llm-d-slo-tpot-ms": "600000"}
    with http_client(cluster.http_url, headers=patient) as http:
        for number in range(REQUESTS):
            body = {"prompt": [10 + number] * PROMPT_TOKENS, "max_tokens": 1}
            http.post("/v1/completions", json=body).raise_for_status()

    def after():
        samples, name = scrape(cluster.metrics_url), "clusterctl_objective_requests_total"
        return total(samples, name) >= total(before, name) + REQUESTS and samples

    def growth(sample):
        return sample.value - sum(each.value for each in series(before, sample.name, **sample.labels))

    samples = [each for each in wait_until(after) if not each.name.endswith("_bucket")]
    samples.append(samples[0]._replace(name="up", labels={}, value=1))  # Prometheus adds this one.
    return [each._replace(value=growth(each)) if is_counter(each) else each for each in samples]


def input_series(samples, changes):
    for name, labels, value in changes:
        changed = series(samples, name, **labels)
        assert changed, f"the cluster has no series {name} with {labels}"
        samples = [each._replace(value=value) if each in changed else each for each in samples]
    for sample in samples:
        labels = sample.labels | {"job": JOB, "instance": "host:8001"}
        selector = ",".join(f'{name}="{value}"' for name, value in labels.items())
        values = f"0+{sample.value:f}" if is_counter(sample) else f"{sample.value:f}+0"
        yield {"series": f"{sample.name}{{{selector}}}", "values": f"{values}x{MINUTES}"}


def expecting(query, alerts):
    samples = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts]
    return {"expr": f"count by (alertname) ({query})", "eval_time": f"{MINUTES}m", "exp_samples": samples}


def test_each_rule_fires_on_its_own_fault_alone_and_none_on_a_healthy_cluster(tiny_cluster, tmp_path):
    assert FAULTS.keys() == RULES.keys()
    samples, cases = healthy_minute(tiny_cluster), []
    for name, changes in (FAULTS | HARMLESS).items():
        checks = [expecting("ALERTS", [name] if name in FAULTS else [])]  # Those that are pending count too.
        if name in FAULTS:
            quoted = re.findall(r"\$labels\.(\w+)", str(RULES[name]["annotations"]))
            has_labels = "".join(f',{label}!=""' for label in quoted)
            checks.append(expecting(f'ALERTS{{alertstate="firing"{has_labels}}}', [name]))
        cases.append({"name": name, "input_series": list(input_series(samples, changes)), "promql_expr_test": checks})
    tests = {"rule_files": [str(FOLDER / "alerts.yml")], "tests": [case | {"interval": "1m"} for case in cases]}
    (tmp_path / "tests.yml").write_text(yaml.safe_dump(tests))
    done = promtool("test", "rules", tmp_path / "tests.yml")
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_objects_only_to_the_colon_in_vllms_names(tiny_cluster):
    for url in (tiny_cluster.metrics_url, f"{tiny_cluster.http_url}/metrics"):
        with http_client(url) as http:
            done = promtool("check", "metrics", input=http.get(url).text)
        assert done.stderr
        for objection in done.stderr.splitlines():
            assert re.fullmatch(r"vllm:\w+ metric names should not contain ':'", objection)


def test_the_configuration_loads_all_the_rules_and_the_manual_lists_them():
    done = promtool("check", "config", FOLDER / "prometheus.yml")
    assert done.returncode == 0 and f"{len(RULES)} rules found" in done.stdout, done.stderr
    listed = re.findall(r"^\| `(Clusterctl\w+)` \| (\w+) \|", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)
    assert dict(listed) == {name: rule["labels"]["severity"] for name, rule in RULES.items()}
