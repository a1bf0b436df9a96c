"""On random logits, both backends choose and weigh experts as the routers of Transformers do."""

from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel

from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.host import host_arithmetic, instructions_for
from llm_engine.backends.cpu.threads import Program, ThreadTeam
from llm_engine.families.experts import scoring_of
from llm_engine.layers.moe import cpu_routing
from llm_engine.layers.moe import torch as torch_routing
from llm_engine.layers.moe.spec import GroupLimit, Scoring
from llm_engine.parallel.cores import CoreShare

ROUTERS = {  # experts, top_k, groups, top groups, and other settings
    "deepseek_v3": (256, 8, 8, 4, {"routed_scaling_factor": 2.5}),
    "glm4_moe": (21, 5, 7, 2, {"norm_topk_prob": False}),
    "glm4_moe_lite": (64, 4, 1, 1, {"routed_scaling_factor": 1.8}),
    "mistral4": (40, 4, 4, 2, {"routed_scaling_factor": 0.5}),
    "deepseek_v2": (160, 6, 8, 3, {"topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0}),
}


def their_router(family):
    """Its weight is the identity, so its inputs are its logits."""
    experts, top_k, groups, top_groups, more = ROUTERS[family]
    settings = {"n_routed_experts": experts, "num_experts_per_tok": top_k, "n_group": groups, "topk_group": top_groups}
    settings |= {"hidden_size": experts, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 4}
    with torch.device("meta"):
        gate = AutoModel.from_config(AutoConfig.for_model(family, **settings, **more)).layers[-1].mlp.gate
    router = gate.to_empty(device="cpu").requires_grad_(False)
    router.weight.copy_(torch.eye(experts))
    return router


def choose_on_cpu(logits, bias, scoring, top_k, renormalize):
    isa, (rows, experts) = instructions_for(host_arithmetic("float32")), logits.shape
    choices, weights = np.zeros((rows, top_k), np.int32), np.zeros((rows, top_k), np.float32)
    arrays = {"rows": np.array([rows], np.int32), "logits": logits.numpy(), "choices": choices}
    arrays |= {"routing_weights": weights, "bias": None if bias is None else bias.numpy()}
    call = Call(cpu_routing.choose_by_scores, isa, **arrays, experts=experts, renormalize=renormalize, scoring=scoring)
    with closing(ThreadTeam(isa, CoreShare(1))) as team:
        team.run(Program([call]))
    return torch.from_numpy(choices).long(), torch.from_numpy(weights)


def by_expert(choices, weights):
    ordered, order = choices.sort()
    return ordered, weights.gather(1, order)


@pytest.mark.parametrize("choose", [choose_on_cpu, torch_routing.choose_by_scores], ids=["cpu", "torch"])
@pytest.mark.parametrize("family", ROUTERS)
def test_the_choices_and_weights_are_those_of_transformers(family, choose):
    router = their_router(family)
    bias, renormalize = getattr(router, "e_score_correction_bias", None), getattr(router, "norm_topk_prob", False)
    for seed in range(12):
        generator = torch.Generator().manual_seed(seed)
        logits = (0.5 + seed % 3) * torch.randn(1 + 3 * seed, router.num_experts, generator=generator) - seed % 4
        if bias is not None:  # Some biases make every score negative.
            bias.copy_(0.1 * torch.randn(len(bias), generator=generator) - 2 * (seed % 2))
        _, weights, choices = router(logits)
        ours = by_expert(*choose(logits, bias, scoring_of(router), router.top_k, renormalize))
        torch.testing.assert_close(ours, by_expert(choices, weights), rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("function", ["sigmoid", "softmax"])
def test_logits_that_are_no_numbers_still_choose_different_experts_that_exist(function):
    logits = np.random.default_rng(0).choice(np.array([np.nan, -np.nan, np.inf, -np.inf], np.float32), (9, 21))
    choices, _ = choose_on_cpu(torch.from_numpy(logits), None, Scoring(function, limit=GroupLimit(7, 2, 2)), 5, True)
    for row in choices.tolist():
        assert len(set(row) & set(range(21))) == 5
