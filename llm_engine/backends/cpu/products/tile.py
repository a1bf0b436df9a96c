"""A register tile is the inner loop of each float product: linear layers, queries by keys, and weights by values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import Variable, loop
from llm_engine.backends.cpu.codegen.values import BF16, I32, Index, Value, call, ceil_div, constant
from llm_engine.backends.cpu.functions import multiply_add
from llm_engine.backends.cpu.host import Instructions

_X86_PAIR_DOT = "llvm.x86.avx512bf16.dpbf16ps.512"
_ARM_PAIR_DOT = "llvm.aarch64.neon.bfdot.v4f32.v8bf16"


class Tile:
    """A tile keeps the sums of `rows` by `vectors` registers.

    Each lane is one chain of additions in the order of the steps, and never meets another lane. So an output
    has the same bits in a tile of any height, on any thread.
    """

    def __init__(self, isa: Instructions, rows: int, vectors: int, start: Array | None = None) -> None:
        self._isa = isa
        self._sums = [
            [
                Variable(constant(0.0, isa.lanes) if start is None else start[row, v * isa.lanes].load(isa.lanes))
                for v in range(vectors)
            ]
            for row in range(rows)
        ]

    def step(self, left: Array, depth: Index, right: Sequence[Array]) -> None:
        """Add `left[row, depth] * right[v]` to each sum; where `right` holds pairs, the next depth's term too."""
        lanes = self._isa.lanes
        if not self._isa.dot:
            for term in range(right[0].pair):
                columns = [each.load_term(lanes, term) for each in right]
                for row, sums in enumerate(self._sums):
                    spread = left[row, depth + term].load().spread(lanes)
                    for total, column in zip(sums, columns, strict=True):
                        total.set(multiply_add(spread, column, total.get()))
            return
        self.add_pairs(left, depth, [each.load_bits(2 * lanes) for each in right])

    def add_pairs(self, left: Array, depth: Index, pairs: Sequence[Value]) -> None:
        """Take a step whose right-hand side is in registers, as the bits of a bfloat16 pair for each lane."""
        lanes = self._isa.lanes
        pair_dot = _ARM_PAIR_DOT if "neon" in self._isa.features else _X86_PAIR_DOT
        columns = [each.reinterpret(BF16, 2 * lanes) for each in pairs]
        for row, sums in enumerate(self._sums):
            spread = left[row, depth].load_bits(2).reinterpret(I32, 1).spread(lanes).reinterpret(BF16, 2 * lanes)
            for total, column in zip(sums, columns, strict=True):
                before = total.get()
                total.set(call(pair_dot, before.raw.type, before, spread, column))

    def scale(self, factors: Array) -> None:
        """Multiply each column of the sums by its own factor."""
        for sums in self._sums:
            for v, total in enumerate(sums):
                total.set(total.get() * factors[v * self._isa.lanes].load(self._isa.lanes))

    def store(self, out: Array) -> None:
        for row, sums in enumerate(self._sums):
            for v, total in enumerate(sums):
                out[row, v * self._isa.lanes].store(total.get())


def even_part(total: Value, parts: Value, index: Value) -> tuple[Value, Value]:
    """Return the start and the size of one of `parts` nearly equal parts of `total`."""
    start = total * index // parts
    return start, total * (index + 1) // parts - start


@contextmanager
def row_tiles(rows: Value, max_rows: int) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over (index, first row, height). The heights are even, as a low tile cannot hide its latency."""
    tiles = ceil_div(rows, max_rows)
    with loop(0, tiles) as index:
        yield index, *even_part(rows, tiles, index)
