"""The offline engine frees what a batch holds, however the batch ends."""

import weakref

import pytest

from llm_engine.core import engine
from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from tests.llm_engine.test_overlap import answers, engine_of
from tests.support.fake_model import FakeModel, expected, fake_config, fake_mask

LIVE_MATCHERS = weakref.WeakSet()


class InterruptedModel(FakeModel):
    """It is interrupted once, at the end of the step with this number."""

    def __init__(self, config, step_number):
        super().__init__(config)
        self._steps_left = step_number

    def step(self, batch, tasks):
        results = super().step(batch, tasks)
        self._steps_left -= 1
        if self._steps_left == 0:
            raise KeyboardInterrupt
        return results


class FakeMatcher:
    """It follows the fake model's grammar, and refuses any other."""

    def __init__(self, compiler, grammar, n):
        if grammar != "fake":
            raise RequestError("invalid_request", "no such grammar")
        self.positions, self._outputs = [0] * n, [[] for _ in range(n)]
        LIVE_MATCHERS.add(self)

    def next_mask(self, sample, token_ids):
        self._outputs[sample] += token_ids
        self.positions[sample] += len(token_ids)
        return fake_mask(self._outputs[sample])

    def forced_tokens(self, sample):
        return ()


@pytest.mark.parametrize("snapshot_tokens", [0, 64])
@pytest.mark.parametrize("step_number", [1, 2, 3, 4])
def test_a_step_that_is_interrupted_leaves_no_block_held_and_no_wrong_kv(step_number, snapshot_tokens, monkeypatch):
    config, request = fake_config(snapshot_tokens=snapshot_tokens), EngineRequest("", [1, 2, 3] * 30, Sampling(9), 2)
    subject = engine_of(InterruptedModel(config, step_number), config, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        list(subject.generate([request]))
    assert subject._driver.scheduler.allocator.pool.held == 0
    tokens = answers(subject.generate([request]))[0, 1]
    assert [token.id for token in tokens] == expected(config, request.prompt_token_ids, request.sampling, 1)


def test_an_error_frees_the_kv_of_a_prefill_that_ended_in_the_same_step(monkeypatch):
    monkeypatch.setattr(engine, "GrammarMatcher", FakeMatcher)
    config = fake_config()
    subject = engine_of(FakeModel(config), config, monkeypatch)
    with pytest.raises(RequestError, match="no such grammar"):
        list(subject.generate([EngineRequest("", [1], Sampling(9, grammar=name)) for name in ("fake", "bad", "fake")]))
    assert subject._driver.scheduler.allocator.pool.held == 0


def test_a_long_batch_has_matchers_only_for_its_running_requests(monkeypatch):
    monkeypatch.setattr(engine, "GrammarMatcher", FakeMatcher)
    config, request = fake_config(max_num_seqs=2), EngineRequest("", [1, 2], Sampling(5, grammar="fake"), 2)
    outputs, before = [], len(LIVE_MATCHERS)
    for output in engine_of(FakeModel(config), config, monkeypatch).generate([request] * 20):
        outputs.append(output)
        assert len(LIVE_MATCHERS) - before <= 2 * config.max_num_seqs
    tokens = [[token.id for token in sample] for sample in answers(outputs).values()]
    assert tokens == [expected(config, [1, 2], request.sampling)] * 40
