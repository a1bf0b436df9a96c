"""Launching a decode step ahead changes no token, and keeps its blocks for as long as it may write them."""

import random
from dataclasses import replace

import pytest
import torch

from llm_engine.backends.cuda.overlap import TorchOverlap
from llm_engine.backends.torch.attention.base import FedBatch
from llm_engine.core import engine
from llm_engine.core.overlap import OverlappingRunner, open_runner, open_scheduler
from llm_engine.core.sequence import SequenceGroup
from llm_engine.sampling import device_sampler
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from tests.support.fake_model import VOCAB_SIZE, FakeModel, expected, fake_config
from tests.support.fake_overlap import OverlappingFakeModel


class TensorModel(FakeModel):
    """It has the real overlap and the device's sampler, on CPU tensors. As with graphs, all logits share a buffer."""

    def __init__(self, config, poison=None):
        super().__init__(config)
        self.overlap, self.fed_rows, self._poison = TorchOverlap(self._device_logits), 0, poison
        self._buffer = torch.empty(config.max_num_seqs, VOCAB_SIZE)

    def _device_logits(self, batch):
        if isinstance(batch, FedBatch):
            batch = replace(batch, token_ids=batch.drawn_ids.int().numpy())
            assert batch.token_ids.min() >= 0
            self.fed_rows += len(batch.token_ids)
        logits = self._buffer[: len(batch.logit_rows)].copy_(torch.from_numpy(self.forward(batch)))
        logits[torch.from_numpy(batch.positions[batch.logit_rows] == self._poison)] = torch.nan
        return logits


def engine_of(model, config, monkeypatch):
    monkeypatch.setattr(engine, "load_model", lambda *arguments: model)
    return engine.Engine(config)


def answers(outputs):
    tokens = {}
    for each in outputs:
        tokens.setdefault((each.prompt, each.sample), []).append(each.token)
    return tokens


def random_request(chance, seed):
    sampling = Sampling(
        chance.choice([1, 2, 3, 40]),
        seed=seed,
        temperature=chance.choice([0.0, 1.0]),
        top_p=chance.choice([1.0, 0.8]),
        frequency_penalty=chance.choice([0.0, 0.4]),
        min_tokens=chance.choice([0, 1, 9]),
        stop_token_ids=chance.choice([(), (3, 4)]),
        logprobs=chance.choice([None, 2]),
    )
    return EngineRequest(
        "", chance.choices(range(VOCAB_SIZE), k=chance.randint(1, 50)), sampling, chance.choice([1, 2])
    )


@pytest.mark.parametrize("windows", [(None,), (None, 8)])
@pytest.mark.parametrize("blocks", [9, 64])
def test_overlapped_steps_give_the_tokens_and_logprobs_of_plain_ones(windows, blocks, monkeypatch):
    monkeypatch.setattr(device_sampler, "MAX_BATCH_SCORES", 3 * VOCAB_SIZE)  # So a batch is sampled in two parts.
    config, chance = fake_config(windows, blocks * len(windows), token_budget=32, max_num_seqs=4), random.Random(blocks)
    requests = [random_request(chance, seed) for seed in range(14)]
    subject = engine_of(model := TensorModel(config), config, monkeypatch)
    ours = answers(subject.generate(requests))
    plain = answers(engine_of(FakeModel(config), config, monkeypatch).generate(requests))
    assert model.fed_rows >= blocks // 3 and subject._driver.scheduler.allocator.pool.held == 0
    assert ours.keys() == plain.keys()
    for key, tokens in plain.items():
        assert [token.id for token in ours[key]] == [token.id for token in tokens]
        assert [token.logprob for token in ours[key]] == pytest.approx([token.logprob for token in tokens], abs=1e-5)


def test_a_row_whose_logits_are_not_finite_fails_alone(monkeypatch):
    config, errors = fake_config(), {}
    requests = [EngineRequest("", [1] * length, Sampling(8)) for length in (2, 30)]
    subject = engine_of(TensorModel(config, poison=33), config, monkeypatch)
    tokens = answers(subject.generate(requests, errors.__setitem__))
    assert [token.id for token in tokens[0, 0]] == expected(config, [1, 1], Sampling(8))
    assert len(tokens[1, 0]) == 4 and errors.keys() == {1} and errors[1].code == "non_finite_logits"


def test_a_batch_that_is_abandoned_holds_no_block_and_harms_no_later_one(monkeypatch):
    config, request = fake_config(), EngineRequest("", [1, 2, 3], Sampling(20))
    subject = engine_of(model := TensorModel(config), config, monkeypatch)
    outputs = subject.generate([request])
    while not model.fed_rows:
        next(outputs)
    outputs.close()
    assert subject._driver.scheduler.allocator.pool.held == 0
    assert [each.token.id for each in subject.generate([request])] == expected(config, [1, 2, 3], request.sampling)


class Worker:
    def __init__(self):
        config = fake_config()
        self.runner = open_runner(config, OverlappingFakeModel(config))
        self.scheduler = open_scheduler(config, self.runner)

    def add(self, tokens):
        self.scheduler.add(sequence := SequenceGroup(EngineRequest("", [1] * tokens, Sampling(99))).resume(0, 2, None))
        return sequence

    def step(self):
        if (step := self.scheduler.schedule()).sequences:
            self.scheduler.update(step, self.runner.execute(step.plan), lambda _: None)
        return step


def test_a_removed_sequence_keeps_the_block_of_its_launched_step_until_that_has_run():
    worker = Worker()
    sequence, pool = worker.add(15), worker.scheduler.allocator.pool
    assert worker.step().plan.following
    [[_, written]] = sequence.tables.blocks
    worker.scheduler.remove(sequence)
    assert pool.held == 1 and pool.is_held(written)
    assert worker.step().sequences == [sequence] and pool.held == 0
    assert not worker.step().sequences


def test_an_arrival_waits_only_for_the_step_that_is_launched_already():
    worker = Worker()
    first = worker.add(3)
    worker.step()
    second = worker.add(5)
    assert not worker.scheduler.schedule(alone=second).sequences
    assert [worker.step().sequences for _ in range(2)] == [[first], [first, second]]


def test_steps_with_drafts_do_not_overlap():
    config = replace(fake_config(), speculate=True)
    assert not isinstance(open_runner(config, OverlappingFakeModel(config)), OverlappingRunner)
