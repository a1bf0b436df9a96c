"""A mixture of experts on a GPU, with one product for all the experts. Its launches do not depend on the choices."""

import torch
from torch import Tensor

from llm_engine.backends.cuda.kernels.experts import choose_by_logits, group_by_expert
from llm_engine.backends.cuda.kernels.row_sum import sum_rows
from llm_engine.backends.cuda.step import CudaStep
from llm_engine.layers.moe import torch as plain
from llm_engine.layers.moe.spec import MixtureOfExperts


def run(moe: MixtureOfExperts, step: CudaStep, x: Tensor) -> Tensor:
    if step.grouped_linear is None:
        return plain.run(moe, step, x)
    logits, shared_gates = step.linear(moe.router, x).tensor_split([moe.count], dim=1)
    if moe.scoring:
        bias = step.vector(moe.score_bias)
        chosen, routing_weights = plain.choose_by_scores(logits.float(), bias, moe.scoring, moe.top_k, moe.renormalize)
    else:
        chosen, routing_weights = choose_by_logits(logits, moe.top_k, moe.renormalize)
    groups = group_by_expert(chosen, moe.count)
    gate_ups, outs = moe.expert_stacks
    activated = step.grouped_linear(gate_ups, x, groups, chosen.numel())
    results = step.grouped_linear(outs, activated, groups, chosen.numel())
    total = torch.empty_like(x, dtype=torch.float32)
    sum_rows(results.unflatten(0, chosen.shape), routing_weights, total)
    return plain.add_shared_expert(moe, step, x, shared_gates, total)
