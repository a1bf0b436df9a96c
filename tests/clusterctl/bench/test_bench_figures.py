import asyncio
import heapq
import math
import shlex
from itertools import accumulate
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.bench.client import TimedReply
from clusterctl.bench.compare import recommend
from clusterctl.bench.layouts import auto_layout, rivals
from clusterctl.bench.plot import Axis, ticks
from clusterctl.bench.results import BenchReport, Goodput, LatencySlos, OfferedLoad, Result, Spread
from clusterctl.bench.search import Estimate, find_goodput, goodput, next_rate
from clusterctl.bench.statistics import meets, record_of, spread, summarize
from clusterctl.bench.summary import details, overview
from clusterctl.bench.workloads import Workload, schedule, synthetic
from clusterctl.launch.config import make_launch_spec
from llm_engine.spec.costs import StepCosts

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)
FAILED = TimedReply(100, 50, [100.001, 100.002], ended_s=100.5, error="HTTP 429: busy")


def reply(ttft_ms, gaps_ms=(), tokens=None):
    times_s = [100 + ms / 1e3 for ms in accumulate([ttft_ms, *gaps_ms])]
    return TimedReply(100, 50, times_s, tokens or len(times_s), cached_tokens=16, ended_s=times_s[-1])


def run(replies, load=None, objectives=None):
    return summarize(load or OfferedLoad(concurrency=1), synthetic("chat", len(replies), 50, 3), replies, objectives)


def search(share_at, first_rate):
    shares = {}
    while rate := next_rate(shares, first_rate, 2, first_rate / 8):
        assert rate not in shares
        shares[rate] = share_at(rate)
    assert len(shares) <= 12
    return goodput(shares)


def search_a_queue(slots, service_s, objectives, requests=None, estimate=None):
    """Search for the goodput of a server that works on `slots` requests at once, and so completes slots / service_s."""
    runs = []

    async def run_at(rate, needed):
        work, free_s, replies = synthetic("chat", requests or needed, 50, 2), [0.0] * slots, []
        for sent_s in schedule(work, rate):
            started_s = max(sent_s, heapq.heappop(free_s))
            heapq.heappush(free_s, started_s + service_s)
            replies.append(TimedReply(sent_s, 50, [started_s, started_s + service_s], 2, ended_s=started_s + service_s))
        runs.append(summarize(OfferedLoad(rate), work, replies, objectives))
        return runs[-1]

    return Result("queue", "m", runs, asyncio.run(find_goodput(run_at, 1 / service_s, estimate)))


def test_percentiles_are_by_nearest_rank():
    assert spread([None, *range(200, 0, -1)]) == Spread(100.5, 100, 180, 198, 200)
    assert spread([7]) == Spread(7, 7, 7, 7, 7)
    assert spread([None]) is None


def test_a_freeze_shows_in_the_slowest_tenth_of_the_gaps():
    record = record_of(reply(250, [10] * 18 + [500, 100]), 99)
    assert (record.sent_s, record.ttft_ms, record.latency_ms) == pytest.approx((1, 250, 1030))
    assert (record.token_ms, record.slow_gap_ms) == pytest.approx((39, 300))
    assert meets(record, LatencySlos(251, 40, 301)) and meets(record, LatencySlos(tpot_ms=40))
    for missed in (LatencySlos(249, 40, 301), LatencySlos(251, 38, 301), LatencySlos(251, 40, 299)):
        assert not meets(record, missed)


def test_time_per_token_counts_tokens_and_not_events():
    assert record_of(reply(5, [30, 30], tokens=7), 100).token_ms == pytest.approx(10)


def test_failures_count_against_the_objectives_and_not_in_the_times():
    replies = [reply(100, [10, 10]), reply(1980, [10, 10]), reply(100), FAILED]
    figures = run(replies, objectives=LatencySlos(500, 50))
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


