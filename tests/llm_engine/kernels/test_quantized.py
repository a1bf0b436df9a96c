"""The kernels for quantised weights, against NumPy's product with the dequantised weights."""

from contextlib import closing
from dataclasses import replace
from hashlib import sha256
from types import SimpleNamespace

import numpy as np
import pytest

from llm_engine.backends.cpu import host
from llm_engine.backends.cpu.codegen import jit
from llm_engine.backends.cpu.memory import Buffers
from llm_engine.backends.cpu.packing import fused_runs, pack_linear
from llm_engine.backends.cpu.products.linear_layers import LinearLayers
from llm_engine.backends.cpu.threads import Program, ThreadTeam
from llm_engine.layers.parts import Linear, Matrix
from llm_engine.parallel.cores import CoreShare
from tests.support.activations import rounded_activations
from tests.support.tiles import with_low_tiles
from tests.support.weight_formats import FORMATS, INPUTS, OUTPUTS, ROWS, dequantize, random_matrix

pytestmark = pytest.mark.slow

VARIANTS = {isa.name: isa for isa in host.quantized_variants()}
RUNNABLE = [isa for isa in VARIANTS.values() if host.host_features() >= set(isa.features)]
BEST = next(isa for isa in RUNNABLE if not isa.dot)


class Rig:
    """One linear layer, made of these matrices."""

    def __init__(self, isa, *matrices, activation=None, max_rows=ROWS):
        named = {str(index): matrix for index, matrix in enumerate(matrices)}
        parts = (Matrix(name, *map(range, matrix.codes.shape)) for name, matrix in named.items())
        self.isa, self.layer, self.rows = isa, Linear(tuple(parts), activation), np.zeros(1, np.int32)
        formats = {name: matrix.format for name, matrix in named.items()}
        weights = SimpleNamespace(matrix=lambda part: named[part.name], bias=lambda part: None)
        runs = fused_runs(self.layer, formats)
        self.packed = dict(each for run, _ in runs for each in pack_linear(isa, run, weights, "float32"))
        buffers = Buffers(max_rows, isa.panel)
        self.source = buffers.get("source", np.float32, self.layer.inputs)
        self.out = buffers.get("out", np.float32, self.layer.outputs)
        self.layers = LinearLayers(isa, self.packed, formats, buffers)
        self.calls = list(self.layers.multiply(self.layer, self.rows, self.source, self.out))

    def run(self, calls, rows, threads=1):
        self.rows[0] = rows
        with closing(ThreadTeam(self.isa, CoreShare(threads))) as team:
            team.run(Program(calls))

    def multiply(self, x, threads=1):
        self.source[:] = np.nan
        self.source[: len(x), : x.shape[1]] = x
        self.run(self.calls, len(x), threads)
        return self.out[: len(x), : self.layer.outputs].copy()

    def embed(self, token_ids):
        self.run([self.layers.embed(self.layer, self.rows, token_ids, 1.0, self.source)], len(token_ids))
        return self.source[: len(token_ids), : self.layer.inputs]


def random_input(seed=1):
    return np.random.default_rng(seed).normal(size=(ROWS, INPUTS)).astype(np.float32)


def expected(x, isa, matrix):
    return rounded_activations(x, isa, matrix) @ dequantize(matrix).T


def assert_close(ours, exact):
    assert np.abs(ours - exact).max() < 2e-5 * np.abs(exact).max()


CASES = [(BEST, name) for name in FORMATS]
OTHERS = [with_low_tiles(isa) for isa in RUNNABLE if isa != BEST and not isa.dot]
CASES += [(isa, name) for isa in OTHERS for name in ("Q8_0", "Q6_K", "IQ4_XS")]
CASES += [(isa, "NVFP4") for isa in OTHERS if isa.name == "generic"]  # It widens float16 in software.


