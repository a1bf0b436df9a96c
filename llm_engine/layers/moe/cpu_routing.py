"""Kernels that route tokens to experts, sort them by expert, and sum the experts' results for each token.

Each choice of an expert by a token has a slot, which is a row of the experts' inputs and outputs. Which slot it gets
depends on the batch, but nothing that is computed there does.
"""

import math

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import Array, scratch
from llm_engine.backends.cpu.codegen.flow import Variable, declare_tasks, loop, spans, when
from llm_engine.backends.cpu.codegen.values import I64, Value, constant, lane_numbers, maximum, select
from llm_engine.backends.cpu.functions import LOG2_E, exp2, multiply_add, reduce, times_sigmoid
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import round_up
from llm_engine.backends.cpu.rows import task_rows
from llm_engine.layers.moe.spec import GroupLimit, Scoring

EXPERT, FIRST_SLOT, SLOTS, GROUP_WORDS = range(4)
"""A group is an expert that the step uses, and the run of slots that it works on."""

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


def choose_experts(
    isa: Instructions,
    task: Value,
    rows: Array,
    logits: Array,
    choices: Array,
    routing_weights: Array,
    experts: int,
    renormalize: bool,
    factors: Array | None = None,
) -> None:
    """Write each token's best experts to `choices`, [rows, top_k], and their softmax weights to `routing_weights`.

    With `renormalize` the softmax is over the chosen experts, and otherwise over all. `factors` has a number
    for each expert, which then multiplies its weight.
    """
    top_k = choices.shape[1]
    with task_rows(task, rows) as row:
        _top_k(isa, logits[row], experts, choices[row])
        peak, total = logits[row, choices[row, 0].load()].load(), Variable(0.0)
        with loop(0, top_k) as rank:
            weight = exp2((logits[row, choices[row, rank].load()].load() - peak) * LOG2_E)
            routing_weights[row, rank].store(weight)
            total.set(total.get() + weight)
        if not renormalize:
            total.set(_sum_of_exponentials(isa, logits[row], experts, peak))
        routing_weights[row].store(routing_weights[row].load(top_k) / total.get())
        if factors is not None:
            with loop(0, top_k) as rank:
                place = routing_weights[row, rank]
                place.store(place.load() * factors[choices[row, rank].load()].load())


def choose_by_scores(
    isa: Instructions,
    task: Value,
    rows: Array,
    logits: Array,
    choices: Array,
    routing_weights: Array,
    experts: int,
    renormalize: bool,
    scoring: Scoring,
    bias: Array | None,
) -> None:
    """Write each token's best experts to `choices`, and their weights to `routing_weights`, as `scoring` has them."""
    top_k = choices.shape[1]
    scores, ranked = scratch(np.float32, experts), scratch(np.float32, experts)
    with task_rows(task, rows) as row:
        if scoring.function == "softmax":
            _softmax(isa, logits[row], experts, scores)
        else:
            for start, width in spans(experts, isa.lanes):
                scores[start].store(times_sigmoid(1.0, logits[row, start].load(width)))
        for start, width in spans(experts, isa.lanes):
            some = scores[start].load(width)
            ranked[start].store(some if bias is None else some + bias[start].load(width))
        allowed = _within_best_groups(isa, ranked, experts, scoring.limit) if scoring.limit else ranked
        _top_k(isa, allowed, experts, choices[row])

        total = Variable(0.0)
        with loop(0, top_k) as rank:
            score = scores[choices[row, rank].load()].load()
            routing_weights[row, rank].store(score)
            total.set(total.get() + score)
        weights = routing_weights[row].load(top_k)
        if renormalize:
            weights = weights / (total.get() + scoring.epsilon)
        routing_weights[row].store(weights * scoring.scale)


def _softmax(isa: Instructions, logits: Array, experts: int, out: Array) -> None:
    best = scratch(np.int32, 1)
    _top_k(isa, logits, experts, best)
    peak = logits[best.load()].load()
    total = _sum_of_exponentials(isa, logits, experts, peak)
    for start, width in spans(experts, isa.lanes):
        out[start].store(exp2((logits[start].load(width) - peak) * LOG2_E) / total)


def _sum_of_exponentials(isa: Instructions, logits: Array, experts: int, peak: Value) -> Value:
    totals = Variable(constant(0.0, isa.lanes))
    for start, width in spans(experts, isa.lanes):
        terms = exp2((logits[start].load(width) - peak) * LOG2_E)
        totals.set(totals.get() + terms.shuffle([min(lane, width) for lane in range(isa.lanes)]))
    return reduce(Value.__add__, totals.get())


