"""Convert between float32 and the bits of bfloat16 or float16. Narrowing rounds to nearest even."""

from llm_engine.backends.cpu.codegen.values import BF16, EMITTER, F16, F32, I16, I32, Value, minimum, select

_SIGN, _INFINITY = 1 << 31, 0x7F800000


def from_bfloat16(bits: Value) -> Value:
    return (bits.convert("zext", I32) << 16).convert("bitcast", F32)


def to_bfloat16(value: Value) -> Value:
    if EMITTER.get().isa.dot:
        return value.convert("fptrunc", BF16).convert("bitcast", I16)
    rounded = _drop_bits(value.convert("bitcast", I32), 16)
    return select(value.equals(value), rounded, 0x7FC0).convert("trunc", I16)  # the carry could undo a NaN


def from_float16(bits: Value) -> Value:
    if _converts_float16():
        return bits.convert("bitcast", F16).convert("fpext", F32)
    wide = bits.convert("zext", I32)
    moved = (wide & 0x7FFF) << 13
    finite = (moved.convert("bitcast", F32) * 2.0**112).convert("bitcast", I32)  # corrects the exponent's bias
    return (select(moved < 0x7C00 << 13, finite, moved | _INFINITY) | (wide << 16 & _SIGN)).convert("bitcast", F32)


def to_float16(value: Value) -> Value:
    if _converts_float16():
        return value.convert("fptrunc", F16).convert("bitcast", I16)
    bits = value.convert("bitcast", I32)
    size = bits & (_SIGN - 1)
    normal = minimum(_drop_bits(size - (112 << 23), 13), 0x7C00)
    # Added to a half, a tiny number is rounded to the step of float16's subnormals.
    subnormal = (size.convert("bitcast", F32) + 0.5).convert("bitcast", I32) & 0x7FF
    narrow = select(size > _INFINITY, 0x7E00, select(size < 113 << 23, subnormal, normal))
    return (narrow | (bits & _SIGN) >> 16).convert("trunc", I16)


def _converts_float16() -> bool:
    """Tell whether the processor converts float16. If not, LLVM would call a library that may be missing."""
    return bool({"f16c", "neon"} & set(EMITTER.get().isa.features))


def _drop_bits(bits: Value, count: int) -> Value:
    """Shift right by `count` bits, rounding to nearest even."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count
