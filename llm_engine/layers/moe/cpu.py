"""The kernels of a mixture of experts on the tuned CPU path."""

from functools import partial

import numpy as np

from llm_engine.backends.cpu.step import Rows
from llm_engine.backends.cpu.workspace import Kernels, Workspace
from llm_engine.layers.moe.cpu_products import multiply_experts, scatter_and_multiply
from llm_engine.layers.moe.cpu_routing import (
    GROUP_WORDS,
    choose_by_scores,
    choose_experts,
    combine_experts,
    group_by_expert,
)
from llm_engine.layers.moe.spec import MixtureOfExperts


def kernels(moe: MixtureOfExperts, space: Workspace, rows: Rows) -> Kernels:
    """Yield the kernels that route `rows`, run each expert that they use once for all its tokens, and sum up."""
    top_k, hidden = moe.top_k, moe.hidden_size
    by_token, by_slot = space.buffers, space.buffers.taller(top_k)
    call = partial(space.call, rows=rows)

    logits = by_token.get("router logits", np.float32, moe.router.outputs)
    choices, slots = (by_token.get(name, np.int32, top_k)[:, :top_k] for name in ("choices", "slots"))
    weights = by_token.get("routing weights", np.float32, top_k)
    groups = by_slot.get("groups", np.int32, GROUP_WORDS)
    group_count = by_token.get("group count", np.int32, 1)[0]
    routed = space.normed
    if moe.router_norm:
        routed = by_token.get("routed", space.operand, hidden)
        weight = space.weights[moe.router_norm.name]
        yield space.add_norm(rows, space.residual, routed, space.derive(lambda: weight * hidden**-0.5))
    yield from space.linears.multiply(moe.router, rows.count, routed, logits)
    choose = partial(call, logits=logits, choices=choices, routing_weights=weights, experts=moe.count)
    if moe.scoring:
        yield choose(
            choose_by_scores, renormalize=moe.renormalize, scoring=moe.scoring, bias=space.vector(moe.score_bias)
        )
    else:
        yield choose(choose_experts, renormalize=moe.renormalize, factors=space.vector(moe.expert_factors))
    yield call(group_by_expert, choices=choices, slots=slots, groups=groups, group_count=group_count, experts=moe.count)

    if moe.shared:
        gated = by_token.get("gated", space.operand, moe.shared.gate_up.outputs)
        yield from space.linears.multiply(moe.shared.gate_up, rows.count, space.normed, gated)
        yield from space.linears.multiply(moe.shared.out, rows.count, gated, space.delta)

    linears, preparation = space.linears.for_experts(by_slot, rows.count, slots)
    yield from preparation
    gate_ups, outs = zip(*moe.experts, strict=True)
    inputs = by_slot.get("inputs", space.operand, hidden)
    gated = by_slot.get("gated", space.operand, gate_ups[0].outputs)
    results = by_slot.get("results", np.float32, hidden)
    scatter = partial(call, slots=slots, source=space.normed)
    yield from scatter_and_multiply(linears, gate_ups, groups, group_count, inputs, gated, scatter)
    yield from multiply_experts(linears, outs, groups, group_count, gated, results)
    yield call(
        combine_experts,
        slots=slots,
        routing_weights=weights,
        results=results,
        shared=moe.shared is not None,
        shared_gates=logits[:, moe.count :] if moe.shared and moe.shared_gate else None,
        out=space.delta,
        size=hidden,
    )
