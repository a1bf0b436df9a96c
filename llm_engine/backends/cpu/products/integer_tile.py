"""The register tile of a quantised product, and the two forms in which it takes a group of weights."""

from functools import cache, partial
from typing import Protocol

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import Array, scratch
from llm_engine.backends.cpu.codegen.values import F32, I32, Index, Value
from llm_engine.backends.cpu.functions import multiply_add
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.products.activations import Rounding
from llm_engine.backends.cpu.products.blocks import STEPS, Group
from llm_engine.backends.cpu.products.dot import ByteDot
from llm_engine.spec.formats import GROUP, WeightFormat


class GroupWeights(Protocol):
    """One group of a panel, as a product takes it. Each list has a value for each vector of the panel."""

    def terms(self, index: int) -> list[Value]: ...

    def scales(self, part: int) -> list[Value]: ...

    def offsets(self, part: int) -> list[Value]:
        """Return what each activation of the part adds, whatever its code. Only a format with offsets has these."""


class PackedGroup:
    """These `GroupWeights` are unpacked as they are read."""

    def __init__(
        self, isa: Instructions, dot: ByteDot, kind: WeightFormat, panel: Array, rounding: Rounding, number: Value
    ) -> None:
        self._dot, self._group = dot, Group(isa, kind, panel, rounding.inputs, number)
        self._columns, self._part_steps = range(0, isa.panel, isa.lanes), STEPS // rounding.parts
        self._codes = [cache(partial(self._group.codes, column=column)) for column in self._columns]

    def terms(self, index: int) -> list[Value]:
        return [self._dot.term(codes, index) for codes in self._codes]

    def scales(self, part: int) -> list[Value]:
        return [self._group.scale(part * self._part_steps, column) for column in self._columns]

    def offsets(self, part: int) -> list[Value]:
        offsets = [self._group.offset(part * self._part_steps, column) for column in self._columns]
        if not (zero := self._dot.zero):
            return offsets
        return [multiply_add(scale, float(-zero), each) for scale, each in zip(self.scales(part), offsets, strict=True)]


class UnpackedGroup:
    """These `GroupWeights` lie in `rows`, [rows, panel]: the terms, then the scales, and then any offsets."""

    def __init__(self, isa: Instructions, rounding: Rounding, rows: Array) -> None:
        self._isa, self._parts, self._rows = isa, rounding.parts, rows
        self._has_offsets = rounding.has_offsets
        self._terms = rows.shape[0] - self._parts * (1 + self._has_offsets)

    @staticmethod
    def scratch(isa: Instructions, dot: ByteDot, rounding: Rounding, groups: int) -> Array:
        return scratch(np.float32, groups, dot.group_terms + rounding.parts * (1 + rounding.has_offsets), isa.panel)

    def fill(self, source: GroupWeights) -> None:
        rows = [source.terms(index) for index in range(self._terms)]
        rows += [source.scales(part) for part in range(self._parts)]
        rows += [source.offsets(part) for part in range(self._parts) if self._has_offsets]
        for row, values in enumerate(rows):
            for v, value in enumerate(values):
                self._rows[row, v * self._isa.lanes].store_bits(value)

    def terms(self, index: int) -> list[Value]:
        return [place.load_bits(self._isa.lanes) for place in self._vectors(index)]

    def scales(self, part: int) -> list[Value]:
        return [place.load(self._isa.lanes) for place in self._vectors(self._terms + part)]

    def offsets(self, part: int) -> list[Value]:
        return self.scales(self._parts + part)

    def _vectors(self, row: int) -> list[Array]:
        return [self._rows[row, column] for column in range(0, self._isa.panel, self._isa.lanes)]


class IntegerTile:
    """A tile adds groups to the `sums` of a few rows, and holds them in registers if there are enough."""

    def __init__(
        self,
        isa: Instructions,
        dot: ByteDot,
        rounding: Rounding,
        rows: int,
        sums: Array,
        activations: Array,
        summaries: Array,
    ) -> None:
        self._isa, self._dot, self._rounding, self._rows = isa, dot, rounding, rows
        self._out, self._activations, self._summaries = sums, activations, summaries
        self._sums = scratch(np.float32, rows, isa.panel)
        self._copy(sums, self._sums)

    def add(self, weights: GroupWeights, number: Index) -> None:
        """Add `activation scale * (scale * product + offset * sum of activations)` to each sum."""
        isa, rounding, rows = self._isa, self._rounding, range(self._rows)
        left, summaries = self._activations.rows_from(0, number * GROUP), self._summaries.rows_from(0, number)
        part_terms = self._dot.group_terms // rounding.parts
        for part in range(rounding.parts):
            totals = [summaries[row, rounding.sums_start(part)] for row in rows]
            starts = [total.load_bits().spread(isa.lanes) if rounding.zero else None for total in totals]
            products = self._dot.multiply(
                weights.terms, range(part * part_terms, (part + 1) * part_terms), left, starts
            )
            if 2 * self._rows > isa.tile.rows:
                self._sums.keep_in_memory()  # The products alone take over half of the registers.
            scales, offsets = weights.scales(part), weights.offsets(part) if rounding.has_offsets else None
            for row in rows:
                for v, product in enumerate(products[row]):
                    term = (product.convert("sitofp", F32) if product.element == I32 else product) * scales[v]
                    if offsets:
                        term = multiply_add(offsets[v], totals[row].load(), term)
                    place = self._sums[row, v * isa.lanes]
                    place.store(multiply_add(term, summaries[row].load(), place.load(isa.lanes)))

    def store(self) -> None:
        self._copy(self._sums, self._out)

    def _copy(self, source: Array, target: Array) -> None:
        for row in range(self._rows):
            for column in range(0, self._isa.panel, self._isa.lanes):
                target[row, column].store(source[row, column].load(self._isa.lanes))
