"""One call that wants every batch slot twice over locks nobody out of a real cluster."""

import json
import re

import httpx
import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import TestCluster, wait_until
from tests.support.doc_examples import ROOT

pytestmark = pytest.mark.cluster
CHOICES, FLOOD_TOKENS = 128, 2000


def test_128_choices_on_two_prompts_lock_out_neither_another_key_nor_a_higher_priority(tmp_path):
    (example,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/tenants.md").read_text(), re.DOTALL)
    (tmp_path / "cluster.yaml").write_text(example)
    (tmp_path / "keys.txt").write_text("nightly: nightly-key\nother: other-key\n")
    flags = {"prefill": 0, "disaggregate": "never", "max_num_seqs": CHOICES, "num_blocks": 17_000, "speculate": "off"}
    body = {"ignore_eos": True, "temperature": 1, "seed": 1, "return_token_ids": True}
    with (
        TestCluster(tmp_path, model=tiny_checkpoint(), config=tmp_path / "cluster.yaml", **flags) as cluster,
        httpx.Client(base_url=cluster.http_url, headers={"x-api-key": "nightly-key"}, timeout=120) as http,
    ):

        def complete(key, priority):
            small = body | {"prompt": [7, 8], "max_tokens": 4, "priority": priority}
            response = http.post("/v1/completions", json=small, headers={"x-api-key": key}).raise_for_status()
            return response.json()["choices"][0]["token_ids"]

        def is_full():
            status = cluster.status()
            return (status["workers"][0]["running"], status["queued"]) == (CHOICES, 1)

        alone = complete("other-key", 0)
        flood = body | {"prompt": [[5], [6]], "n": CHOICES, "max_tokens": FLOOD_TOKENS, "priority": 5, "stream": True}
        with http.stream("POST", "/v1/completions", json=flood) as response:
            lines = response.iter_lines()
            assert json.loads(next(lines).removeprefix("data: "))["choices"]
            for key, priority in (("other-key", 100), ("nightly-key", 0)):
                wait_until(is_full)
                assert complete(key, priority) == alone
            assert cluster.status()["counters"]["preemptions"] == 2
            lines.close()
