"""Totals add up over processes, and outlive each of them."""

from collections import Counter
from dataclasses import fields

from llm_engine.spec.background import BackgroundTasks
from router.stats.meters import Counters, Durations, Meters
from router.stats.tenants import TenantMeters
from router.stats.totals import MAX_OPEN_FILES, Totals, TotalsFolder, sum_tenants


def start(name, folder):
    return Totals(name, TotalsFolder(folder), BackgroundTasks())


def test_a_successor_goes_on_from_the_saved_totals_and_any_process_sees_the_sum(tmp_path):
    for name, step_s in (("front-0", 0.5), ("front-0", 0.25), ("front-1", 1.0)):
        totals = start(name, tmp_path)
        totals.counters.requests += 3
        totals.meters.token_gap.add(0.02)
        totals.meters.finish_reasons["length"] += 1
        totals.meters.hit_tokens[1] += 64
        totals.meters.stepped("decode", step_s)
        totals.save()
    counters, meters = start("router", tmp_path).whole()
    assert (counters.requests, sum(meters.token_gap.counts), meters.token_gap.total_s) == (9, 3, 0.06)
    assert (meters.finish_reasons, meters.hit_tokens) == ({"stop": 0, "length": 3}, {1: 192})
    assert (meters.steps["decode"].count, meters.fastest_step_s) == (3, 0.25)


def test_no_counter_or_meter_is_left_out_of_the_sum(tmp_path):
    def count_everything(counters, meters):
        for step, field in enumerate(fields(Counters), 1):
            if field.name != "task_failures":  # which the background tasks count
                setattr(counters, field.name, getattr(counters, field.name) + step)
        for step, field in enumerate(fields(Meters), 1):
            meter = getattr(meters, field.name)
            if isinstance(meter, Durations):
                meter.add(step)
            elif isinstance(meter, Counter):
                meter["label"] += step
            elif field.name not in ("steps", "fastest_step_s"):
                setattr(meters, field.name, meter + step)
        meters.stepped("prefill", 0.5, 0.25, 0.125)

    expected = Counters(), Meters()
    for name in ("front-0", "front-1"):
        totals = start(name, tmp_path)
        count_everything(totals.counters, totals.meters)
        count_everything(*expected)
        totals.save()
    assert start("router", tmp_path).whole() == expected


def test_half_a_write_leaves_the_reader_with_the_record_before_it(tmp_path):
    frontend, router = start("front-0", tmp_path), start("router", tmp_path)
    frontend.counters.requests = 5
    frontend.save()
    assert router.whole()[0].requests == 5
    [file] = tmp_path.glob("front-0*")
    earlier = file.read_bytes()
    frontend.counters.requests = 6
    frontend.save()
    file.write_bytes(file.read_bytes()[:8] + earlier[8:])
    assert router.whole()[0].requests == 5


def test_tenants_add_up_over_processes_and_successors_however_many_they_are(tmp_path):
    names = [f"team-{index}" for index in range(2 * MAX_OPEN_FILES)] + ["..", "front-0"]
    expected = TenantMeters()

    def count(meters):
        for step, field in enumerate(fields(TenantMeters), 1):
            meter = getattr(meters, field.name)
            if isinstance(meter, Durations):
                meter.add(step)
            elif isinstance(meter, Counter):
                meter["label"] += step
            else:
                setattr(meters, field.name, meter + step)

    for process in ("front-0", "front-0", "front-1"):
        totals = start(process, tmp_path)
        count(expected)
        for name in names:
            count(totals.tenant(name))
        totals.save()
    board = TotalsFolder(tmp_path)
    assert sum_tenants(board) == dict.fromkeys(names, expected)
    assert (sum_tenants(board, "team-1"), sum_tenants(board, "")) == ({"team-1": expected}, {})
