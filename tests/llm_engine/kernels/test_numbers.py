"""The generated conversions and elementary functions, against torch and NumPy."""

import numpy as np
import pytest
import torch

from llm_engine.backends.cpu.codegen.arrays import NUMPY_TYPES
from llm_engine.backends.cpu.codegen.flow import loop
from llm_engine.backends.cpu.codegen.jit import Call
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


def apply(isa, name, source, dtype=np.float32):
    out = np.empty(len(source), dtype)
    Call(apply_to_all, isa, source=source, out=out, name=name)(len(source))
    return out


def as_floats(bits, dtype):
    return torch.from_numpy(bits.view(np.int16)).view(getattr(torch, dtype)).float().numpy()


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
    expected = torch.from_numpy(source).to(getattr(torch, dtype)).float().numpy()
    np.testing.assert_array_equal(as_floats(apply(isa, "copy", source, NUMPY_TYPES[dtype]), dtype), expected)


@each_isa
def test_the_functions_are_accurate_over_their_whole_range(isa):
    sizes = np.geomspace(1e-6, 1e6, 4096, dtype=np.float32)
    x = np.concatenate([sizes, -sizes])
    wide = torch.from_numpy(x).double()
    gelu = torch.nn.functional.gelu(wide, approximate="tanh")
    for name, expected in (("tanh", wide.tanh()), ("silu", torch.nn.functional.silu(wide)), ("gelu_tanh", gelu)):
        np.testing.assert_allclose(apply(isa, name, x), expected, rtol=1e-6, atol=0 if name == "tanh" else 1e-7)
        assert np.isnan(apply(isa, name, np.full(16, np.nan, np.float32))).all()
    x = np.linspace(-125, 125, 4096, dtype=np.float32)
    np.testing.assert_allclose(apply(isa, "exp2", x), np.exp2(x.astype(float)), rtol=3e-7)
    assert apply(isa, "exp2", np.array([0, -127, -1e30, -np.inf] * 4, np.float32)).tolist() == [1, 0, 0, 0] * 4
