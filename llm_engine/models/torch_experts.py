"""This module computes a mixture of experts in torch, with one product for each expert that the step uses."""

from collections.abc import Callable

import torch
from torch import Tensor

from llm_engine.models.torch_layers import TorchStep
from llm_engine.spec.activations import SWIGLU_ALPHA, SWIGLU_LIMIT
from llm_engine.spec.experts import Expert, MixtureOfExperts
from llm_engine.spec.parts import Linear


def run_experts(step: TorchStep, moe: MixtureOfExperts, x: Tensor) -> Tensor:
    return mix_experts(moe, x, lambda linear, inputs: torch.cat(step.linear(linear, inputs), dim=1))


def swiglu_oai(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=SWIGLU_LIMIT)
    return gate * (gate * SWIGLU_ALPHA).sigmoid() * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


def mix_experts(moe: MixtureOfExperts, x: Tensor, multiply: Callable[[Linear, Tensor], Tensor]) -> Tensor:
    """Return float32 [tokens, hidden]. The host waits once for the routing, so no CUDA graph can hold this."""

    def apply(expert: Expert, inputs: Tensor) -> Tensor:
        return multiply(expert.out, multiply(expert.gate_up, inputs))

    logits, shared_gates = multiply(moe.router, x).float().tensor_split([len(moe.experts)], dim=1)
    best, choices = logits.topk(moe.top_k)  # each [tokens, top_k]
    shares = best.softmax(-1) if moe.renormalize else logits.softmax(-1).gather(1, choices)
    by_expert, order = choices.flatten().sort(stable=True)
    used, counts = torch.stack(by_expert.unique_consecutive(return_counts=True)).tolist()
    groups = x[order // moe.top_k].split(counts)
    results = torch.cat([apply(moe.experts[number], inputs) for number, inputs in zip(used, groups, strict=True)])
    total = (results[order.argsort()].unflatten(0, choices.shape) * shares[:, :, None]).sum(1)
    return total + apply(moe.shared, x) * shared_gates.sigmoid() if moe.shared else total
