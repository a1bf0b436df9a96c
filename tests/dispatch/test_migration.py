"""A worker that dies or is drained costs a pause and never a token."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest

from llm_engine.spec.errors import RequestError
from llm_engine.text.grammar.build import build_grammar
from tests.support.checkpoints import tiny_checkpoint
from tests.support.local_cluster import LocalCluster, random_prompt, wait_until

pytestmark = pytest.mark.slow
PROMPT = random_prompt(150)
REQUESTS = {
    "greedy": {},
    "seeded samples": {"temperature": 1.0, "seed": 5, "n": 3, "presence_penalty": 0.5, "logprobs": 2},
    "structured": {"temperature": 1.0, "grammar": build_grammar("regex", "([a-m][0-9][n-z] ){400}")},
}


@contextmanager
def slowed(*workers, after_steps):
    """The workers' models crawl from that step on, so that a test can act in mid-stream."""
    hurry = threading.Event()
    for worker in workers:

        def forward(batch, real=worker.model.forward, steps=iter(range(10**9))):  # noqa: B008
            if next(steps) >= after_steps:
                hurry.wait(0.3)
            return real(batch)

        worker.model.forward = forward
    try:
        yield
    finally:
        hurry.set()


@pytest.fixture(params=["llama", "gemma3_text"])
def local(request):
    with LocalCluster(tiny_checkpoint(request.param), decode=2, token_budget=32) as cluster:
        yield cluster


def interrupt(cluster, options, fault):
    """Return the interrupted reply, and an undisturbed one."""
    decoders = [worker for name, worker in cluster.workers.items() if name.startswith("decode")]
    with slowed(*decoders, after_steps=70):
        stream = cluster.submit(PROMPT, 120, **options).wait_for(70)
        fault(victim := stream.route.decode_worker)
    stream.result()
    assert stream.route.decode_worker != victim
    assert (stream.route.events[0].kind, stream.route.events[0].worker) == ("migration", victim)
    undisturbed = cluster.generate(PROMPT, 120, cache_salt="apart", **options)
    cluster.wait_until_at_rest()
    return stream, undisturbed


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_stream_outlives_its_decode_worker_and_reuses_the_stores_kv(local, kind):
    reply, undisturbed = interrupt(local, REQUESTS[kind], local.kill)
    assert reply.tokens == undisturbed.tokens
    assert all(0 < route.recomputed_tokens < 128 for route in reply.routes)


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_drain_recomputes_nothing(local, kind):
    reply, undisturbed = interrupt(local, REQUESTS[kind], lambda name: local.call(local.dispatcher.drain(name)))
    assert reply.tokens == undisturbed.tokens
    assert local.status().counters.recomputed_tokens == 0


def test_a_prompt_outlives_its_prefill_worker_and_the_decode_pool_stands_in(local):
    with slowed(local.workers["prefill-0"], after_steps=2):
        stream = local.submit(random_prompt(600))
        wait_until(lambda: local.status().stores[0].leased_bytes and local.status().workers[0].running)
        local.kill("prefill-0")
    assert stream.result().token_ids == local.generate(random_prompt(600), cache_salt="apart").token_ids
    assert stream.route.reason == "the prefill pool is empty"
    assert local.router.degraded == ["prefill-0 is being replaced"]
    local.wait_until_at_rest()


def test_cancelled_requests_hold_nothing_though_their_prefill_worker_never_answers():
    with LocalCluster(tiny_checkpoint(), num_blocks=64, token_budget=16) as cluster:
        with slowed(cluster.workers["prefill-0"], after_steps=0):
            streams = [cluster.submit(random_prompt(300, seed)) for seed in range(3)]
            wait_until(lambda: cluster.status().workers[1].blocks_held == 3 * 19)
            for stream in streams:
                stream.cancel()
            cluster.kill("prefill-0")
        cluster.wait_until_at_rest()
        cluster.start_worker("prefill-0")
        assert cluster.generate(random_prompt(1016)).route.transferred_tokens == 1016


def test_a_hung_step_is_noticed_but_a_slow_one_is_not_taken_for_it(monkeypatch):
    monkeypatch.setattr("router.dispatch.worker_registry.STALL_TIMEOUTS", 0.01)  # 1.2 s
    with LocalCluster(tiny_checkpoint(), prefill=0, decode=2) as cluster:
        model, release, hung = cluster.workers["decode-0"].model, threading.Event(), threading.Event()

        class Slow:
            kv, progress = model.kv, 0

            def step(self, batch, tasks):
                for _ in range(20 if batch.positions[0] == 0 else 0):
                    self.progress += 1
                    release.wait(0.1)
                if batch.positions[0] > len(PROMPT):
                    hung.set()
                    release.wait(60)
                return model.step(batch, tasks)

        cluster.workers["decode-0"].node._steps.runner.model = Slow()
        try:
            reply = cluster.generate(PROMPT)
        finally:
            release.set()
        assert hung.is_set()
        assert [(name, "no progress" in cause) for name, cause in cluster.lost] == [("decode-0", True)]
        assert reply.token_ids == cluster.generate(PROMPT).token_ids


def test_non_finite_logits_end_one_request_and_spare_its_batch():
    with LocalCluster(tiny_checkpoint()) as cluster:
        wanted, model = cluster.generate(PROMPT[:20], 100).token_ids, cluster.workers["decode-0"].model

        def forward(batch, real=model.forward):
            logits = real(batch)
            logits[batch.positions[batch.logit_rows] == len(PROMPT) + 3] = np.nan
            return logits

        model.forward = forward
        mate, doomed = cluster.submit(PROMPT[:20], 100), cluster.submit(PROMPT, 100)
        with pytest.raises(RequestError) as raised:
            doomed.result()
        assert (raised.value.code, len(doomed.token_ids)) == ("non_finite_logits", 4)
        assert (mate.result().token_ids, cluster.lost) == (wanted, [])
        cluster.wait_until_at_rest()
