"""The device sampler against the host's, on CPU tensors and on a GPU."""

import random

import numpy as np
import pytest
import torch

from llm_engine.sampling import device_check, device_ops, device_sampler
from llm_engine.sampling.device_sampler import TaskBatch, sample_on_device
from llm_engine.sampling.sampler import SamplerState, SampleTask, ScoreTask, sample
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Sampling, TokenMask, TokenRules

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])
ROWS = 12


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def random_logits(seed, vocab):
    """Rows are flat or peaked, and many have ties, signed zeros, barred tokens or values that are not finite."""
    generator = np.random.default_rng(seed)
    logits = (generator.standard_normal((ROWS, vocab)) * generator.choice([0.5, 3, 20], (ROWS, 1))).astype(np.float32)
    for row, kind in zip(logits, generator.integers(12, size=ROWS), strict=True):
        if kind < 4:
            row[:] = row.round()
        elif kind == 4:
            row[1:][generator.random(vocab - 1) < 0.9] = -np.inf
        elif kind == 5:
            row[generator.integers(vocab)] = generator.choice([np.nan, np.inf, 3e38])
    return logits


def random_tasks(seed, vocab, count=24):
    choose = random.Random(seed)
    share = choose.choice([0.1, 0.5, 1])  # With 1, every row has every feature.

    def maybe(default, *values):
        return choose.choice(values) if choose.random() < share else default

    def random_mask(stops):
        allowed = np.zeros(vocab + 40, bool)
        allowed[choose.choice([stops, choose.sample(range(vocab), vocab // 2)])] = True
        fails, mask = choose.random() < 0.1, np.packbits(allowed, bitorder="little").tobytes()
        return TokenMask(RequestError("grammar_failed", "no mask") if fails else mask)

    tasks = []
    for _ in range(count):
        row, stops = choose.randrange(ROWS), choose.sample(range(vocab), 2)
        if share < 1 and choose.random() < 0.2:
            tasks.append(ScoreTask(row, choose.randrange(vocab), choose.choice([0, 3, 20])))
            continue
        sampling = Sampling(
            99,
            seed=choose.getrandbits(64),
            temperature=maybe(choose.choice([0, 1]), 1e-40, 0.3, 1.7, 1e40),
            top_k=maybe(0, 1, 5, 40, vocab - 1),
            top_p=maybe(1, 1e-9, 0.43, 0.93),
            min_p=maybe(0, 0.02, 1),
            repetition_penalty=maybe(1, 0.7, 1.3, 1e300),
            presence_penalty=maybe(0, -2, 0.5),
            frequency_penalty=maybe(0, -1, 2),
            logit_bias=maybe((), ((stops[0], 100.0), (stops[1], -3.0)), ((0, 2.5),)),
            min_tokens=maybe(0, 3, 50),
            stop_token_ids=tuple(stops),
            logprobs=maybe(None, 0, 2, 20),
            grammar=maybe(None, "a grammar"),
            token_rules=maybe(
                None,
                TokenRules(barred=tuple((each,) for each in stops)),
                TokenRules(((1,), (2, 3)), (((0,), 4.0), ((4, 5), 9.0)), avoided_first=(0, 6), no_repeat_ngram_size=2),
            ),
        )
        token_ids = choose.choices(range(vocab), k=choose.randint(1, 6))
        state = SamplerState.after(sampling, choose.randrange(4), token_ids, choose.randint(1, len(token_ids)))
        tasks.append(SampleTask(row, state, random_mask(stops) if sampling.grammar else None))
    return tasks


def assert_same(ours, plain):
    for own, other in zip(ours, plain, strict=True):
        if isinstance(other, RequestError):
            assert own.code == other.code
        else:
            assert (own.id, [i for i, _ in own.top]) == (other.id, [i for i, _ in other.top])
            assert own.logprob == pytest.approx(other.logprob, abs=1e-5)
            assert dict(own.top) == pytest.approx(dict(other.top), abs=1e-5)


@on_each_device
@pytest.mark.parametrize("vocab", [7, 256, 1301])
def test_it_draws_what_the_host_draws_step_after_step(device, vocab, monkeypatch):
    for seed in range(20):
        monkeypatch.setattr(device_sampler, "MAX_BATCH_SCORES", vocab * (10 if seed % 4 == 0 else 99))
        ours, plain = random_tasks(seed, vocab), random_tasks(seed, vocab)
        for step in range(3):
            logits = random_logits([seed, step], vocab)
            tensor = torch.tensor(logits, device=device)
            assert_same(sample_on_device(tensor, ours), sample(logits, plain))
            np.testing.assert_array_equal(tensor.cpu().numpy(), logits)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
def test_it_draws_what_the_host_draws_from_a_real_vocabulary_in_bfloat16(device):
    vocab = 128256
    tensor = (4 * torch.randn(ROWS, vocab, generator=torch.Generator().manual_seed(0))).bfloat16()
    for seed in range(3):
        ours = sample_on_device(tensor.to(device), random_tasks(seed, vocab, 300))
        assert_same(ours, sample(tensor.float().numpy(), random_tasks(seed, vocab, 300)))


@on_each_device
@pytest.mark.parametrize("point", [0, 0.5, 1 - 2**-53])
def test_no_point_draws_a_token_of_no_weight(device, point):
    weights = torch.zeros(1, 700, device=device)
    weights[0, [300, 301, 600]] = torch.tensor([0.1, 0.9, 1.0], device=device)
    token_id = device_ops.sample_tokens(weights, torch.tensor([[point]], dtype=torch.float64, device=device))
    assert token_id.item() == (600 if point else 300)


def test_nothing_before_the_one_copy_reads_a_value():
    """A tensor on the meta device has a shape and no values, so reading one, or a shape that depends on one, raises."""
    batch = TaskBatch([*random_tasks(0, 1301, 60), ScoreTask(0, 1, 20)])
    answers = batch.launch(torch.empty(ROWS, 1301, device="meta"))
    assert sum(map(len, answers)) == 61 + len(batch._tops) * (1 + 2 * 20)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
def test_nothing_before_the_one_copy_waits_for_the_gpu(device):
    logits = torch.tensor(random_logits(0, 50000), device=device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        answers = [TaskBatch(random_tasks(seed, 50000)).launch(logits) for seed in range(6)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(len(answer[0]) == 24 for answer in answers)


@on_each_device
def test_the_check_at_start_passes_it_and_sets_a_wrong_one_aside(device, monkeypatch, caplog):
    assert device_check.checked_sampler(torch.device(device)) is sample_on_device
    monkeypatch.setattr(device_ops, "avoid", lambda *_: None)
    assert device_check.checked_sampler(torch.device(device)) is device_check.sample_on_host
    assert "failed its check" in caplog.text