@pytest.mark.parametrize("slots", [1, 3, 20])
def test_a_rate_that_only_fills_the_queue_is_no_goodput_however_loose_the_objectives(slots):
    result = search_a_queue(slots, 0.5, LatencySlos(ttft_ms=1e9))
    assert {run.met_share for run in result.runs} == {1}
    assert not result.too_short and result.goodput.rate == pytest.approx(slots / 0.5, rel=0.12)
    assert result.shown.requests_per_s >= 0.9 * result.goodput.rate


@pytest.mark.parametrize(("slots", "requests"), [(1, 8), (64, 8), (64, 60)])
def test_runs_that_are_too_short_give_no_goodput_and_no_recommendation(slots, requests):
    short = search_a_queue(slots, 0.5, LatencySlos(ttft_ms=4000), requests)
    assert short.too_short and short.shown.requests_per_s >= 0.9 * short.goodput.rate
    results = [search_a_queue(1, 2, LatencySlos(ttft_ms=4000)), short]
    assert recommend(results[:1]) and recommend(results) is None
    fields = {"started": "", "workload": "chat", "seed": 0, "prompt_form": "ids", "objectives": None}
    opening = overview(BenchReport(**fields, recommendation=None, results=results))
    assert "too short" in opening.lines[-1] and opening.tables[0].rows[1][1] == "unknown"
    assert not any(line.startswith("Goodput") for line in details(short).lines)


def test_a_set_number_of_requests_is_enough_where_the_objectives_end_the_search():
    result = search_a_queue(1, 0.5, LatencySlos(ttft_ms=500), requests=40)
    assert not result.too_short and 0 < result.goodput.rate < 2


def test_the_recommended_flags_name_the_model_and_the_config_file_as_a_shell_needs_them():
    flags = recommend([Result("--decode 2", "m", [run([reply(1)])])], "org/model", Path("my files/$up.yaml")).flags
    assert shlex.split(flags) == ["--decode", "2", "--model", "org/model", "--config", "my files/$up.yaml"]


def status_of(workers, shares_cores=False):
    """A step takes 10 ms, and each token in it 1 ms more. Workers that share cores take twice as long."""
    alone = StepCosts(0.01, 0.001, 0, 0.001, 0)
    shared = StepCosts(*(2 * cost for cost in alone)) if shares_cores else alone
    return {"workers": [{"costs": {"alone": alone._asdict(), "shared": shared._asdict()}}] * workers}


def test_auto_is_told_the_objectives_in_flags_that_up_takes():
    layout = auto_layout(3, LatencySlos(ttft_ms=3_600_000, itl_ms=12.5))
    assert layout.flags == "--disaggregate auto --prefill 1 --decode 2 --ttft-slo 3600000ms --itl-slo 12.5ms"
    options = make_launch_spec(layout.options).options
    assert (options.ttft_slo, options.tpot_slo, options.itl_slo) == (3600, None, 0.0125)


@pytest.mark.parametrize(("workload", "prefill"), [("long-document", 15), ("chat", 7)])
def test_the_costs_choose_one_split_and_one_budget(workload, prefill):
    # A document is 1,596 ms of prefill to 43 of decode. A chat is 133 to 146.
    chosen = rivals(status_of(16), synthetic(workload, 8), LatencySlos(20_000, itl_ms=110), [])
    layouts = {rival.layout.disaggregate: rival.layout for rival in chosen}
    assert len(chosen) == 2 and abs(layouts["always"].prefill - prefill) <= (workload == "chat")
    assert 80 <= layouts["never"].token_budget <= 100  # A step of 100 tokens takes 110 ms.


def test_given_budgets_are_all_tried_and_on_one_worker_too_if_cores_are_shared():
    chosen = rivals(status_of(2, shares_cores=True), synthetic("chat", 8), None, [32, 512])
    assert sorted(tuple(rival.layout.options.values()) for rival in chosen) == [
        ("always", 1, 1),
        *[("never", 0, decode, budget) for decode in (1, 2) for budget in (32, 512)],
    ]


