"""The simulated cluster is checked against times that follow from its costs, and the searches against known answers."""

import asyncio
import random
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from benchmarks.goodput.clock import SimulatedLoop
from benchmarks.goodput.cluster import Layout, simulate
from benchmarks.goodput.costs import Costs, SharedCosts
from benchmarks.goodput.grid import Cell, Grid
from benchmarks.goodput.ladder import best_layout, highest_rung, rate_of
from benchmarks.goodput.picture import draw
from benchmarks.goodput.real import Case, Comparison, Setting
from benchmarks.goodput.trials import Misses, Outcome, Trial, Trials, offer
from clusterctl.bench.client import TimedReply
from clusterctl.bench.results import LatencySlos
from clusterctl.bench.workloads import synthetic
from llm_engine.spec.costs import StepCosts
from router.settings import DispatchSettings

COSTS = Costs(StepCosts(0.01, 0.001, 0, 0.001, 0), 0, 0)
OBJECTIVES = {"loose": LatencySlos(5000, itl_ms=500), "strict": LatencySlos(500, itl_ms=50)}


@pytest.mark.parametrize(("mode", "prefill"), [("never", 0), ("always", 1), ("auto", 1)])
def test_a_lone_request_takes_the_time_of_its_steps(mode, prefill):
    requests = synthetic("long-document", 2, input_tokens=512, output_tokens=12)
    run = simulate(Layout(DispatchSettings(mode), prefill, 1), COSTS, requests, 0.1, LatencySlos(600, itl_ms=100))
    assert (run.failed, run.met_share, run.cached_tokens) == (0, 1, 0)
    assert run.ttft_ms.p50 == pytest.approx(2 * (10 + 256), rel=0.01)
    assert run.gap_ms.p50 == pytest.approx(11, rel=0.01)


def shared(**overheads):
    """One thread takes twice as long as two, and nothing else takes time unless it is named."""
    one_thread = Costs(StepCosts(*(2 * cost for cost in COSTS.step)), 0, 0)
    return replace(SharedCosts(COSTS, one_thread, 0, 0, 0, 0, 0, 0), **overheads)


def test_a_step_slows_down_while_another_worker_takes_its_core():
    requests = synthetic("long-document", 2, input_tokens=256, output_tokens=1)
    run = simulate(Layout(DispatchSettings("never", "round-robin"), 0, 2), shared(), requests, 10, LatencySlos())
    # Each computes for 100 ms on two cores, and the other 166 ms of its one step at half that speed.
    assert [record.ttft_ms for record in run.records] == pytest.approx([100 + 2 * 166] * 2, rel=0.01)


def test_a_stream_on_shared_cores_pays_for_python_and_for_its_client():
    costs = shared(worker_step_s=0.002, frame_s=0.003, token_s=0.004)
    run = simulate(Layout(DispatchSettings("never"), 0, 2), costs, synthetic("chat", 2), 0.1, LatencySlos())
    assert run.gap_ms.p50 == pytest.approx(11 + 2 + 3 + 4, rel=0.01)


@pytest.mark.parametrize("first", [-50, -3, 9, 10, 11, 70])
def test_the_search_finds_the_last_rung_that_passes(first):
    assert highest_rung(lambda rung: rung <= 10, first, lowest=-20) == 10
    assert highest_rung(lambda rung: rung <= -21, first, lowest=-20) is None


@pytest.mark.parametrize("seed", range(20))
def test_the_search_climbs_to_the_best_layout_from_any_other(seed):
    pattern = random.Random(seed)
    peak, start = pattern.randrange(12), pattern.randrange(12)

    def passes(layout, rung):
        return rung <= 30 - 3 * abs(layout - peak)

    proposed = [(start, pattern.randrange(-10, 50))]
    assert best_layout(passes, proposed, lambda layout: [layout - 1, layout + 1], lowest=-10) == (peak, 30)


def offer_to(ttft_s, gap_s, rate, wanted=(), one_at_a_time=False):
    server = asyncio.Semaphore(1 if one_at_a_time else 1000)

    async def send(index, request):
        clock = asyncio.get_running_loop().time
        reply = TimedReply(clock(), request.prompt_tokens, output_tokens=2)
        async with server:
            for delay_s in (ttft_s, gap_s):
                await asyncio.sleep(delay_s)
                reply.token_times_s.append(clock())
        return reply

    return SimulatedLoop().run(offer(send, synthetic("chat", 100), rate, OBJECTIVES, wanted))


def test_one_run_is_judged_by_every_objective():
    outcome = offer_to(ttft_s=0.1, gap_s=0.1, rate=1, wanted=["loose"])
    assert outcome.misses == {"loose": Misses(), "strict": Misses(either=100, itl=100)}
    assert (outcome.passes("loose"), outcome.passes("strict")) == (True, False)


