"""A real cluster takes images, and goes on without the worker that encodes them."""

import os
import signal

import pytest

from tests.support.clusters import TestCluster
from tests.support.vision_models import picture, reference_greedy, user_turn, vision_checkpoint

pytestmark = pytest.mark.cluster
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


def test_an_image_is_encoded_once_and_answered_as_transformers_does_even_after_a_death(tmp_path):
    folder = vision_checkpoint("qwen3_vl")
    first, second = ([user_turn(picture(seed=1), question)] for question in ("What is it?", "Is it red?"))
    other = [user_turn(picture(seed=2), "What is it?")]
    flags = {"model": str(folder), "device": "cpu", "dtype": "float32", "disaggregate": "always"}
    with TestCluster(tmp_path, **flags) as cluster, cluster.client() as client:
        replies = [client.chat(messages, **GREEDY) for messages in (first, second)]
        assert [reply.route.image_workers for reply in replies] == [["prefill-0"], []]
        assert all(reply.route.disaggregated and not reply.route.recomputed_tokens for reply in replies)

        [prefill] = [worker for worker in cluster.status()["workers"] if worker["role"] == "prefill"]
        os.kill(prefill["pids"][0], signal.SIGKILL)
        replies.append(client.chat(other, **GREEDY))
        assert len(replies[-1].route.image_workers) == 1
    assert [reply.token_ids for reply in replies] == [
        reference_greedy(folder, each, 6) for each in (first, second, other)
    ]