def _within_best_groups(isa: Instructions, scores: Array, experts: int, limit: GroupLimit) -> Array:
    """Return a copy of `scores` that holds minus infinity outside the best of the router's groups."""
    size = experts // limit.groups
    group_scores, best_members = scratch(np.float32, limit.groups), scratch(np.int32, limit.summed)
    with loop(0, limit.groups) as group:
        members = scores[group * size]
        _top_k(isa, members, size, best_members)
        first, *others = (members[best_members[rank].load()].load() for rank in range(limit.summed))
        group_scores[group].store(sum(others, first))
    best_groups, allowed = scratch(np.int32, limit.top_groups), scratch(np.float32, experts)
    _top_k(isa, group_scores, limit.groups, best_groups)
    for start, width in spans(experts, isa.lanes):
        allowed[start].store(constant(-math.inf, width))
    with loop(0, limit.top_groups) as rank:
        first_member = best_groups[rank].load() * size
        for start, width in spans(size, isa.lanes):
            allowed[first_member + start].store(scores[first_member + start].load(width))
    return allowed


def _top_k(isa: Instructions, logits: Array, experts: int, choices: Array) -> None:
    """List the experts with the highest logits, best first. Of two equal ones, the lower number wins.

    Each gets an integer key, with its logit above its number. Keys are distinct and ordered even if a logit is a NaN,
    so the choices are always different experts that exist.
    """
    lanes = isa.lanes
    padded = round_up(experts, lanes)
    keys = scratch(np.int64, padded)
    keys[padded - lanes].store(constant(_LOWEST, lanes))
    for start, width in spans(experts, lanes):
        bits = logits[start].load_bits(width).convert("sext", I64)
        numbers = lane_numbers(lanes).shuffle(list(range(width))).convert("zext", I64) + start
        keys[start].store(select(bits < 0, -(2**31) - bits, bits) << 32 | experts - numbers)
    previous = Variable(_HIGHEST)
    with loop(0, choices.shape[0]) as rank:
        best = Variable(constant(_LOWEST, lanes))
        with loop(0, padded, lanes) as start:
            some = keys[start].load(lanes)
            best.set(maximum(best.get(), select(some < previous.get(), some, _LOWEST)))
        previous.set(reduce(maximum, best.get()))
        choices[rank].store(experts - (previous.get() & 0xFFFFFFFF))


def group_by_expert(
    _isa: Instructions,
    task: Value,
    rows: Array,
    choices: Array,
    slots: Array,
    groups: Array,
    group_count: Array,
    experts: int,
) -> None:
    """Give each choice a slot by a counting sort, and list the groups in the order of the experts."""
    declare_tasks(task, 1)
    top_k, tally = choices.shape[1], scratch(np.int32, experts)
    with loop(0, experts) as expert:
        tally[expert].store(0)
    with loop(0, rows.load()) as row, loop(0, top_k) as rank:
        count = tally[choices[row, rank].load()]
        count.store(count.load() + 1)
    listed, taken = Variable(0), Variable(0)
    with loop(0, experts) as expert, when((size := tally[expert].load()) > 0):
        for word, value in ((EXPERT, expert), (FIRST_SLOT, taken.get()), (SLOTS, size)):
            groups[listed.get(), word].store(value)
        tally[expert].store(taken.get())  # From here on, it is the expert's next free slot.
        listed.set(listed.get() + 1)
        taken.set(taken.get() + size)
    group_count.store(listed.get())
    with loop(0, rows.load()) as row, loop(0, top_k) as rank:
        free = tally[choices[row, rank].load()]
        slots[row, rank].store(free.load())
        free.store(free.load() + 1)


def combine_experts(
    isa: Instructions,
    task: Value,
    rows: Array,
    slots: Array,
    routing_weights: Array,
    results: Array,
    shared: bool,
    shared_gates: Array | None,
    out: Array,
    size: int,
) -> None:
    """Write each token's weighted sum of its experts' results to `out`, adding them from the best expert down.

    With `shared`, `out` holds a shared expert's result. That is the first term, times the sigmoid of any gate.
    """
    with task_rows(task, rows) as row:
        terms = [
            (results[slots[row, rank].load()], routing_weights[row, rank].load()) for rank in range(slots.shape[1])
        ]
        if shared:
            gate = constant(1.0) if shared_gates is None else times_sigmoid(1.0, shared_gates[row, 0].load())
            terms.insert(0, (out[row], gate))
        for start, width in spans(size, isa.lanes):
            total = constant(0.0, width)
            for result, weight in terms:
                total = multiply_add(result[start].load(width), weight, total)
            out[row, start].store(total)
