"""A mixture of experts in plain torch, with one product for each expert that the step uses."""

import torch
from torch import Tensor

from llm_engine.backends.torch.step import TorchStep
from llm_engine.layers.moe.spec import MixtureOfExperts
from llm_engine.layers.parts import GatedMLP


def run(moe: MixtureOfExperts, step: TorchStep, x: Tensor) -> Tensor:
    def apply(expert: GatedMLP, inputs: Tensor) -> Tensor:
        return step.linear(expert.out, step.linear(expert.gate_up, inputs))

    routed = step.norm(step.residual, moe.router_norm) * moe.hidden_size**-0.5 if moe.router_norm else x
    logits, shared_gates = step.linear(moe.router, routed).float().tensor_split([moe.count], dim=1)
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
            results.append(apply(moe.experts[number], inputs))
    by_token = torch.cat(results)[order.argsort()].unflatten(0, choices.shape)  # [tokens, top_k, hidden]
    total = (by_token * routing_weights[:, :, None]).sum(1)
    return total + apply(moe.shared, x) * shared_gates.sigmoid() if moe.shared else total
