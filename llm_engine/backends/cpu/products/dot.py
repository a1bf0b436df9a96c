"""The inner products of quantised weights, one class for each way in which a processor can do them.

Each takes a vector whose 32-bit lanes hold four unsigned codes of one output, and four of a token's activations. But
for FP8, a sum is an exact integer, so the order of its additions cannot change a bit.
"""

from collections.abc import Callable, Sequence

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.values import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Value,
    builder,
    call,
    constant,
    in_register,
    interleave,
    join,
    vector,
    vector_of,
)
from llm_engine.backends.cpu.functions import multiply_add
from llm_engine.backends.cpu.host import Instructions
from llm_engine.spec.formats import GROUP, LEVEL_TABLES, WeightFormat

STEP = 4
"""A step takes this many inputs, as a lane holds this many codes."""

Codes = Callable[[int], Value]
"""Emits one vector of outputs' codes for a step of a group."""
Terms = Callable[[int], list[Value]]
"""Emits a group's term of this number, for each vector of a panel."""


class ByteDot:
    """This multiplies codes by 8-bit activations in portable code. Its subclasses use special instructions."""

    operand: type = np.int8  # the type of a quantised activation
    bounds_pairs = False  # whether the sum of each two neighbouring activations must be in range too
    group_terms = GROUP // STEP  # A term is a vector of weights that meets one 32-bit word of activations.

    def __init__(self, isa: Instructions, largest_code: int, zero: int) -> None:
        self.lanes, self.zero = isa.lanes, zero  # A level is what a term holds, minus `zero`.
        self.chain = self.group_terms  # so many terms may be summed before `widen`

    def term(self, codes: Codes, index: int) -> Value:
        """Return one term of a group, as 32-bit words."""
        return codes(index)

    def multiply(self, terms: Terms, indices: range, left: Array, starts: Sequence[Value | None]) -> list[list[Value]]:
        """Return the products of some of a group's terms with `left`, [rows][vectors]. A row's sums have its start."""
        per_word = 4 // left.dtype.itemsize
        totals: dict[tuple[int, int], Value | None] = {}
        chains: dict[tuple[int, int], Value | None] = {}
        for index in indices:
            columns = terms(index)
            ends_chain = (index + 1) % self.chain == 0 or index == indices[-1]
            for row, start in enumerate(starts):
                word = left[row, index * per_word].load_bits(per_word).reinterpret(I32, 1).spread(self.lanes)
                for column, term in enumerate(columns):
                    place = row, column
                    if index == indices[0]:
                        chains[place], totals[place] = self._begin(start)
                    chains[place] = chain = in_register(self.add(chains[place], term, word))
                    if ends_chain:
                        total, wide = totals[place], self.widen(chain)
                        chains[place], totals[place] = None, wide if total is None else in_register(total + wide)
        return [[self._or_zero(totals[row, column]) for column in range(len(columns))] for row in range(len(starts))]

    def _begin(self, start: Value | None) -> tuple[Value | None, Value | None]:
        """Return the first running sum, and the total that is added to it once it is widened."""
        return start, None

    def add(self, total: Value | None, term: Value, activations: Value) -> Value:
        """Add the products of a term and a word of activations, which every lane holds, to a running sum."""
        count = STEP * self.lanes
        products = self._bytes(term).convert("zext", I32) * self._bytes(activations).convert("sext", I32)
        first, *others = (products.shuffle(list(range(at, count, STEP))) for at in range(STEP))
        return sum(others, first if total is None else total + first)

    def widen(self, total: Value) -> Value:
        """Return a running sum as one 32-bit number for each lane."""
        return total

    def _bytes(self, words: Value) -> Value:
        return words.reinterpret(I8, STEP * self.lanes)

    def _or_zero(self, total: Value | None) -> Value:
        return Value(vector_of(I32, self.lanes)(None)) if total is None else total


class VnniDot(ByteDot):
    """AVX-VNNI and AVX-512 VNNI add four products of bytes to a 32-bit sum in one instruction."""

    def add(self, total: Value | None, term: Value, activations: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return call(name, term.raw.type, self._or_zero(total), term, activations)


class NeonDot(ByteDot):
    """Arm's dot product takes signed bytes on both sides, so codes of 8 bits are moved down by 128."""

    def __init__(self, isa: Instructions, largest_code: int, zero: int) -> None:
        self._bias = 128 if largest_code > 127 else 0
        super().__init__(isa, largest_code, zero - self._bias)

    def term(self, codes: Codes, index: int) -> Value:
        return (self._bytes(codes(index)) + -self._bias).reinterpret(I32, self.lanes)

    def add(self, total: Value | None, term: Value, activations: Value) -> Value:
        total, operands = self._or_zero(total), map(self._bytes, (term, activations))
        return call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.raw.type, total, *operands)