@pytest.mark.parametrize(("isa", "name"), CASES, ids=lambda each: getattr(each, "name", each))
def test_a_product_is_right_and_no_bit_of_it_depends_on_the_batch_or_the_threads(isa, name):
    matrix, x = random_matrix(FORMATS[name]), random_input()
    rig = Rig(isa, matrix)
    together = rig.multiply(x)
    assert_close(together, expected(x, isa, matrix))
    for rows in range(1, isa.integer_tile_rows + 1):
        assert np.array_equal(rig.multiply(x[-rows:], threads=3), together[-rows:])
    assert rig.packed["0"].nbytes == matrix.format.row_bytes(INPUTS) * -(-OUTPUTS // isa.panel) * isa.panel


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0", "FP8"])
def test_many_long_rows_have_the_bits_of_one_row_at_a_time(name):
    """The rows make two blocks, and their inputs several slices, of which the last is short and ends inside a block."""
    isa, matrix = with_low_tiles(BEST), random_matrix(FORMATS[name], inputs=41 * 32)
    x = np.random.default_rng(2).normal(size=(301, 41 * 32)).astype(np.float32)
    rig = Rig(isa, matrix, max_rows=len(x))
    together = rig.multiply(x, threads=2)
    assert_close(together, expected(x, isa, matrix))
    for row in (0, 149, 150, 300):
        assert np.array_equal(rig.multiply(x[row : row + 1])[0], together[row])


@pytest.mark.parametrize(("name", "digest"), [("avx2", "4b702991cbaef13a"), ("generic", "6583fd4f34681340")])
def test_a_change_of_any_bit_needs_a_new_kernel_version(name, digest):
    if VARIANTS[name] not in RUNNABLE:
        pytest.skip(f"this host lacks {name}")
    isa = with_low_tiles(VARIANTS[name])
    x = (np.arange(ROWS * INPUTS, dtype=np.float32).reshape(ROWS, -1) * 37 % 1009 - 500) / 64
    products = [Rig(isa, random_matrix(FORMATS[each])).multiply(x) for each in ("Q8_0", "Q6_K", "Q4_K")]
    assert (host.KERNEL_VERSION, sha256(np.array(products).tobytes()).hexdigest()[:16]) == (2, digest)


@pytest.mark.parametrize("name", ["Q8_0", "Q2_K", "Q4_K", "IQ4_XS", "FP8"])
def test_an_embedding_reads_back_exactly(name):
    matrix, token_ids = random_matrix(FORMATS[name]), np.array([0, 36, 9, 17, 31], np.int32)
    assert np.array_equal(Rig(BEST, matrix).embed(token_ids), dequantize(matrix)[token_ids])


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q6_K", "Q8_0"])
def test_the_largest_codes_and_activations_saturate_nothing(name):
    matrix, pairs = random_matrix(FORMATS[name]), [(1, 1), (-1, -1), (1, 0), (1, -1), (63.5, 63.5), (-125.5, -1.5)]
    matrix.codes[:] = 2**matrix.format.bits - 1
    matrix.codes[1, 1::2] = 0
    x = np.tile(np.float32(pairs), INPUTS)[:, :INPUTS]
    assert_close(Rig(BEST, matrix).multiply(x), expected(x, BEST, matrix))


def test_a_row_that_is_not_finite_stays_so_and_harms_no_other():
    rig, x = Rig(BEST, random_matrix(FORMATS["Q4_0"])), random_input()
    healthy = rig.multiply(x)
    x[0, 5], x[1, 70], x[2], x[3] = np.nan, np.inf, 0, 1e-42
    result = rig.multiply(x)
    assert not np.isfinite(result[:2]).any()
    assert np.abs(result[2:4]).max() < 1e-30
    assert np.array_equal(result[4:], healthy[4:])


@pytest.mark.parametrize("names", [("Q4_0", "Q4_0"), ("Q4_0", "Q8_0"), ("GPTQ", "GPTQ")])
def test_the_parts_of_a_layer_may_differ_in_format(names):
    matrices, x = [random_matrix(FORMATS[name], seed) for seed, name in enumerate(names)], random_input()
    isa = with_low_tiles(BEST)
    gate, up = (expected(x, isa, matrix) for matrix in matrices)
    assert_close(Rig(isa, *matrices).multiply(x), np.hstack([gate, up]))
    assert_close(Rig(isa, *matrices, activation="silu").multiply(x), gate / (1 + np.exp(-gate)) * up)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "GPTQ"])
def test_a_ranks_part_has_the_same_values(name):
    matrix = random_matrix(FORMATS[name], inputs=768)
    for inputs in (range(384), range(384, 768), range(96, 192), range(512, 768)):
        part = matrix.cut(range(3, 20), inputs)
        assert np.array_equal(dequantize(part), dequantize(matrix)[3:20, inputs.start : inputs.stop])
        layer = Linear((Matrix("0", range(3, 20), inputs),))
        assert fused_runs(layer, {"0": matrix.format}) == [(layer, part.format)]


@pytest.mark.parametrize(
    ("name", "machine", "instruction"),
    [
        ("avx2-vnni", "x86_64", "{vex}\tvpdpbusd"),
        ("avx512", "x86_64", "vpmaddubsw"),
        ("avx512-vnni", "x86_64", "vpdpbusd"),
        ("neon-dot", "aarch64", "sdot"),
        ("neon-i8mm", "aarch64", "usmmla"),
    ],
)
def test_other_processors_get_their_dot_product_and_a_layout_that_is_right(name, machine, instruction):
    matrix, x = random_matrix(FORMATS["IQ4_XS"]), random_input()
    rig = Rig(replace(VARIANTS[name], features=(), tile=VARIANTS[name].tile._replace(rows=1)), matrix)
    assert_close(rig.multiply(x), expected(x, rig.isa, matrix))
    special = rig.calls[-1].specialisation._replace(isa=replace(rig.isa, features=VARIANTS[name].features))
    module, target = jit.optimise(special, "kernel", f"{machine}-unknown-linux-gnu")
    assert instruction in target.emit_assembly(module)
