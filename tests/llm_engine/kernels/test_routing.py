"""The kernels that choose each token's experts, sort the choices by expert, and run each expert."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.host import host_arithmetic, instructions_for
from llm_engine.backends.cpu.memory import Buffers
from llm_engine.backends.cpu.packing import fused_runs, pack_linear
from llm_engine.backends.cpu.products.linear_layers import LinearLayers
from llm_engine.backends.cpu.threads import Program, ThreadTeam
from llm_engine.layers.moe.cpu_products import multiply_experts
from llm_engine.layers.moe.cpu_routing import GROUP_WORDS, choose_experts, group_by_expert
from llm_engine.layers.parts import Linear, Matrix
from llm_engine.parallel.cores import CoreShare
from tests.support.weight_formats import FORMATS, INPUTS, OUTPUTS, random_matrix


def run(isa, calls):
    with closing(ThreadTeam(isa, CoreShare(2))) as team:
        team.run(Program(list(calls)))


def route(logits, top_k, renormalize):
    """Return the choices, their routing weights and their slots, and the groups."""
    isa, (rows, experts) = instructions_for(host_arithmetic("float32")), logits.shape
    choices, slots, weights = (np.zeros((rows, top_k), kind) for kind in (np.int32, np.int32, np.float32))
    groups, count = np.zeros((experts, GROUP_WORDS), np.int32), np.zeros(1, np.int32)
    shared = {"rows": np.array([rows], np.int32), "choices": choices, "experts": experts}
    calls = [
        Call(choose_experts, isa, logits=logits, routing_weights=weights, renormalize=renormalize, **shared),
        Call(group_by_expert, isa, slots=slots, groups=groups, group_count=count, **shared),
    ]
    run(isa, calls)
    return choices, weights, slots, groups[: count[0]]


@pytest.mark.parametrize(("experts", "top_k", "renormalize"), [(1, 1, False), (67, 5, False), (128, 8, True)])
def test_each_used_expert_is_listed_once_with_the_slots_of_all_its_tokens(experts, top_k, renormalize):
    for seed in range(20):
        random = np.random.default_rng(seed)
        logits = (random.integers(-40, 10 - seed, (seed + 1, experts)) / 4).astype(np.float32)  # with many ties
        choices, weights, slots, groups = route(logits, top_k, renormalize)
        assert np.array_equal(choices, np.argsort(-logits, kind="stable")[:, :top_k])
        chosen = np.take_along_axis(np.exp(logits), choices, 1)
        totals = (chosen if renormalize else np.exp(logits)).sum(1, keepdims=True)
        np.testing.assert_allclose(weights, chosen / totals, rtol=1e-5)
        used, sizes = np.unique(choices, return_counts=True)
        assert np.array_equal(groups, np.stack([used, sizes.cumsum() - sizes, sizes], 1))
        assert np.array_equal(slots.flatten(), choices.flatten().argsort(kind="stable").argsort())


def test_logits_that_are_no_numbers_still_choose_different_experts_that_exist():
    logits = np.random.default_rng(0).choice(np.array([np.nan, -np.nan, np.inf, -np.inf], np.float32), (9, 67))
    logits[0], logits[1] = np.uint32(0x7FFFFFFF).view(np.float32), np.uint32(0xFFFFFFFF).view(np.float32)
    for row in route(logits, 5, False)[0].tolist():
        assert len(set(row) & set(range(67))) == 5


@pytest.mark.slow
def test_an_expert_gives_the_bits_of_a_plain_layer_whatever_the_formats_of_the_others():
    isa = instructions_for(host_arithmetic("float32", quantized=True))
    kinds = ["Q4_K", "GPTQ", "Q4_K", "Q4_K", "GPTQ"]  # With GPTQ's `desc_act`, gate and up are multiplied apart.
    layers = [
        Linear(tuple(Matrix(f"{number}.{part}", range(OUTPUTS), range(INPUTS)) for part in ("gate", "up")), "silu")
        for number in range(len(kinds))
    ]
    formats = {part.name: FORMATS[kind] for layer, kind in zip(layers, kinds, strict=True) for part in layer.parts}
    matrices = {name: random_matrix(each, seed) for seed, (name, each) in enumerate(formats.items())}
    weights = SimpleNamespace(matrix=lambda part: matrices[part.name], bias=lambda part: None)
    runs = [each for layer in layers for each, _ in fused_runs(layer, formats)]
    packed = dict(array for each in runs for array in pack_linear(isa, each, weights, "float32"))
    buffers, groups = Buffers(50, isa.panel), np.array([(1, 0, 3), (2, 3, 37), (3, 40, 1), (4, 41, 9)], np.int32)
    linears, source = LinearLayers(isa, packed, formats, buffers), buffers.get("source", np.float32, INPUTS)
    together, alone = (buffers.get(name, np.float32, OUTPUTS) for name in ("together", "alone"))
    source[:] = np.random.default_rng(0).normal(size=source.shape)
    run(isa, multiply_experts(linears, layers, groups, np.array([len(groups)], np.int32), source, together))
    for expert, first, size in groups:
        run(isa, linears.multiply(layers[expert], np.array([size]), source[first:], alone[first:]))
    assert alone[:, :OUTPUTS].any(axis=1).all()
    assert np.array_equal(together[:, :OUTPUTS], alone[:, :OUTPUTS])