class NeonMatrixDot(ByteDot):
    """Arm's `usmmla` multiplies eight codes of two outputs by eight activations of two tokens, which is twice `sdot`.

    So two terms hold the same two steps: the first for a vector's lower two outputs, and the second for its upper two.
    """

    def term(self, codes: Codes, index: int) -> Value:
        steps = interleave(codes(index & -2), codes(index | 1))
        return steps.shuffle([index % 2 * self.lanes + lane for lane in range(self.lanes)])

    def multiply(self, terms: Terms, indices: range, left: Array, starts: Sequence[Value | None]) -> list[list[Value]]:
        pairs = [(row, min(row + 1, len(starts) - 1)) for row in range(0, len(starts), 2)]
        squares: dict[tuple[int, int, int], Value] = {}  # each is [two outputs, two rows]
        for index in indices:
            columns = terms(index)
            for pair, rows in enumerate(pairs):
                words = [left[row, (index & -2) * STEP].load_bits(2 * STEP).reinterpret(I64, 1) for row in rows]
                for column, term in enumerate(columns):
                    place = pair, column, index % 2
                    total, operands = self._or_zero(squares.get(place)), map(self._bytes, (term, vector(words)))
                    product = call("llvm.aarch64.neon.usmmla.v4i32.v16i8", total.raw.type, total, *operands)
                    squares[place] = in_register(product)

        def sums(row: int, column: int) -> Value:
            both = join(squares[row // 2, column, 0], squares[row // 2, column, 1])
            return both.shuffle(list(range(row % 2, both.lanes, 2))) + self._or_zero(starts[row])

        return [[sums(row, column) for column in range(len(columns))] for row in range(len(starts))]


class PairDot(ByteDot):
    """Without VNNI, x86 sums pairs of byte products in 16 bits, where they would saturate or wrap.

    An activation is at most 127 in size, so a step adds at most 2 * 127 * `largest_code` to a 16-bit sum. A chain ends
    before that can pass 32,767: after 8 steps for codes of 4 bits, 4 for 5 bits, and 2 for 6 bits.

    Codes of 8 bits could pass it in one step, so their activations are scaled until each pair's sum is at most 127 in
    size too, or 128 once they are rounded. Codes are not negative, so a step then gives at most 255 * 128 = 32,640.
    """

    def __init__(self, isa: Instructions, largest_code: int, zero: int) -> None:
        super().__init__(isa, largest_code, zero)
        safe_steps = (2**15 - 1) // (2 * 127 * largest_code)
        self.chain, self.bounds_pairs = min(self.chain, max(1, safe_steps)), safe_steps == 0

    def _begin(self, start: Value | None) -> tuple[Value | None, Value | None]:
        return None, start

    def add(self, total: Value | None, term: Value, activations: Value) -> Value:
        name = "llvm.x86.avx2.pmadd.ub.sw" if self.lanes == 8 else "llvm.x86.avx512.pmaddubs.w.512"
        pairs = call(name, vector_of(I16, 2 * self.lanes), self._bytes(term), self._bytes(activations))
        return pairs if total is None else total + pairs

    def widen(self, total: Value) -> Value:
        name = "llvm.x86.avx2.pmadd.wd" if self.lanes == 8 else "llvm.x86.avx512.pmaddw.d.512"
        return call(name, vector_of(I32, self.lanes), total, Value(I16(1)).spread(total.lanes))


class Fp8Dot(ByteDot):
    """FP8 levels span too many bits for integers, so they are widened to float32 in registers."""

    operand = np.float32
    group_terms = GROUP
    HALF_SCALE = 2.0**60
    """A term is 2 ** 120 times too small. The activations and their group's scale each make up for half of that."""

    def term(self, codes: Codes, index: int) -> Value:
        return self.widen_byte(codes(index // STEP), index % STEP)

    @staticmethod
    def widen_byte(codes: Value, at: int) -> Value:
        """Return the float32 bits for one of the four codes in each lane."""
        return Value(builder().ashr((codes << 24 - 8 * at).raw, Value(I32(4)).spread(codes.lanes).raw)) & 0x87F00000

    def add(self, total: Value | None, term: Value, activations: Value) -> Value:
        before = constant(0.0, self.lanes) if total is None else total
        return multiply_add(term.convert("bitcast", F32), activations.convert("bitcast", F32), before)


def dot_for(isa: Instructions, weight_format: WeightFormat) -> ByteDot:
    """Choose the fastest product that is exact for this format with these instructions."""
    table = LEVEL_TABLES.get(weight_format.levels)
    largest_code = max(table) - min(table) + 1 if table else 2**weight_format.bits - 1
    kind: type[ByteDot] = ByteDot
    if weight_format.levels == "fp8":
        kind = Fp8Dot
    elif {"avxvnni", "avx512vnni"} & set(isa.features):
        kind = VnniDot
    elif "i8mm" in isa.features:
        kind = NeonMatrixDot
    elif "dotprod" in isa.features:
        kind = NeonDot
    elif "avx2" in isa.features:
        kind = PairDot
    return kind(isa, largest_code, zero_code(weight_format))


def zero_code(weight_format: WeightFormat) -> int:
    """Return the byte that stands for the level 0, once any table has been looked up."""
    table = LEVEL_TABLES.get(weight_format.levels)
    return 1 - min(table) if table else weight_format.zero


def look_up(isa: Instructions, table: tuple[int, ...], codes: Value) -> Value:
    """Replace each byte of `codes` by that entry of a table of 4, 8 or 16 unsigned bytes."""
    count = STEP * isa.lanes
    indexes = codes.reinterpret(I8, count)
    entries = Value(indexes.raw.type(list(table) * (count // len(table))))
    if "avx2" in isa.features:
        name = "llvm.x86.avx2.pshuf.b" if isa.lanes == 8 else "llvm.x86.avx512.pshuf.b.512"
        found = call(name, indexes.raw.type, entries, indexes)
    elif "neon" in isa.features:
        found = call("llvm.aarch64.neon.tbl1.v16i8", indexes.raw.type, entries, indexes)
    else:
        found = sum((indexes.equals(code).convert("sext", I8) & entry for code, entry in enumerate(table)), indexes & 0)
    return found.reinterpret(I32, isa.lanes)
