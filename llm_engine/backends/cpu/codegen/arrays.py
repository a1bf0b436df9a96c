"""Generated code sees memory as NumPy arrays whose types and strides are fixed at compile time."""

import math
from dataclasses import dataclass, replace

import numpy as np
from llvmlite import ir

from llm_engine.backends.cpu.codegen.flow import stack_slot
from llm_engine.backends.cpu.codegen.narrow import from_bfloat16, from_float16, to_bfloat16, to_float16
from llm_engine.backends.cpu.codegen.values import (
    F32,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Index,
    Number,
    Value,
    builder,
    call,
    constant,
    vector_of,
)

LINE_BYTES = 64
# NumPy has no bfloat16, so throughout the kernels uint16 stands for it.
NUMPY_TYPES: dict[str, type] = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16, "int8": np.int8}


def pair_of(dtype: np.dtype | type) -> int:
    """Return how many terms of a sum lie side by side, in one 32-bit lane, on the right-hand side of a product."""
    return 2 if dtype == np.uint16 else 1


@dataclass(frozen=True)
class Array:
    """An array is a typed pointer. An index moves the pointer and drops a dimension, but the last one stays."""

    pointer: ir.Value
    dtype: np.dtype
    shape: tuple[int, ...] = (0,)  # the first is unknown, so that one kernel serves every length
    strides: tuple[int, ...] = (1,)  # in elements

    def __getitem__(self, key: "Index | tuple[Index, ...]") -> "Array":
        indexes = key if isinstance(key, tuple) else (key,)
        offset = sum(index * stride for index, stride in zip(indexes, self.strides[: len(indexes)], strict=True))
        dropped = min(len(indexes), len(self.shape) - 1)
        moved = self.skip_bytes(offset * self.dtype.itemsize)
        return replace(moved, shape=self.shape[dropped:], strides=self.strides[dropped:])

    def rows_from(self, row: Index, column: Index = 0) -> "Array":
        """Return what NumPy calls `[row:, column:]`."""
        return self.skip_bytes((row * self.strides[0] + column) * self.dtype.itemsize)

    def skip_bytes(self, count: Index) -> "Array":
        return replace(self, pointer=builder().gep(self.pointer, [constant(count).raw], source_etype=I8))

    @property
    def pair(self) -> int:
        return pair_of(self.dtype)

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self.pointer, I64))

    def at_address(self, address: Value) -> "Array":
        """Return an array of the same type and shape at another address."""
        return replace(self, pointer=builder().inttoptr(address.raw, POINTER))

    def load(self, lanes: int = 1) -> Value:
        """Floats of every type load as float32, and integers as 64 bits."""
        bits = self.load_bits(lanes)
        if self.dtype == np.float32:
            return bits.convert("bitcast", F32)
        if self.dtype == np.float16:
            return from_float16(bits)
        if self.dtype == np.uint16:
            return from_bfloat16(bits)
        return bits.convert("sext", I64)

    def load_term(self, lanes: int, term: int) -> Value:
        """Load one term of each of `lanes` pairs as float32. A type without pairs has only the term 0."""
        if self.dtype == np.int8:
            return self.load_bits(lanes).convert("sitofp", F32)
        if self.pair == 1:
            return self.load(lanes)
        words = self.load_bits(2 * lanes).reinterpret(I32, lanes)
        return (words & 0xFFFF0000 if term else words << 16).convert("bitcast", F32)

    def store(self, value: Number) -> None:
        self.store_bits(self.encode(constant(value)))

    def encode(self, value: Value) -> Value:
        """Return the bits of `value` in this array's type, rounded to nearest even."""
        if self.dtype == np.float32:
            return value.convert("bitcast", I32)
        if self.dtype == np.float16:
            return to_float16(value)
        if self.dtype == np.uint16:
            return to_bfloat16(value)
        return value.convert("trunc", ir.IntType(8 * self.dtype.itemsize))

    def load_bits(self, lanes: int = 1) -> Value:
        """Load elements unchanged, as integers of their size."""
        kind = vector_of(ir.IntType(8 * self.dtype.itemsize), lanes)
        return Value(builder().load(self.pointer, typ=kind, align=1))

    def store_bits(self, bits: Value) -> None:
        builder().store(bits.raw, self.pointer, align=1)

    def stream_bits(self, bits: Value) -> None:
        """Store a vector past the caches, at a multiple of its size. Other threads see it once the kernel is over."""
        store = builder().store(bits.raw, self.pointer, align=bits.lanes * bits.element.width // 8)
        store.set_metadata("nontemporal", builder().module.add_metadata([I32(1)]))

    def keep_in_memory(self) -> None:
        """Stop LLVM from holding this array's values in registers across this point, where others need them more."""
        builder().asm(ir.FunctionType(VOID, [POINTER]), "", "r,~{memory}", [self.pointer], side_effect=True)

    def prefetch(self) -> None:
        """Start to fetch this cache line. Any address is safe."""
        read, keep, data = (Value(I32(flag)) for flag in (0, 3, 1))
        call("llvm.prefetch.p0", VOID, Value(self.pointer), read, keep, data)


def scratch(dtype: np.dtype | type, *shape: int) -> Array:
    """Return an uninitialised array on the running thread's stack."""
    slot = stack_slot(I8, math.prod(shape) * np.dtype(dtype).itemsize)
    slot.align, slot.type = LINE_BYTES, POINTER
    return Array(slot, np.dtype(dtype), shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))
