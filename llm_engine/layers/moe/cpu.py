"""This module lists the kernels of a mixture of experts on the tuned CPU path."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.step import Rows
from llm_engine.backends.cpu.workspace import Workspace
from llm_engine.layers.moe.cpu_products import multiply_experts
from llm_engine.layers.moe.cpu_routing import (
    GROUP_WORDS,
    choose_experts,
    combine_experts,
    group_by_expert,
    scale_shares,
    scatter_tokens,
)
from llm_engine.layers.moe.spec import MixtureOfExperts


def experts_kernels(space: Workspace, moe: MixtureOfExperts, rows: Rows) -> Iterator[Call]:
    """Yield the kernels that route `rows`, run each expert that they use once for all its tokens, and sum up."""
    experts, top_k, hidden = len(moe.experts), moe.top_k, space.spec.hidden_size
    by_token, by_slot = space.buffers, space.buffers.taller(top_k)
    for_rows = partial(Call, isa=space.isa, rows=rows.count)

    logits = by_token.get("router logits", np.float32, moe.router.outputs)
    choices, slots = (by_token.get(name, np.int32, top_k)[:, :top_k] for name in ("choices", "slots"))
    shares = by_token.get("shares", np.float32, top_k)
    groups, group_count = by_slot.get("groups", np.int32, GROUP_WORDS), by_token.get("group count", np.int32, 1)[0]
    routed = by_token.get("routed", space.operand, hidden) if moe.router_norm else space.normed
    if moe.router_norm:
        yield space.add_norm(rows, space.residual, routed, space.weights[moe.router_norm.name] * hidden**-0.5)
    yield from space.linears.multiply(moe.router, rows.count, routed, logits)
    yield for_rows(
        choose_experts, logits=logits, choices=choices, shares=shares, experts=experts, renormalize=moe.renormalize
    )
    if moe.factors:
        yield for_rows(scale_shares, choices=choices, factors=space.weights[moe.factors.name], shares=shares)
    yield for_rows(
        group_by_expert, choices=choices, slots=slots, groups=groups, group_count=group_count, experts=experts
    )

    if moe.shared:
        gated = by_token.get("gated", space.operand, moe.shared.gate_up.outputs)
        yield from space.linears.multiply(moe.shared.gate_up, rows.count, space.normed, gated)
        yield from space.linears.multiply(moe.shared.out, rows.count, gated, space.delta)

    linears, preparation = space.linears.for_experts(by_slot, rows.count, slots)
    yield from preparation
    gate_ups, outs = zip(*moe.experts, strict=True)
    inputs, results = by_slot.get("inputs", space.operand, hidden), by_slot.get("results", np.float32, hidden)
    gated = by_slot.get("gated", space.operand, gate_ups[0].outputs)
    yield for_rows(scatter_tokens, slots=slots, source=space.normed, out=inputs, size=hidden)
    yield from multiply_experts(linears, gate_ups, groups, group_count, inputs, gated)
    yield from multiply_experts(linears, outs, groups, group_count, gated, results)
    yield for_rows(
        combine_experts,
        slots=slots,
        shares=shares,
        results=results,
        shared_gates=logits[:, experts:] if moe.shared else None,
        out=space.delta,
        size=hidden,
    )