def test_a_run_ends_once_it_cannot_pass_and_says_nothing_of_looser_objectives():
    outcome = offer_to(ttft_s=1, gap_s=0.01, rate=1, wanted=["strict"])
    assert (outcome.ended, outcome.misses["strict"]) == (11, Misses(either=11, ttft=11))
    assert (outcome.passes("loose"), outcome.passes("strict")) == (None, False)


def test_a_backlog_within_the_objectives_is_not_goodput():
    outcome = offer_to(ttft_s=0.02, gap_s=0.02, rate=50, one_at_a_time=True)
    assert outcome.met_share("loose") == 1
    assert outcome.sustained_share == pytest.approx(0.5, rel=0.05)
    assert outcome.passes("loose") is False


def test_a_rung_that_passed_above_one_that_failed_does_not_count(tmp_path):
    trials = Trials(tmp_path / "trials.jsonl")
    for rung, missed in ((3, 10), (5, 11), (6, 0)):
        trials.add(Trial("case", "layout", rung, Outcome(100, {"strict": Misses(missed)}, 100, 0, 1.0)))
    again = Trials(tmp_path / "trials.jsonl")
    assert [again.passes("case", "layout", rung, "strict") for rung in range(2, 7)] == [True, True, None, False, False]
    assert again.best("case", "strict") == ("layout", 3)


def test_the_grid_brackets_a_goodput_and_repeats_no_run(tmp_path, monkeypatch):
    requests = synthetic("long-document", 30, output_tokens=2, input_tokens=512)
    monkeypatch.setattr(Grid, "_make_requests", lambda *_: requests)
    cell, grid = Cell(2, "long-document", 3, 2), Grid(COSTS, tmp_path)
    found = grid.search(cell, "always")
    rates = found.rate, found.rate * rate_of(1)
    assert [grid.run(cell, "always", 1, rate)[0].passes(cell.objectives) for rate in rates] == [True, False]
    assert found.rate < 1 / (2 * 0.266) / 0.9  # what the prefill worker can do, and the backlog that the rule allows
    monkeypatch.delattr(Grid, "run")
    assert Grid(COSTS, tmp_path).search(cell, "always") == found


def test_real_searches_take_turns_bracket_the_best_and_resume(tmp_path, capsys):
    case = Case("strict", OBJECTIVES["strict"], [])
    goodput_rungs = {Setting("auto"): 20, Setting("always"): 5, Setting("never-1", 32): 14, Setting("never-1", 37): 16}
    simulated = {
        "auto": (Setting("auto"), 18),
        "always": (Setting("always"), 8),
        "never-1": (Setting("never-1", 32), 15),
    }
    simulator = SimpleNamespace(best=lambda _, kind: simulated[kind], rung=lambda *_: 18)
    runs = []

    def run(case, setting, rung):
        runs.append((setting, rung))
        missed = 0 if rung <= goodput_rungs.get(setting, -99) else 11
        return Outcome(100, {case.name: Misses(missed, ttft=missed)}, 100, 0, 1.0)

    for _ in range(2):
        comparison = Comparison(Trials(tmp_path / "real.jsonl"), simulator, run)
        comparison.search_ours(case, list(simulated))
        comparison.search_vllm(case, 32, lowest_share=0.5)
    assert len(set(runs)) == len(runs)
    assert [setting.kind for setting, _ in runs[:4]] == ["auto", "never-1"] * 2
    assert [rung for setting, rung in runs if setting.kind in ("always", "vllm")] == [17, 5]
    comparison.report([case])
    printed = capsys.readouterr().out
    assert (
        f"{1.05**4:.2f} times the goodput of the best" in printed and "over 2.08 times the goodput of vLLM" in printed
    )
    runs.clear()
    goodput_rungs[Setting("never-1", 37)] = 20  # Its search had met a slow host.
    comparison.report([comparison.play_off(case)])
    assert runs[:2] == [(Setting("auto"), 20), (Setting("never-1", 37), 20)]
    assert "1.00 times the goodput of the best" in capsys.readouterr().out


def test_the_picture_has_a_point_for_each_cell_and_higher_goodput_lies_higher():
    rates = {"never": 1, "always": 2, "auto": 3}
    picture = ElementTree.fromstring(draw(lambda cell, mode: rates[mode], 8, 5))
    heights = {
        mode: [float(dot.get("cy")) for dot in picture.iterfind(f"{{*}}circle[@class='{mode}']")] for mode in rates
    }
    assert [len(each) for each in heights.values()] == [16] * 3
    assert max(heights["auto"]) < min(heights["always"]) <= max(heights["always"]) < min(heights["never"])
