"""Each Triton kernel of a decoder layer must equal plain torch, and must compile for GPUs that are not here."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support.triton_kernels import (
    IN_INTERPRETER,
    ON_GPU,
    compile_ahead_of_time,
    on_each_device,
    recorded_launches,
)
from tests.support.weight_formats import FORMATS, random_matrix

# isort: split
from llm_engine.backends.cuda.kernels import attention, experts
from llm_engine.backends.cuda.kernels.activation import gated_activation
from llm_engine.backends.cuda.kernels.attention import Work, paged_attention, span_tokens
from llm_engine.backends.cuda.kernels.experts import choose_by_logits, group_by_expert
from llm_engine.backends.cuda.kernels.norm import add_and_norm, norm_in_place
from llm_engine.backends.cuda.kernels.product import expand
from llm_engine.backends.cuda.kernels.rotary import rotate_and_store
from llm_engine.backends.cuda.linear import FusedLinear
from llm_engine.backends.torch.linear import load_matrix
from tests.support.weight_formats import dequantize

EPS = 1e-5
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
in_each_type = pytest.mark.parametrize(
    ("device", "dtype"),
    [
        pytest.param("cpu", torch.float16, marks=IN_INTERPRETER, id="cpu"),
        *(pytest.param("cuda", dtype, marks=ON_GPU, id=f"cuda-{dtype}") for dtype in TOLERANCES),
    ],
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(ours, expected, size=1):
    tolerance = TOLERANCES[ours.dtype]
    torch.testing.assert_close(ours.double(), expected.double(), rtol=tolerance, atol=tolerance * size)


def norm(x, weight):
    return x if weight is None else functional.rms_norm(x.float(), weight.shape, weight, EPS)


@in_each_type
@pytest.mark.parametrize(("adds", "sandwich"), [(False, False), (True, False), (True, True)])
def test_the_residual_is_added_and_normed(device, dtype, adds, sandwich):
    hidden, delta = torch.randn(2, 3, 1100, device=device)
    weight, delta_weight = torch.randn(2, 1100, device=device)
    delta, delta_weight = delta.to(dtype) if adds else None, delta_weight if sandwich else None
    total, normed = add_and_norm(hidden, delta, delta_weight, weight, EPS, dtype)
    expected = hidden + norm(delta, delta_weight) if adds else hidden
    assert (total.dtype, normed.dtype) == (torch.float32, dtype)
    assert_close(total, expected)
    assert_close(normed, norm(expected, weight))


@in_each_type
def test_some_columns_are_normed_in_place_and_the_others_stay(device, dtype):
    qkv, weight = torch.randn(3, 200, device=device).to(dtype), torch.randn(72, device=device)
    expected = qkv.double()
    expected[:, 96:168] = norm(qkv[:, 96:168], weight)
    norm_in_place(qkv[:, 96:168], weight, EPS)
    assert_close(qkv, expected)


@in_each_type
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_the_activation_gates_the_up_projection(device, dtype, activation):
    gate_up = (4 * torch.randn(3, 2 * 1100, device=device)).clamp(-9, 9).to(dtype)
    gate, up = gate_up.double().chunk(2, dim=1)
    activated = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    assert_close(gated_activation(gate_up, activation), activated * up)


@in_each_type
@pytest.mark.parametrize("head_norms", [False, True])
def test_heads_are_rotated_and_the_kv_lands_in_its_slots_alone(device, dtype, head_norms):
    qkv = torch.randn(3, 6 + 2 + 2, 24, device=device).to(dtype)
    positions, slots = torch.tensor([[0, 7, 131_000], [40, 3, 17]], dtype=torch.int32, device=device)
    pool = torch.zeros(2, 3, 16, 2, 24, dtype=dtype, device=device)
    frequencies, norms = torch.rand(12, device=device), torch.randn(2, 24, device=device) if head_norms else [None] * 2
    queries = rotate_and_store(qkv.flatten(1), positions, slots, *pool, frequencies, 1.25, *norms, EPS)

    def rotated(x, weight):
        turns = torch.polar(torch.tensor(1.25, device=device), positions[:, None, None] * frequencies)
        turned = torch.complex(*norm(x.float(), weight).chunk(2, dim=-1)) * turns
        return torch.cat([turned.real, turned.imag], dim=-1)

    (q, k, v), expected = qkv.split([6, 2, 2], dim=1), torch.zeros(2, 48, 2, 24, device=device)
    expected[0, slots], expected[1, slots] = rotated(k, norms[1]), v.float()
    assert_close(queries, rotated(q, norms[0]))
    assert_close(pool.flatten(1, 2), expected)


class PagedSequence:
    """One sequence lies in shuffled pages of the second layer group, and every other slot holds NaN."""

    def __init__(self, device, dtype, length, sharing=3, kv_heads=2, head_dim=24):
        self.q = torch.randn(length, sharing * kv_heads, head_dim, device=device).to(dtype)
        self.kv = torch.randn(2, length, kv_heads, head_dim, device=device).to(dtype)
        self.sharing, self.table = sharing, torch.randperm(length // 16 + 2, device=device).int()

    def attend(self, decodes, chunk, window, cap):
        """Attend for these single positions and then for a chunk, with only the KV that they may see."""
        positions, (_, _, kv_heads, head_dim) = [*decodes, *chunk], self.kv.shape
        held = torch.arange(max(0, min(positions) + 1 - window) if window else 0, max(positions) + 1)
        pool = self.kv.new_full((2, len(self.table), 16, kv_heads, head_dim), torch.nan)
        pool[:, self.table[held // 16], held % 16] = self.kv[:, held]
        step, first = span_tokens(self.sharing, head_dim, self.q.dtype), len(decodes)
        work = Work(
            self.ints([(row, 1, position, 0) for row, position in enumerate(decodes)]),
            self.ints([(first + n, len(chunk[n : n + step]), chunk[n], 0) for n in range(0, len(chunk), step)]),
            torch.cat([torch.zeros_like(self.table), self.table]),
            self.ints([len(self.table)]),
        )
        return paged_attention(self.q[positions], *pool, work, 1, window, 0.3, cap)

    def dense(self, positions, window, cap):
        keys, values = self.kv.double().repeat_interleave(self.sharing, dim=2)
        scores = torch.einsum("qhd,khd->hqk", self.q[positions].double(), keys) * 0.3
        scores = cap * (scores / cap).tanh() if cap else scores
        distance = self.ints(positions)[:, None] - self.ints(range(len(keys)))
        visible = (distance >= 0) & (distance < (window or len(keys)))
        return torch.einsum("hqk,khd->qhd", scores.where(visible, -torch.inf).softmax(-1), values)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.q.device)


@in_each_type
@pytest.mark.parametrize(("window", "cap", "decodes"), [(None, None, [0, 64, 1099]), (70, 1.5, [191, 197, 1099])])
def test_paged_attention_equals_dense_attention(device, dtype, window, cap, decodes):
    sequence, chunk = PagedSequence(device, dtype, 1100), range(150, 200)
    assert_close(sequence.attend(decodes, chunk, window, cap), sequence.dense([*decodes, *chunk], window, cap))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("sharing", "head_dim"), [(1, 64), (7, 128), (2, 256), (71, 80)])
def test_paged_attention_takes_the_heads_of_real_models(device, dtype, sharing, head_dim):
    sequence, chunk = PagedSequence(device, dtype, 2100, sharing, 2, head_dim), range(900, 1300)
    expected = sequence.dense([5, 2099, *chunk], None, None)
    assert_close(sequence.attend([5, 2099], chunk, None, None), expected, size=2)


@on_each_device
def test_a_token_attends_to_the_same_bits_in_any_chunk_and_batch(device):
    sequence = PagedSequence(device, torch.float16, 200, kv_heads=1)
    together = sequence.attend([130, 199], range(100, 160), 70, None)
    assert torch.equal(together[1:2], sequence.attend([199], range(0), 70, None))
    assert torch.equal(together[-9:], sequence.attend([], range(151, 160), 70, None))


@on_each_device
@pytest.mark.parametrize("window", [None, 200])
def test_a_tile_gives_the_same_bits_with_and_without_its_mask(device, window):
    sequence = PagedSequence(device, torch.float16, 330, sharing=1, kv_heads=1)
    together = sequence.attend([], range(200, 328), window, None)
    assert_close(together, sequence.dense(range(200, 328), window, None))
    assert torch.equal(together[60:68], sequence.attend([], range(260, 268), window, None))


@on_each_device
def test_a_decoding_token_has_the_same_bits_however_many_programs_share_its_splits(device, monkeypatch):
    sequence = PagedSequence(device, torch.float16, 2500, kv_heads=1)
    alone = sequence.attend([2499], range(0), None, None)
    assert_close(alone, sequence.dense([2499], None, None))
    monkeypatch.setattr(attention, "_DECODE_PROGRAMS", 1)
    assert torch.equal(alone, sequence.attend([2499], range(0), None, None))


@in_each_type
@pytest.mark.parametrize("renormalize", [False, True])
def test_each_token_takes_its_best_experts_and_the_lower_of_equal_ones(device, dtype, renormalize):
    logits = torch.randn(5, 13, device=device).mul(2).round().to(dtype)[:, :11]
    logits[4, 1:] = torch.nan
    chosen, weights = choose_by_logits(logits, 3, renormalize)
    best, expected = (each[:4, :3] for each in logits.float().sort(descending=True, stable=True))
    assert chosen[:4].tolist() == expected.tolist()
    assert_close(weights[:4], best.softmax(1) if renormalize else logits[:4].float().softmax(1).gather(1, expected))
    assert chosen[4].tolist() == [0, 1, 2] and weights[4].isnan().all()


@in_each_type
@pytest.mark.parametrize(("name", "tokens"), [(None, 1), (None, 90), ("Q4_K", 20)])
def test_a_grouped_product_equals_each_choice_by_itself(device, dtype, name, tokens, monkeypatch):
    monkeypatch.setattr(experts, "_GROUPING_BLOCK", 128)
    stored = [random_matrix(FORMATS[name or "Q4_0"], seed) for seed in range(5)]
    dense = torch.stack([torch.from_numpy(dequantize(each)) for each in stored]).to(device, dtype)
    biases = torch.randn(dense.shape[:2], device=device).to(dtype)
    parts = [load_matrix(each, device, dtype) for each in (stored if name else dense)]
    stack = FusedLinear.of(parts, list(biases), dtype)
    # Every token takes the last expert, and none takes the first.
    chosen = torch.stack([torch.full((tokens,), 4), torch.randint(1, 4, (tokens,))], dim=1).to(device)
    groups, flat = group_by_expert(chosen, 5), chosen.flatten()
    for rows in (tokens, 2 * tokens):
        x = torch.randn(rows, dense.shape[2], device=device).to(dtype) / 16
        inputs = x.double().repeat_interleave(2 * tokens // rows, dim=0)
        expected = torch.einsum("ci,coi->co", inputs, dense[flat].double()) + biases[flat]
        assert_close(stack.multiply_groups(x, groups, 2 * tokens), expected, size=expected.std().item())
    expected = x.double() @ dense[3].double().T + biases[3]
    assert_close(stack.by_expert(5)[3].multiply(x), expected, size=expected.std().item())


@in_each_type
@pytest.mark.parametrize("name", FORMATS)
def test_a_quantised_product_equals_the_product_with_the_expanded_weights(device, dtype, name):
    matrix = random_matrix(FORMATS[name])
    linear = FusedLinear.of([load_matrix(matrix, device, dtype)], [None], dtype)
    weights = torch.from_numpy(dequantize(matrix)).to(device, dtype).double()
    for tokens in (3, 19, 130, 257):
        x = torch.randn(tokens, weights.shape[1], device=device).to(dtype) / 16
        expected = x.double() @ weights.T
        assert_close(linear.multiply(x), expected, size=expected.std().item())


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
def test_the_largest_vocabulary_is_expanded_whole(device):
    matrix = random_matrix(FORMATS["Q4_0"], outputs=262_208, inputs=32)  # Gemma 3's
    assert np.array_equal(expand(load_matrix(matrix, device, torch.float32), torch.float32).cpu(), dequantize(matrix))


@on_each_device
def test_the_parts_of_a_layer_are_stacked_as_far_as_their_formats_allow(device):
    names = ["Q4_K", "Q4_K", "Q6_K", "GPTQ", "GPTQ"]  # The last two have their columns in different orders.
    matrices = [random_matrix(FORMATS[name], seed, 5 + seed, 70) for seed, name in enumerate(names)]
    dense = [torch.randn(4, 70), *(torch.from_numpy(dequantize(matrix)) for matrix in matrices)]
    parts = [load_matrix(matrix, device, torch.float32) for matrix in (dense[0], *matrices)]
    biases = [torch.randn(len(each), device=device) if index % 2 else None for index, each in enumerate(dense)]
    linear, x = FusedLinear.of(parts, biases, torch.float32), torch.randn(2, 70, device=device) / 16
    expected = [functional.linear(x, each.to(device), bias) for each, bias in zip(dense, biases, strict=True)]
    with recorded_launches() as launches:
        assert_close(linear.multiply(x), torch.cat(expected, dim=1), size=10)
    assert sum(launch["kernel"].endswith(":_product") for launch in launches) == 4
    for part, view in zip(parts, linear.parts, strict=True):
        np.testing.assert_allclose(view.multiply(x).cpu(), part.multiply(x).cpu(), atol=1e-4)


@pytest.mark.slow
def test_every_kernel_compiles_for_ampere_and_hopper():
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    ints, floats = empty(4, dtype=torch.int32), empty(4096, dtype=torch.float32)
    pages, spans = empty(9, 16, 8, 128), ints[None]
    with recorded_launches(run=False) as launches:
        add_and_norm(floats[None], empty(1, 4096), floats, floats, EPS, torch.bfloat16)
        norm_in_place(empty(1, 6144)[:, :4096], floats, EPS)
        gated_activation(empty(1, 2 * 14336), "gelu_tanh")
        queries = rotate_and_store(empty(1, 6144), ints, ints, pages, pages, floats, 1.0, floats, floats, EPS)
        paged_attention(queries, pages, pages, Work(spans, spans, ints, ints), 0, 4096, 0.1, 50.0)
        for name, tokens in (("Q2_K", 1), ("Q6_K", 100), ("FP8", 1), ("NVFP4", 300)):
            matrix = load_matrix(random_matrix(FORMATS[name], inputs=1024), "meta", torch.bfloat16)
            FusedLinear.of([matrix], [None], torch.bfloat16).multiply(empty(tokens, 1024))
        stack = FusedLinear.of([load_matrix(empty(4096, 1024), "meta", torch.bfloat16)], [None], torch.bfloat16)
        for tokens in (1, 2048):
            groups = group_by_expert(choose_by_logits(empty(tokens, 8), 2, True)[0], 8)
            stack.multiply_groups(empty(tokens, 1024), groups, 2 * tokens)
    kernels = "_add_and_norm _norm_in_place _gated_activation _rotate_and_store _attend _merge_splits _product"
    kernels += " _sum_rows _choose_by_logits _group_by_expert"
    assert compile_ahead_of_time(launches) == set(kernels.split())
