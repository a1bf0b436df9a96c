"""Elementary functions and reductions on float32 vectors. Outside a reduction, lanes never meet."""

import math
from collections.abc import Callable

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import Variable, spans
from llm_engine.backends.cpu.codegen.values import (
    EMITTER,
    F32,
    I32,
    Number,
    Value,
    constant,
    intrinsic,
    maximum,
    minimum,
    select,
)
from llm_engine.layers.parts import SWIGLU_ALPHA, SWIGLU_LIMIT

LOG2_E = math.log2(math.e)
# Polynomials for 2 ** x on [-0.5, 0.5], highest power first. Relative errors: 1e-7; and 1e-4, for bfloat16 results.
_EXP2_FINE = (0.00132647273, 0.00967151305, 0.0555073375, 0.240222421, 0.693146978, 1.0)
_EXP2_COARSE = (0.0550089308, 0.242210984, 0.69328293, 1.0)


def multiply_add(a: Value, b: Number, c: Number) -> Value:
    """Return `a * b + c`, fused where the instruction set can."""
    return intrinsic("fma", a, b, c) if {"fma", "neon"} & set(EMITTER.get().isa.features) else a * b + c


def exp2(x: Value, coarse: bool = False) -> Value:
    """Return 2 ** x for `x` up to 127. It is exactly 1 at 0, and exactly 0 from -127 down."""
    x = maximum(-127.0, x)
    rounder = 1.5 * 2**23 + 127  # adding this leaves the nearest integer, as a biased exponent, in the lowest bits
    shifted = x + rounder
    fraction = x - (shifted - rounder)
    first, *others = _EXP2_COARSE if coarse else _EXP2_FINE
    result = constant(first, x.lanes)
    for coefficient in others:
        result = multiply_add(result, fraction, coefficient)
    return result * (shifted.convert("bitcast", I32) << 23).convert("bitcast", F32)


def tanh(x: Value) -> Value:
    square = x * x
    series = constant(62 / 2835, x.lanes)
    for coefficient in (-17 / 315, 2 / 15, -1 / 3, 1.0):
        series = multiply_add(series, square, coefficient)
    # Near zero the closed form loses its digits to cancellation.
    return select(square < 1 / 16, x * series, 1.0 - 2.0 / (exp2(minimum(126.0, x * (2 * LOG2_E))) + 1.0))


def times_sigmoid(factor: Number, x: Value) -> Value:
    """Return `factor * sigmoid(x)`."""
    return factor / (exp2(minimum(126.0, x * -LOG2_E)) + 1.0)


def activate(name: str, x: Value) -> Value:
    """Apply the squared ReLU, or else SiLU or the tanh form of GELU, which are both `x` times a sigmoid."""
    if name == "relu2":
        positive = maximum(0.0, x)
        return positive * positive
    return times_sigmoid(x, x if name == "silu" else x * multiply_add(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi))


def gate_and_up(name: str, gate: Value, up: Value) -> Value:
    """Return `activation(gate) * up`, or gpt-oss's clamped form of that."""
    if name != "swiglu_oai":
        return activate(name, gate) * up
    gate, up = minimum(SWIGLU_LIMIT, gate), maximum(-SWIGLU_LIMIT, minimum(SWIGLU_LIMIT, up))
    return times_sigmoid(gate, gate * SWIGLU_ALPHA) * (up + 1.0)


def reduce(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Fold the lanes, whose number is a power of two, in a fixed order."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(x.shuffle(list(range(half))), x.shuffle(list(range(half, x.lanes))))
    return x


def inverse_rms(row: Array, size: int, eps: float) -> Value:
    """Return the factor by which an RMS norm multiplies a row."""
    return 1.0 / intrinsic("sqrt", sum_of_squares(row, size) / float(size) + eps)


def sum_of_squares(row: Array, size: int) -> Value:
    lanes = 2 * EMITTER.get().isa.lanes  # two registers, to halve the chain of additions
    squares = Variable(constant(0.0, lanes))
    for start, width in spans(size, lanes):
        x = row[start].load(width).shuffle([min(lane, width) for lane in range(lanes)])
        squares.set(multiply_add(x, x, squares.get()))
    return reduce(Value.__add__, squares.get())
