"""A sample's stages follow from its route and its tokens, in whichever order those arrive."""

from dataclasses import replace
from itertools import permutations

import pytest

from router.frontend.stages import SampleStages, merge_stages
from router.route import Route, RouteEvent
from router.stats.requests import Stage

PLACED = Route("p", "d", disaggregated=True, queue_ms=1000)
LOADED = replace(PLACED, prefill_ms=2000, handoff_ms=500)
DIED = RouteEvent("migration", "d", "it died")


def play(*happenings, is_resumed=False, end_s=20.0):
    """Each happening is a time with a route, or with None for a token."""
    stages, route = SampleStages(is_resumed), Route()
    for now_s, update in happenings:
        if update:
            stages.on_route(route := update, now_s)
        else:
            stages.on_token(route, now_s)
    stages.end(end_s)
    return [(stage.kind, stage.worker, stage.start_s, stage.end_s) for stage in stages.stages]


@pytest.mark.parametrize("order", sorted(set(permutations("rrtt"))))
def test_a_hand_off_has_the_measured_times_in_any_order_of_arrival(order):
    routes, tokens_s, now_s, happenings = [PLACED, LOADED], [3.0, 4.0], 0.0, []
    for kind in order:
        now_s = max(now_s, 1.0 if len(routes) == 2 else 3.5) if kind == "r" else max(now_s, tokens_s.pop(0))
        happenings.append((now_s, routes.pop(0) if kind == "r" else None))
    queue, prefill, handoff, decode = play(*happenings)
    first_token_s = next(now_s for now_s, route in happenings if not route)
    assert (queue, prefill) == (("queue", None, 0, 1), ("prefill", "p", 1, first_token_s))
    assert handoff[:3] == ("handoff", "d", first_token_s) and first_token_s <= handoff[3] <= first_token_s + 0.5
    assert decode == ("decode", "d", handoff[3], 20)


def test_a_migration_runs_from_the_last_token_of_a_hung_worker_to_the_first_of_the_next():
    waiting = replace(LOADED, decode_worker=None, events=[DIED])
    moved = replace(waiting, decode_worker="e", events=[DIED, RouteEvent("recompute", "e", "")])
    assert play((1, PLACED), (3, None), (3.5, LOADED), (4, None), (14, waiting), (15, moved), (17, None)) == [
        ("queue", None, 0, 1),
        ("prefill", "p", 1, 3),
        ("handoff", "d", 3, 3.5),
        ("decode", "d", 3.5, 4),
        ("migration", "e", 4, 17),
        ("decode", "e", 17, 20),
    ]


def test_a_prompt_that_is_preempted_waits_without_a_worker_and_is_prefilled_again():
    waiting = replace(PLACED, decode_worker=None, events=[RouteEvent("preemption", "p", "another tenant's turn")])
    again = replace(waiting, prefill_worker="q", decode_worker="q", disaggregated=False)
    assert play((1, PLACED), (2, waiting), (5, again), (6, None))[1:] == [
        ("prefill", "p", 1, 2),
        ("preemption", None, 2, 5),
        ("prefill", "q", 5, 6),
        ("decode", "q", 6, 20),
    ]


def test_a_sample_that_found_no_seat_waits_from_its_first_token_even_if_that_comes_before_its_route():
    unseated = replace(PLACED, decode_worker=None, events=[RouteEvent("preemption", "d", "there was no room")])
    assert play((3, None), (3.1, unseated))[1:] == [("prefill", "p", 1, 3), ("preemption", None, 3, 20)]


def test_a_stream_that_its_client_resumes_has_no_prefill():
    assert play((1, Route("d", "d", queue_ms=1000)), (2, None), is_resumed=True)[1:] == [
        ("migration", "d", 1, 2),
        ("decode", "d", 2, 20),
    ]


def test_a_request_that_ends_with_its_prefill_keeps_that_stage_if_its_route_comes_late():
    stages = SampleStages(is_resumed=False)
    stages.end(3.0)
    stages.on_token(Route(), 3.0)
    stages.on_route(Route("p", "p", queue_ms=1000), 3.1)
    assert stages.stages == [Stage("queue", None, 0, 1), Stage("prefill", "p", 1, 3)]


def test_the_samples_of_a_request_share_a_stage_while_they_share_a_worker():
    first = [Stage("decode", "d", 1, 5)]
    second = [Stage("decode", "d", 1, 2), Stage("preemption", "d", 2, 6), Stage("decode", "d", 6, None)]
    assert merge_stages(first + second) == [first[0], *second[1:]]
    assert merge_stages([Stage("decode", "d", 1, 5), Stage("decode", "d", 2, None)]) == [Stage("decode", "d", 1, None)]