@seeded
@given(
    st.sampled_from(get_args(Workload)),
    st.builds(LatencySlos, *[st.none() | st.floats(1e-3, 1e9)] * 3),
    st.integers(2, 9),
    st.integers(1, 2),
)
def test_any_objectives_give_rivals_with_a_rate_and_a_usable_budget(workload, objectives, workers, tokens):
    chosen = rivals(status_of(workers, True), synthetic(workload, 4, tokens, tokens), objectives, [])
    assert len(chosen) == 3 and all(0 < rival.rate < math.inf for rival in chosen)
    assert all(rival.layout.token_budget is None or 4 <= rival.layout.token_budget <= 2048 for rival in chosen)


def test_a_search_near_an_estimate_takes_three_runs_and_one_under_the_lowest_rate_takes_one():
    objectives = LatencySlos(ttft_ms=1000)
    found = search_a_queue(20, 0.5, objectives)
    near = search_a_queue(20, 0.5, objectives, estimate=Estimate(0.95 * found.goodput.rate))
    assert len(near.runs) == 3 < len(found.runs) / 2
    assert near.goodput.rate == pytest.approx(found.goodput.rate, rel=0.1)
    beaten = search_a_queue(20, 0.5, objectives, estimate=Estimate(30, lowest_rate=60))
    assert (len(beaten.runs), beaten.goodput) == (1, Goodput(0, 60))


def test_the_highest_goodput_is_recommended_beside_the_best_colocated_rival():
    names = [f"--disaggregate {mode}" for mode in ("auto", "always", "never --decode 2", "never --decode 1", "never")]
    runs = [run([reply(1)])]

    def recommended(*rates):
        results = [Result(name, "m", runs, Goodput(rate, 9)) for name, rate in zip(names, rates, strict=False)]
        return recommend([*results, Result(names[-1], error="no memory")])

    clear, close = recommended(1.5, 2, 0.5, 1), recommended(1.5, 2, 2.1, 1)
    assert clear.flags == names[1] and f"colocated cluster ({names[3]}) had a goodput of 1 " in clear.reason
    assert close.flags == names[2] and f"disaggregated cluster ({names[1]})" in close.reason
    assert "within 10%" in close.reason and "within 10%" not in clear.reason
    assert "had a goodput under 9 requests/s" in recommended(10, 0, 0, 0).reason
    assert recommended(0, 0, 0) is None


@pytest.mark.parametrize("load", [OfferedLoad(rate=2), OfferedLoad(concurrency=2)])
def test_a_fast_cluster_that_fails_requests_is_not_recommended(load):
    replies = {"failing": [reply(1, [1]), FAILED], "slow": [reply(900, [9])] * 2, "good": [reply(700, [9])] * 2}
    assert recommend([Result(name, "m", [run(sent, load)]) for name, sent in replies.items()]).flags == "good"


def test_a_cluster_that_fell_behind_a_set_rate_is_not_recommended():
    def results(rate):
        replies = {"--disaggregate auto": [reply(400, [9])] * 2, "--disaggregate never": [reply(900, [9])] * 2}
        return [Result(name, "m", [run(sent, OfferedLoad(rate=rate))]) for name, sent in replies.items()]

    assert recommend(results(100)) is None
    kept_up = recommend(results(4))
    assert kept_up.flags == "--disaggregate auto" and "only 2.2 requests/s, below the set rate" in kept_up.reason


@seeded
@given(st.lists(st.floats(1e-3, 1e6) | st.just(0.0), max_size=4), st.booleans())
def test_an_axis_spans_its_values(values, log):
    marks = ticks(Axis("", log), values)
    assert 2 <= len(marks) <= 11 and marks == sorted(set(marks))
    assert all(marks[0] <= value <= marks[-1] * (1 + 1e-9) for value in values if value)
