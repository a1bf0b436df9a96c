"""The costs that a worker fits, against steps whose true costs are known."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_engine.core.cost_model import CostModel
from llm_engine.spec.costs import StepCosts, StepShape, WorkerCosts
from tests.support.fake_model import fake_config

TRUE = StepCosts(6.7e-3, 3e-4, 9e-7, 2.1e-4, 1.1e-7)


def random_shape(chance):
    rows = [(context, context + 1) for context in chance.choices([100, 300, 1500], k=chance.choice([0, 1, 4, 30]))]
    start = chance.randrange(1500)
    return StepShape.of([*rows, (start, start + chance.choice([1, 12, 60, 250]))])


def feed(model, costs, steps, noise=0.0, threads=2, seed=0):
    chance = random.Random(seed)
    for _ in range(steps):
        shape = random_shape(chance)
        model.observe(shape, costs.seconds(shape) * chance.lognormvariate(0, noise), threads, threads)


def worst_error(costs, true):
    shapes = [random_shape(random.Random(seed)) for seed in range(50)]
    return max(abs(costs.seconds(shape) / true.seconds(shape) - 1) for shape in shapes)


@pytest.mark.parametrize(("noise", "bound"), [(0.0, 0.01), (0.1, 0.15)])
@pytest.mark.parametrize("seed", range(5))
def test_the_fit_finds_the_true_costs(noise, bound, seed):
    model = CostModel(fake_config(), 2, 2)
    feed(model, TRUE, 400, noise, seed=seed)
    assert worst_error(model.costs(2), TRUE) < bound


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_three_steps_calibrate_a_model_of_any_size(scale):
    true, model = StepCosts(*(scale * cost for cost in TRUE)), CostModel(fake_config(), 2, 2)
    shapes = [StepShape.of(spans) for spans in ([(0, 64)], [(64, 65)] * 8, [(64, 65)])]
    model.calibrate({shape: true.seconds(shape) for shape in shapes}, threads=2)
    assert [model.costs(2).seconds(shape) for shape in shapes] == pytest.approx(list(map(true.seconds, shapes)), 0.05)


def test_the_fit_follows_a_host_that_slows_down():
    model, slow = CostModel(fake_config(), 2, 2), StepCosts(*(2 * cost for cost in TRUE))
    feed(model, TRUE, 300)
    feed(model, slow, 150)
    assert worst_error(model.costs(2), slow) < 0.1


def test_one_interrupted_step_and_hours_of_one_shape_do_not_spoil_the_fit():
    model, lone = CostModel(fake_config(), 2, 2), StepShape.of([(200, 201)])
    feed(model, TRUE, 300)
    model.observe(lone, 5.0, 2, 2)
    assert worst_error(model.costs(2), TRUE) < 0.05
    chance = random.Random(0)
    for _ in range(20_000):
        model.observe(lone, TRUE.seconds(lone) * chance.lognormvariate(0, 0.1), 2, 2)
    assert worst_error(model.costs(2), TRUE) < 0.3


def test_each_number_of_threads_has_its_own_costs():
    model, halved = CostModel(fake_config(), 2, 2), TRUE._replace(row_s=6e-4, token_s=4e-4)
    feed(model, TRUE, 300)
    feed(model, halved, 300, threads=1)
    report = model.report()
    assert worst_error(report.beside(0), TRUE) < 0.01 > worst_error(report.beside(1), halved)
    assert WorkerCosts({8: TRUE}, 8, 8).beside(3).token_s == pytest.approx(4 * TRUE.token_s)


def test_the_slowdown_is_the_overrun_of_the_slowest_steps():
    model, lone = CostModel(fake_config(), 2, 2), StepShape.of([(200, 201)])
    feed(model, TRUE, 800)
    assert model.report().slowdown == pytest.approx(1, abs=0.01)
    for step in range(200):
        model.observe(lone, TRUE.seconds(lone) * (1 if step % 10 else 1.5), 2, 2 if step % 10 else 1)
    assert model.report().slowdown == pytest.approx(1.5, abs=0.02)


@given(st.integers(0, 100_000), st.integers(0, 4096))
@settings(derandomize=True)
def test_the_tokens_that_fit_in_a_time_are_those_that_take_it(start, tokens):
    assert TRUE.tokens_within(start, TRUE.prompt_s(start, start + tokens)) == pytest.approx(tokens, abs=1e-6)
