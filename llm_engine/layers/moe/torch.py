"""This module computes a mixture of experts in torch, with one product for each expert that the step uses."""

from collections.abc import Callable

import torch
from torch import Tensor

from llm_engine.backends.torch.lora import TorchAdapters
from llm_engine.backends.torch.step import TorchStep
from llm_engine.layers.moe.spec import Expert, MixtureOfExperts
from llm_engine.layers.parts import Linear


def run_experts(step: TorchStep, moe: MixtureOfExperts, x: Tensor) -> Tensor:
    routed = factors = None
    if moe.router_norm and moe.factors and step.stream is not None:
        routed, factors = step.norm(step.stream, moe.router_norm) * x.shape[1] ** -0.5, step.vectors[moe.factors.name]
    return mix_experts(
        moe, x, lambda linear, inputs: torch.cat(step.linear(linear, inputs), dim=1), step.adapters, routed, factors
    )


def mix_experts(
    moe: MixtureOfExperts,
    x: Tensor,
    multiply: Callable[[Linear, Tensor], Tensor],
    adapters: TorchAdapters,
    routed: Tensor | None = None,
    factors: Tensor | None = None,
) -> Tensor:
    """Return float32 [tokens, hidden]. The host waits once for the routing, so no CUDA graph can hold this.

    The router reads `routed` if it is given, and `factors` multiply the experts' weights.
    """

    def apply(expert: Expert, inputs: Tensor) -> Tensor:
        return multiply(expert.out, multiply(expert.gate_up, inputs))

    logits, shared_gates = (
        multiply(moe.router, x if routed is None else routed).float().tensor_split([len(moe.experts)], dim=1)
    )
    best, choices = logits.topk(moe.top_k)  # each [tokens, top_k]
    shares = best.softmax(-1) if moe.renormalize else logits.softmax(-1).gather(1, choices)
    shares = shares if factors is None else shares * factors[choices]
    by_expert, order = choices.flatten().sort(stable=True)
    used, counts = torch.stack(by_expert.unique_consecutive(return_counts=True)).tolist()
    tokens, results = order // moe.top_k, []
    for number, own, inputs in zip(used, tokens.split(counts), x[tokens].split(counts), strict=True):
        with adapters.gathered(own):
            results.append(apply(moe.experts[number], inputs))
    total = (torch.cat(results)[order.argsort()].unflatten(0, choices.shape) * shares[:, :, None]).sum(1)
    return total + apply(moe.shared, x) * shared_gates.sigmoid() if moe.shared else total
