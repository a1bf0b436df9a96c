from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.bench.client import Reply
from clusterctl.bench.compare import layouts, recommend
from clusterctl.bench.plot import Axis, ticks
from clusterctl.bench.results import Goodput, Load, Objectives, Result, Spread
from clusterctl.bench.search import goodput, next_rate
from clusterctl.bench.statistics import meets, record_of, spread, summarize
from clusterctl.bench.workloads import synthetic
from clusterctl.launch.config import make_launch_spec

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)
FAILED = Reply(100, 50, [100.001, 100.002], ended_s=100.5, error="HTTP 429: busy")


def reply(ttft_ms, gaps_ms=(), tokens=None):
    times_s = [100 + ms / 1e3 for ms in accumulate([ttft_ms, *gaps_ms])]
    return Reply(100, 50, times_s, tokens or len(times_s), cached_tokens=16, ended_s=times_s[-1])


def run(replies, load=None, objectives=None):
    return summarize(load or Load(concurrency=1), synthetic("chat", len(replies), 50, 3), replies, objectives)


def search(share_at, first_rate):
    shares = {}
    while rate := next_rate(shares, first_rate):
        assert rate not in shares
        shares[rate] = share_at(rate)
    assert len(shares) <= 12
    return goodput(shares)


def test_percentiles_are_by_nearest_rank():
    assert spread([None, *range(200, 0, -1)]) == Spread(100.5, 100, 180, 198, 200)
    assert spread([7]) == Spread(7, 7, 7, 7, 7)
    assert spread([None]) is None


def test_a_freeze_shows_in_the_slowest_tenth_of_the_gaps():
    record = record_of(reply(250, [10] * 18 + [500, 100]), 99)
    assert (record.sent_s, record.ttft_ms, record.latency_ms) == pytest.approx((1, 250, 1030))
    assert (record.token_ms, record.slow_gap_ms) == pytest.approx((39, 300))
    assert meets(record, Objectives(251, 301)) and meets(record, Objectives(None, 301))
    assert not meets(record, Objectives(249, 301)) and not meets(record, Objectives(251, 299))


def test_time_per_token_counts_tokens_and_not_events():
    assert record_of(reply(5, [30, 30], tokens=7), 100).token_ms == pytest.approx(10)


def test_failures_count_against_the_objectives_and_not_in_the_times():
    replies = [reply(100, [10, 10]), reply(1980, [10, 10]), reply(100), FAILED]
    figures = run(replies, objectives=Objectives(500, 50))
    assert (figures.requests, figures.failed, figures.failures) == (4, 1, {"HTTP 429: busy": 1})
    assert (figures.met_share, figures.short, figures.cached_tokens, figures.prompt_tokens) == (0.5, 1, 48, 150)
    assert (figures.requests_per_s, figures.output_tokens_per_s) == pytest.approx((1.5, 3.5))
    assert (figures.ttft_ms.p50, figures.gap_ms.mean) == pytest.approx((100, 10))


@seeded
@given(capacity=st.floats(0.26, 500))
def test_the_search_ends_within_a_tenth_below_the_goodput(capacity):
    found = search(lambda rate: 54 / 60 if rate <= capacity else 53 / 60, first_rate=2)
    assert capacity / 1.1 <= found.rate <= capacity < found.missed_rate


def test_the_search_says_when_it_found_no_edge():
    assert search(lambda rate: 1.0, first_rate=1) == Goodput(256, None)
    assert search(lambda rate: 0.0, first_rate=1) == Goodput(0, 0.125)


def test_a_lucky_run_above_a_miss_is_not_the_goodput():
    assert goodput({1: 1.0, 2: 0.5, 3: 0.95}) == Goodput(1, 2)


def test_every_split_and_colocated_budget_is_tried_and_is_valid_for_up():
    tried = layouts(3, [32, 512])
    assert sorted(tuple(layout.options.values()) for layout in tried) == [
        *[(mode, prefill, 3 - prefill) for mode in ("always", "auto") for prefill in (1, 2)],
        *[("never", 0, decode, budget) for decode in (1, 3) for budget in (32, 512)],
    ]
    assert [make_launch_spec(layout.options).options.decode for layout in tried] == [layout.decode for layout in tried]
    assert tried[-1].flags == "--disaggregate never --prefill 0 --decode 1 --token-budget 512"


def test_the_highest_goodput_is_recommended_beside_the_best_colocated_rival():
    names, runs = [layout.flags for layout in layouts(2, [32, 512])], [run([reply(1)])]

    def recommended(*rates):
        results = [Result(name, "m", runs, Goodput(rate, 9)) for name, rate in zip(names, rates, strict=False)]
        return recommend([*results, Result(names[-1], error="no memory")])

    clear, close = recommended(1.5, 2, 0.5, 1), recommended(1.5, 2, 2.1, 1)
    assert clear.flags == names[1] and f"colocated cluster ({names[3]}) had a goodput of 1 " in clear.reason
    assert close.flags == names[2] and f"disaggregated cluster ({names[1]})" in close.reason
    assert "within 10%" in close.reason and "within 10%" not in clear.reason
    assert recommended(0, 0, 0) is None


@pytest.mark.parametrize("load", [Load(rate=2), Load(concurrency=2)])
def test_a_fast_cluster_that_fails_requests_is_not_recommended(load):
    replies = {"failing": [reply(1, [1]), FAILED], "slow": [reply(900, [9])] * 2, "good": [reply(700, [9])] * 2}
    assert recommend([Result(name, "m", [run(sent, load)]) for name, sent in replies.items()]).flags == "good"


@seeded
@given(st.lists(st.floats(1e-3, 1e6) | st.just(0.0), max_size=4), st.booleans())
def test_an_axis_spans_its_values(values, log):
    marks = ticks(Axis("", log), values)
    assert 2 <= len(marks) <= 11 and marks == sorted(set(marks))
    assert all(marks[0] <= value <= marks[-1] * (1 + 1e-9) for value in values if value)
