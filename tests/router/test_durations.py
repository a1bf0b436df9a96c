"""The figures of a histogram are held to those of the durations themselves."""

from math import ceil
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.stats.meters import BOUNDS_S, Durations

TIMES = st.lists(st.floats(0.001, 1000) | st.sampled_from(BOUNDS_S), min_size=1, max_size=40)


@pytest.mark.parametrize("seconds", [0.0002, 77.0, 4000.0])
def test_the_p90_of_one_duration_is_that_duration(seconds):
    durations = Durations()
    assert (durations.p90_s(), durations.slowest_tenth_mean_s()) == (None, None)
    durations.add(seconds)
    assert (durations.p90_s(), durations.slowest_tenth_mean_s()) == (seconds, seconds)


@settings(derandomize=True, deadline=None)
@given(TIMES, TIMES)
def test_the_figures_of_a_window_are_close_to_what_was_measured_in_it_and_never_beyond(earlier, times):
    durations = Durations()
    for seconds in earlier:
        durations.add(seconds)
    mark = durations.copy()
    for seconds in times:
        durations.add(seconds)
    window = durations.since(mark)
    assert min(times) - 1e-9 <= window.p90_s() <= max(times) + 1e-9
    assert window.p90_s() == pytest.approx(np.quantile(times, 0.9, method="inverted_cdf"), rel=0.07)
    assert window.slowest_tenth_mean_s() == pytest.approx(fmean(sorted(times)[-ceil(len(times) / 10) :]), rel=0.07)
    assert window.mean_s() == pytest.approx(fmean(times))
    assert list(np.cumsum(window.counts)) == [*(sum(s <= bound for s in times) for bound in BOUNDS_S), len(times)]
