"""A `Value` is a number that exists only when the generated code runs. Arithmetic on it emits instructions.

No instruction carries a fast-math flag, so LLVM never reorders or fuses what a kernel spells out.
"""

from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

from llvmlite import ir

from llm_engine.backends.cpu.host import Instructions

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()


class _BFloat(ir.Type):
    """LLVM has this type, but llvmlite has no class for it."""

    intrinsic_name = "bf16"

    def _to_string(self) -> str:
        return "bfloat"


BF16 = _BFloat()
Number: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"


class Emitter(NamedTuple):
    """The state of the kernel that is being emitted."""

    builder: ir.IRBuilder
    isa: Instructions


EMITTER: ContextVar[Emitter] = ContextVar("emitter")


def builder() -> ir.IRBuilder:
    return EMITTER.get().builder


def vector_of(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


class Value:
    """A value is a scalar or a vector. Scalars and Python numbers spread to the lanes of the other operand."""

    def __init__(self, raw: ir.Value) -> None:
        self.raw = raw
        is_vector = isinstance(raw.type, ir.VectorType)
        self.lanes: int = raw.type.count if is_vector else 1
        self.element: ir.Type = raw.type.element if is_vector else raw.type

    def __bool__(self) -> bool:
        raise TypeError("this value is not known until the kernel runs; use `when` or `select`")

    def __add__(self, other: Number) -> "Value":
        return _apply("add", "fadd", self, other)

    def __sub__(self, other: Number) -> "Value":
        return _apply("sub", "fsub", self, other)

    def __rsub__(self, other: Number) -> "Value":
        return _apply("sub", "fsub", other, self)

    def __mul__(self, other: Number) -> "Value":
        return _apply("mul", "fmul", self, other)

    def __truediv__(self, other: Number) -> "Value":
        return _apply("", "fdiv", self, other)

    def __rtruediv__(self, other: Number) -> "Value":
        return _apply("", "fdiv", other, self)

    def __floordiv__(self, other: Index) -> "Value":
        """Divide integers. As with `%` and `>>`, the operands must not be negative."""
        return _apply("udiv", "", self, other)

    def __rfloordiv__(self, other: Index) -> "Value":
        return _apply("udiv", "", other, self)

    def __mod__(self, other: Index) -> "Value":
        return _apply("urem", "", self, other)

    def __lshift__(self, other: Index) -> "Value":
        return _apply("shl", "", self, other)

    def __rshift__(self, other: Index) -> "Value":
        return _apply("lshr", "", self, other)

    def __and__(self, other: Index) -> "Value":
        return _apply("and_", "", self, other)

    def __or__(self, other: Index) -> "Value":
        return _apply("or_", "", self, other)

    def __lt__(self, other: Number) -> "Value":
        return _compare("<", self, other)

    def __gt__(self, other: Number) -> "Value":
        return _compare(">", self, other)

    def __ge__(self, other: Number) -> "Value":
        return _compare(">=", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def equals(self, other: Number) -> "Value":
        return _compare("==", self, other)

    def convert(self, instruction: str, element: ir.Type) -> "Value":
        """Apply one of LLVM's conversions, such as `zext` or `bitcast`, to each lane."""
        return Value(getattr(builder(), instruction)(self.raw, vector_of(element, self.lanes)))

    def reinterpret(self, element: ir.Type, lanes: int) -> "Value":
        """Return the same bits as `lanes` elements of another type."""
        return Value(builder().bitcast(self.raw, vector_of(element, lanes)))

    def lane(self, index: int) -> "Value":
        return self if self.lanes == 1 else Value(builder().extract_element(self.raw, I32(index)))

    def shuffle(self, lanes: list[int]) -> "Value":
        """Return the given lanes, in that order. The lane after the last holds zero."""
        vector = self.raw
        if self.lanes == 1:
            vector = builder().insert_element(ir.VectorType(self.element, 1)(None), vector, I32(0))
        picked = builder().shuffle_vector(vector, vector.type(None), ir.VectorType(I32, len(lanes))(lanes))
        return Value(builder().extract_element(picked, I32(0)) if len(lanes) == 1 else picked)

    def spread(self, lanes: int) -> "Value":
        """Broadcast a scalar to `lanes` lanes. A vector stays as it is."""
        return self.shuffle([0] * lanes) if self.lanes == 1 < lanes else self


def constant(number: Number, lanes: int = 1) -> Value:
    """Python's integers become 64-bit integers, and its floats 32-bit floats."""
    value = number if isinstance(number, Value) else Value(I64(number) if isinstance(number, int) else F32(number))
    return value.spread(lanes)


def vector(scalars: list[Value]) -> Value:
    """Join scalars into one vector."""
    if len(scalars) == 1:
        return scalars[0]
    raw = ir.VectorType(scalars[0].element, len(scalars))(None)
    for lane, scalar in enumerate(scalars):
        raw = builder().insert_element(raw, scalar.raw, I32(lane))
    return Value(raw)


def transpose(rows: list[Value]) -> list[Value]:
    """Return the columns of a square of vectors, whose number of lanes is a power of two."""
    size, half = len(rows), len(rows) // 2
    interleaved = [lane for index in range(size) for lane in (index, size + index)]
    masks = [ir.VectorType(I32, size)(lanes) for lanes in (interleaved[:size], interleaved[size:])]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [Value(builder().shuffle_vector(low.raw, high.raw, mask)) for low, high in pairs for mask in masks]
    return rows


def join(first: Value, second: Value) -> Value:
    """Return a vector of twice the length, with the lanes of one and then those of the other."""
    lanes = list(range(2 * first.lanes))
    return Value(builder().shuffle_vector(first.raw, second.raw, ir.VectorType(I32, len(lanes))(lanes)))


def interleave(first: Value, second: Value) -> Value:
    """Return a vector of twice the length, which takes its lanes from the two in turn."""
    return join(first, second).shuffle([lane for index in range(first.lanes) for lane in (index, first.lanes + index)])


def lane_numbers(lanes: int) -> Value:
    """Return the vector 0, 1, 2 and so on, of 32-bit integers."""
    return Value(ir.VectorType(I32, lanes)(list(range(lanes))))


def select(condition: Value, then: Number, otherwise: Number) -> Value:
    """Choose between two values in each lane, without a branch."""
    return Value(builder().select(condition.raw, *(each.raw for each in _alike(then, otherwise))))


def maximum(a: Number, b: Number) -> Value:
    """Return the larger in each lane, or `b` if either is a NaN."""
    return select(_compare(">", a, b), a, b)


def minimum(a: Number, b: Number) -> Value:
    """Return the smaller in each lane, or `b` if either is a NaN."""
    return select(_compare("<", a, b), a, b)


def ceil_div(a: Index, b: Index) -> Value:
    return (constant(a) + b - 1) // b


def call(name: str, returns: ir.Type, *arguments: Value) -> Value:
    """Call an LLVM intrinsic, or a function of the C library."""
    module, raws = builder().module, [argument.raw for argument in arguments]
    signature = ir.FunctionType(returns, [raw.type for raw in raws])
    return Value(builder().call(module.globals.get(name) or ir.Function(module, signature, name), raws))


def in_register(value: Value) -> Value:
    """Return the same vector, but make LLVM finish it here, or it would regroup sums and run out of registers."""
    features, kind = EMITTER.get().isa.features, value.raw.type
    if not features:
        return value
    constraint = "w" if "neon" in features else "v"
    barrier = builder().asm(ir.FunctionType(kind, [kind]), "", f"={constraint},0", [value.raw], side_effect=True)
    return Value(barrier)


def type_suffix(value: Value) -> str:
    """Return the part of an intrinsic's name that stands for this value's type, such as `v8f32`."""
    return (f"v{value.lanes}" if value.lanes > 1 else "") + value.element.intrinsic_name


def intrinsic(name: str, *operands: Number) -> Value:
    """Call an intrinsic whose operands and result all have one type."""
    values = _alike(*operands)
    return call(f"llvm.{name}.{type_suffix(values[0])}", values[0].raw.type, *values)


def _alike(*operands: Number) -> list[Value]:
    """Give all the operands one element type and one number of lanes."""
    values = [each for each in operands if isinstance(each, Value)] or [constant(operands[0])]
    element, lanes = values[0].element, max(value.lanes for value in values)
    return [(each if isinstance(each, Value) else Value(element(each))).spread(lanes) for each in operands]


def _apply(for_integers: str, for_floats: str, left: Number, right: Number) -> Value:
    a, b = _alike(left, right)
    return Value(getattr(builder(), for_integers if isinstance(a.element, ir.IntType) else for_floats)(a.raw, b.raw))


def _compare(relation: str, left: Number, right: Number) -> Value:
    a, b = _alike(left, right)
    compare = builder().icmp_signed if isinstance(a.element, ir.IntType) else builder().fcmp_ordered
    return Value(compare(relation, a.raw, b.raw))
