"""The generated conversions and elementary functions, against NumPy."""

import numpy as np
import pytest

from llm_engine.backends.cpu.codegen.arrays import NUMPY_TYPES
from llm_engine.backends.cpu.codegen.flow import loop
from llm_engine.backends.cpu.codegen.jit import ArrayType, Call, Specialisation, optimise
from llm_engine.backends.cpu.functions import activate, exp2, tanh
from llm_engine.backends.cpu.host import VARIANTS, host_features

RUNNABLE = [isa for isa in VARIANTS if host_features() >= set(isa.features)]
each_isa = pytest.mark.parametrize("isa", RUNNABLE, ids=lambda isa: isa.name)
FUNCTIONS = {
    "copy": lambda x: x,
    "exp2": exp2,
    "tanh": tanh,
    "silu": lambda x: activate("silu", x),
    "gelu_tanh": lambda x: activate("gelu_tanh", x),
}


def apply_to_all(isa, count, source, out, name):
    with loop(0, count, isa.lanes) as at:
        out[at].store(FUNCTIONS[name](source[at].load(isa.lanes)))


def narrow_some(_isa, _task, source, out, lanes):
    out[0].store(source[0].load(lanes))


def apply(isa, name, source, dtype=np.float32):
    out = np.empty(len(source), dtype)
    Call(apply_to_all, isa, source=source, out=out, name=name)(len(source))
    return out


def as_floats(bits, dtype):
    if dtype == "float16":
        return bits.view(np.float16).astype(np.float32)
    return np.stack([np.zeros_like(bits), bits], axis=-1).view(np.float32)[:, 0]


def rounded(source, dtype):
    """A bfloat16 has eight significant bits, and `rint` rounds to nearest even."""
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype == "float16":
            return source.astype(np.float16).astype(np.float32)
        fraction, exponent = np.frexp(source)
        return np.ldexp(np.rint(fraction * 2**8), exponent - 8)


@each_isa
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_sixteen_bit_number_widens_exactly(isa, dtype):
    bits = np.arange(2**16, dtype=np.uint16).view(NUMPY_TYPES[dtype])
    np.testing.assert_array_equal(apply(isa, "copy", bits), as_floats(bits, dtype))


@each_isa
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrowing_rounds_to_nearest_even_and_keeps_a_nan(isa, dtype):
    ties = np.arange(2**20, dtype=np.uint32) << 12
    source = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    source[np.abs(source) < np.finfo(np.float32).tiny] = 0  # the bfloat16 instructions flush these
    expected = rounded(source, dtype)
    np.testing.assert_array_equal(as_floats(apply(isa, "copy", source, NUMPY_TYPES[dtype]), dtype), expected)


@pytest.mark.parametrize("lanes", [1, 2, 3, 4, 7, 16])
def test_arm_narrows_to_bfloat16_with_an_instruction_and_calls_no_library(lanes):
    isa = next(each for each in VARIANTS if each.name == "neon-bf16")
    source, out = (ArrayType.of(np.empty(16, dtype)) for dtype in (np.float32, NUMPY_TYPES["bfloat16"]))
    special = Specialisation(narrow_some, isa, (("source", source), ("out", out), ("lanes", lanes)))
    module, target = optimise(special, "kernel", "aarch64-unknown-linux-gnu")
    words = set(target.emit_assembly(module).split())
    assert words & {"bfcvt", "bfcvtn"}
    assert not words & {"bl", "blr"}


@each_isa
def test_the_functions_are_accurate_over_their_whole_range(isa):
    sizes = np.geomspace(1e-6, 1e6, 4096, dtype=np.float32)
    x = np.concatenate([sizes, -sizes])
    wide = x.astype(np.float64)
    silu = wide * (1 + np.tanh(wide / 2)) / 2
    gelu = wide * (1 + np.tanh(np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3))) / 2
    for name, expected in (("tanh", np.tanh(wide)), ("silu", silu), ("gelu_tanh", gelu)):
        np.testing.assert_allclose(apply(isa, name, x), expected, rtol=1e-6, atol=0 if name == "tanh" else 1e-7)
        assert np.isnan(apply(isa, name, np.full(16, np.nan, np.float32))).all()
    x = np.linspace(-125, 125, 4096, dtype=np.float32)
    np.testing.assert_allclose(apply(isa, "exp2", x), np.exp2(x.astype(float)), rtol=3e-7)
    assert apply(isa, "exp2", np.array([0, -127, -1e30, -np.inf] * 4, np.float32)).tolist() == [1, 0, 0, 0] * 4
