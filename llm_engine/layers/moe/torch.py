"""A mixture of experts in plain torch, with one product for each expert that the step uses."""

import torch
from torch import Tensor

from llm_engine.backends.torch.step import TorchStep
from llm_engine.layers.moe.spec import GroupLimit, MixtureOfExperts, Scoring
from llm_engine.layers.parts import GatedMLP


def run(moe: MixtureOfExperts, step: TorchStep, x: Tensor) -> Tensor:
    routed = step.norm(step.residual, moe.router_norm) * moe.hidden_size**-0.5 if moe.router_norm else x
    logits, shared_gates = step.linear(moe.router, routed).float().tensor_split([moe.count], dim=1)
    if moe.scoring:
        bias = step.vector(moe.score_bias)
        choices, routing_weights = choose_by_scores(logits, bias, moe.scoring, moe.top_k, moe.renormalize)
    else:
        best, choices = logits.topk(moe.top_k)  # each [tokens, top_k]
        routing_weights = best.softmax(-1) if moe.renormalize else logits.softmax(-1).gather(1, choices)
    if moe.expert_factors:
        routing_weights = routing_weights * step.vector(moe.expert_factors)[choices]

    by_expert, order = choices.flatten().sort(stable=True)
    used, counts = torch.stack(by_expert.unique_consecutive(return_counts=True)).tolist()
    tokens = order // moe.top_k
    results = []
    for number, own_tokens, inputs in zip(used, tokens.split(counts), x[tokens].split(counts), strict=True):
        with step.adapters.gathered(own_tokens):
            results.append(_run_expert(moe.experts[number], step, inputs))
    by_token = torch.cat(results)[order.argsort()].unflatten(0, choices.shape)  # [tokens, top_k, hidden]
    return add_shared_expert(moe, step, x, shared_gates, (by_token * routing_weights[:, :, None]).sum(1))


def add_shared_expert(moe: MixtureOfExperts, step: TorchStep, x: Tensor, gates: Tensor, total: Tensor) -> Tensor:
    """Return `total` with the result of the expert that every token takes, if there is one."""
    if not moe.shared:
        return total
    shared = _run_expert(moe.shared, step, x)
    return total + (shared * gates.float().sigmoid() if moe.shared_gate else shared)


def _run_expert(expert: GatedMLP, step: TorchStep, x: Tensor) -> Tensor:
    return step.linear(expert.out, step.linear(expert.gate_up, x))


def choose_by_scores(
    logits: Tensor, bias: Tensor | None, scoring: Scoring, top_k: int, renormalize: bool
) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their weights, both [tokens, top_k]."""
    scores = logits.sigmoid() if scoring.function == "sigmoid" else logits.softmax(-1)
    ranked = scores if bias is None else scores + bias
    if scoring.limit:
        ranked = _within_best_groups(ranked, scoring.limit)
    choices = ranked.topk(top_k).indices
    weights = scores.gather(1, choices)
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + scoring.epsilon)
    return choices, weights * scoring.scale


def _within_best_groups(scores: Tensor, limit: GroupLimit) -> Tensor:
    by_group = scores.unflatten(1, (limit.groups, -1))  # [tokens, groups, experts of a group]
    group_scores = by_group.topk(limit.summed).values.sum(2)
    best_groups = group_scores.topk(limit.top_groups).indices
    is_kept = torch.zeros_like(group_scores, dtype=torch.bool).scatter(1, best_groups, True)
    return by_group.where(is_kept[:, :, None], -torch.inf).flatten(1)
