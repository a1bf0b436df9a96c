"""The simulated cluster is checked against times that follow from its costs."""

import pytest

from benchmarks.goodput.__main__ import goodput
from benchmarks.goodput.cluster import Layout, simulate
from benchmarks.goodput.costs import Costs
from clusterctl.bench.results import LatencySlos
from clusterctl.bench.workloads import synthetic
from router.settings import DispatchSettings

COSTS = Costs([0.01, 0.001, 0, 0.001, 0], 0, 0)


@pytest.mark.parametrize(("mode", "prefill"), [("never", 0), ("always", 1), ("auto", 1)])
def test_a_lone_request_takes_the_time_of_its_steps(mode, prefill):
    requests = synthetic("long-document", 2, input_tokens=512, output_tokens=12)
    run = simulate(Layout(DispatchSettings(mode), prefill, 1), COSTS, requests, 0.1, LatencySlos(600, itl_ms=100))
    assert (run.failed, run.met_share, run.cached_tokens) == (0, 1, 0)
    assert run.ttft_ms.p50 == pytest.approx(2 * (10 + 256), rel=0.01)
    assert run.gap_ms.p50 == pytest.approx(11, rel=0.01)


@pytest.mark.parametrize("guess", [2, 9.9, 40])
def test_the_search_brackets_the_rate_at_which_requests_start_to_miss(guess):
    assert 10 / 1.05 <= goodput(lambda rate: float(rate <= 10), guess) <= 10
