"""Elementary functions and reductions on float32 vectors. Outside a reduction, lanes never meet."""

import math
from collections.abc import Callable

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import Variable, spans
from llm_engine.backends.cpu.codegen.values import (
    EMITTER,
    F32,
    I16,
    I32,
    Number,
    Value,
    call,
    constant,
    intrinsic,
    join,
    maximum,
    minimum,
    select,
)
from llm_engine.layers.parts import SWIGLU_ALPHA, SWIGLU_LIMIT

LOG2_E = math.log2(math.e)
ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float32's lowest bits.
# Polynomials for 2 ** x on [-0.5, 0.5], highest power first. Relative errors: 1e-7; and 1e-4, for bfloat16 results.
_EXP2_FINE = (0.00132647273, 0.00967151305, 0.0555073375, 0.240222421, 0.693146978, 1.0)
_EXP2_COARSE = (0.0550089308, 0.242210984, 0.69328293, 1.0)
_EXP2_ABOVE_ZERO = (0.0770677332, 0.227644239, 0.695116956, 1.0)  # the coarse one, on [0, 1]


def multiply_add(a: Value, b: Number, c: Number) -> Value:
    """Return `a * b + c`, fused where the instruction set can."""
    return intrinsic("fma", a, b, c) if {"fma", "neon"} & set(EMITTER.get().isa.features) else a * b + c


def exp2(x: Value, coarse: bool = False) -> Value:
    """Return 2 ** x for `x` up to 127. It is exactly 1 at 0, and exactly 0 from -127 down (if `coarse`, from -151)."""
    if coarse and "avx512dq" in EMITTER.get().isa.features:
        every_lane, as_usual, round_down = Value(I16(-1)), Value(I32(4)), Value(I32(9))
        fraction = call("llvm.x86.avx512.mask.reduce.ps.512", x.raw.type, x, round_down, x, every_lane, as_usual)
        power = _polynomial(_EXP2_ABOVE_ZERO, fraction)
        return call("llvm.x86.avx512.mask.scalef.ps.512", x.raw.type, power, x, x, every_lane, as_usual)
    x = maximum(-127.0, x)
    rounder = ROUNDER + 127  # So the integer comes out as a biased exponent.
    shifted = x + rounder
    fraction = x - (shifted - rounder)
    power = _polynomial(_EXP2_COARSE if coarse else _EXP2_FINE, fraction)
    return power * (shifted.convert("bitcast", I32) << 23).convert("bitcast", F32)


def _polynomial(coefficients: tuple[float, ...], x: Value) -> Value:
    result = constant(coefficients[0], x.lanes)
    for coefficient in coefficients[1:]:
        result = multiply_add(result, x, coefficient)
    return result


def tanh(x: Value) -> Value:
    square = x * x
    series = _polynomial((62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0), square)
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


def reduce(combine: Callable[[Value, Value], Value], x: Value, lanes: int = 1) -> Value:
    """Fold the lanes, whose number is a power of two, in a fixed order, until `lanes` are left."""
    while x.lanes > lanes:
        half = x.lanes // 2
        x = combine(x.shuffle(list(range(half))), x.shuffle(list(range(half, x.lanes))))
    return x


def reduce_each(combine: Callable[[Value, Value], Value], vectors: list[Value]) -> Value:
    """Return a vector whose lane i is `reduce` of vector i. Two vectors share each step, so it takes fewer."""
    count, size = len(vectors), vectors[0].lanes
    vectors = vectors + vectors[-1:] * (2 ** (count - 1).bit_length() - count)
    while size > 1 or len(vectors) > 1:
        if len(vectors) > 1:
            vectors = [join(first, second) for first, second in zip(vectors[::2], vectors[1::2], strict=True)]
        if size > 1:
            size //= 2
            halves = [[lane for lane in range(vectors[0].lanes) if lane // size % 2 == half] for half in (0, 1)]
            vectors = [combine(*map(x.shuffle, halves)) for x in vectors]
    return vectors[0].shuffle(list(range(count)))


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
