import random

import pytest

from llm_engine.speculation.policy import DraftModelCost, StepCost, draft_lengths

LIKELY = [0.9**count for count in range(1, 24)]


def measured(step_s, plain_rows, steps=300):
    """Return the cost that is learnt on a noisy machine, which now and then loses half its cores or is interrupted."""
    cost, chance = StepCost(), random.Random(0)
    for step in range(steps):
        rows = plain_rows * chance.choice([1, 1, 2, 3, 4, 8, 16])
        slowdown = (1 + step // 40 % 2) * chance.lognormvariate(0, 0.05) * (5 if chance.random() < 0.03 else 1)
        cost.observe(plain_rows, rows, step_s(rows) * slowdown)
    return cost


@pytest.mark.parametrize("step_s", [lambda rows: 50 + rows, lambda rows: 6 + rows, lambda rows: max(8, rows)])
def test_the_cost_of_rows_is_learnt_through_noise(step_s):
    cost = measured(step_s, 1)
    for rows in (2, 4, 8, 16):
        assert cost.ratio(rows, 1) == pytest.approx(step_s(rows) / step_s(1), rel=0.15)


def test_drafts_are_long_where_memory_bounds_a_step_and_absent_where_compute_does():
    by_memory, by_compute = measured(lambda rows: 80 + rows, 1), measured(lambda rows: rows, 32)
    assert draft_lengths([LIKELY], by_memory, 1, 255)[0] >= 15
    assert draft_lengths([LIKELY] * 32, by_compute, 32, 224) == [0] * 32


def test_spare_rows_go_to_the_likeliest_tokens():
    cost = measured(lambda rows: 1000 + rows, 3)
    assert draft_lengths([[0.5, 0.2], LIKELY, [0.001]], cost, 3, 8) == [1, 7, 0]
    assert draft_lengths([LIKELY], cost, 3, 0) == [0]


def test_even_certain_drafts_stretch_the_step_of_a_batch_only_a_little():
    cost = measured(lambda rows: 10 + rows, 9)
    rows = 9 + sum(draft_lengths([[1.0] * 23] * 9, cost, 9, 247))
    assert rows > 9
    assert cost.ratio(rows, 9) <= 1.25


def test_a_pass_of_the_draft_model_is_priced_by_its_measured_time():
    model_cost = DraftModelCost(relative_size=0.01)
    for _ in range(200):
        model_cost.observe(tokens=1, seconds=0.1, plain_s=0.1, pass_s=[0.03])
    assert model_cost.prices(StepCost(), plain_rows=1)[1] == pytest.approx(0.3, rel=0.01)
