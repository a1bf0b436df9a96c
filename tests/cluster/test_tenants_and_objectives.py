"""A config file's tenants and objectives take effect in a real cluster, through several frontends."""

import json
import re

import httpx
import openai
import pytest

from clusterctl.batch.session import run_batch
from clusterctl.bench.client import Server
from clusterctl.launch.state import StateFolder
from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import Foreground

pytestmark = pytest.mark.cluster
CONFIG = """\
prefill: 0
disaggregate: never
frontends: 2
ttft-slo: 10m
api-key-file: keys.txt
tenants:
  nightly: {max-concurrency: 2}
  trial: {tokens-per-minute: 20}
"""


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    home = tmp_path_factory.mktemp("tenants")
    (home / "keys.txt").write_text("nightly: nightly-key\ntrial: trial-key\n")
    (home / "cluster.yaml").write_text(CONFIG)
    with Foreground(home, "--model", tiny_checkpoint(), "--dtype=float32", "--config", home / "cluster.yaml") as up:
        up.wait_for_output("Serving")
        up.endpoint = StateFolder("default", up.folder).endpoint()
        yield up


def tenant(up, name):
    return next(each for each in json.loads(up.call("status", "--json").stdout)["tenants"] if each["name"] == name)


def test_up_and_status_say_which_objectives_were_measured(up):
    for text in (up.output, up.call("status").stdout):
        assert re.search(r"^Objectives: TTFT 600 s, ITL [\d.]+ m?s \(from measured costs\)$", text, re.MULTILINE)


def test_the_token_rate_holds_over_all_frontends(up):
    def complete():
        with openai.OpenAI(base_url=f"{up.endpoint.http}/v1", api_key="trial-key", max_retries=0) as client:
            return client.completions.create(model="", prompt=[5] * 20, max_tokens=20, extra_body={"ignore_eos": True})

    complete()
    for _ in range(4):
        with pytest.raises(openai.RateLimitError) as refused:
            complete()
        assert refused.value.code == "rate_limited" and 1 <= int(refused.value.response.headers["retry-after"]) <= 60
    too_large = httpx.post(
        f"{up.endpoint.http}/v1/completions", json={"prompt": [5] * 21}, headers={"x-api-key": "trial-key"}, timeout=120
    )
    assert too_large.status_code == 413
    trial = tenant(up, "trial")
    assert (trial["generated_tokens"], trial["refusals"]) == (20, {"rate_limited": 4})
    assert (trial["requests"], trial["met"] + trial["missed"]) == (1, 1)
    assert json.loads(up.call("status", "--json").stdout)["counters"]["failed"] == 0


def test_a_batch_and_a_call_of_many_prompts_finish_under_a_limit_on_concurrency(up, tmp_path):
    body = {"max_tokens": 8, "ignore_eos": True}
    lines = [{"custom_id": f"r{n}", "url": "/v1/completions", "body": body | {"prompt": [5, n + 6]}} for n in range(30)]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with httpx.Client(base_url=up.endpoint.http, headers={"x-api-key": "nightly-key"}, timeout=120) as http:
        http.post("/v1/completions", json=body | {"prompt": [[5], [6], [7]]}).raise_for_status()
    run_batch(source, tmp_path / "out.jsonl", Server(up.endpoint.http, api_key="nightly-key"), None, 60)
    assert [json.loads(line)["error"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == [None] * 30
    assert tenant(up, "nightly")["generated_tokens"] == 33 * 8
