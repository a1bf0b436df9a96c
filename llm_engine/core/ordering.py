"""The order in which the sequences of several tenants get a step's tokens, and give up their blocks."""

from collections import defaultdict
from operator import attrgetter

from llm_engine.core.sequence import Sequence


def by_precedence(sequences: list[Sequence]) -> list[Sequence]:
    """Sort sequences by their tenant's load, as the highest that any of them was told, and then by their order."""
    if len({each.precedence.tenant for each in sequences}) < 2:
        return sorted(sequences, key=attrgetter("order"))
    loads: dict[str, float] = {}
    for each in sequences:
        loads[each.precedence.tenant] = max(each.precedence.load, loads.get(each.precedence.tenant, 0.0))
    return sorted(sequences, key=lambda each: (loads[each.precedence.tenant], each.order))


def sort_for_preemption(running: list[Sequence]) -> None:
    """Sort sequences by the tokens that their tenant holds for its weight, and then by their order."""
    held = _held_tokens(running)
    running.sort(key=lambda each: (held[each.precedence.tenant], each.order))


def victim_for(urgent: Sequence, running: list[Sequence], waiting: list[Sequence]) -> Sequence | None:
    """Choose who gives way to an urgent sequence that lacks blocks: one whose tenant holds more and goes later."""
    sort_for_preemption(running)
    victim, held = running[-1], _held_tokens([*running, urgent])
    order = by_precedence([victim, *waiting])
    holds_more = held[victim.precedence.tenant] > held[urgent.precedence.tenant]
    return victim if holds_more and order.index(urgent) < order.index(victim) else None


def _held_tokens(sequences: list[Sequence]) -> dict[str, float]:
    """Count each tenant's tokens, over its weight."""
    held: defaultdict[str, float] = defaultdict(float)
    for each in sequences:
        held[each.precedence.tenant] += len(each.token_ids) / each.precedence.weight
    return held


def of_tenants(sequences: list[Sequence], tenants: set[str]) -> list[Sequence]:
    return [each for each in sequences if each.precedence.tenant in tenants]
