"""The answer, the log and the counters agree on what a client got."""

import json
import logging

import pytest

from llm_engine.speculation.policy import StepCost
from tests.support.checkpoints import tiny_checkpoint
from tests.support.frontends import running_frontends
from tests.support.local_cluster import LocalCluster, random_prompt


@pytest.mark.slow
def test_tokens_that_follow_a_stop_string_in_the_same_step_count_nowhere(monkeypatch, caplog):
    monkeypatch.setattr(StepCost, "growth", lambda self, rows: 1.001)  # Every draft pays.
    caplog.set_level(logging.INFO, "clusterctl.requests")
    with (
        LocalCluster(tiny_checkpoint(), stores=(), prefill=0, disaggregate="never", speculate="ngram") as cluster,
        running_frontends(cluster.config, cluster.router, cluster.loop) as served,
    ):
        request = {"prompt": random_prompt(40), "temperature": 0, "max_tokens": 12}
        whole = served.http.post("/v1/completions", json=request).json()["choices"][0]["text"]
        before = cluster.status().counters
        cut = served.http.post("/v1/completions", json=request | {"stop": whole[8:14], "prediction": whole}).json()
        after = cluster.status().counters
    got, details = cut["usage"]["completion_tokens"], cut["usage"]["completion_tokens_details"]
    logged = json.loads([record for record in caplog.records if record.name == "clusterctl.requests"][-1].message)
    assert (logged["completion_tokens"], logged["choices"][0]["finish_reason"]) == (got, "stop")
    assert after.generated_tokens - before.generated_tokens == got < 12
    # The first token is the prefill's, and the first answer was the draft of all the others.
    assert details["accepted_prediction_tokens"] == after.accepted_tokens - before.accepted_tokens == got - 1 > 0
