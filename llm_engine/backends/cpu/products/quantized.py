"""Multiply by quantised weights, which stay packed in memory.

Each token's activations are quantised by themselves, in groups along the inputs. A sum within a group is exact, and
the groups are added in the order of the inputs. So a token's result has the same bits in any batch and on any thread.
"""

from functools import cache, partial
from typing import Any, Protocol

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import LINE_BYTES, Array, scratch
from llm_engine.backends.cpu.codegen.flow import cases, declare_tasks, loop, spans, when
from llm_engine.backends.cpu.codegen.values import F32, I32, Index, Value, ceil_div, constant, minimum
from llm_engine.backends.cpu.functions import multiply_add
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import round_up
from llm_engine.backends.cpu.products.activations import Rounding
from llm_engine.backends.cpu.products.blocks import STEPS, Group
from llm_engine.backends.cpu.products.dot import STEP, ByteDot, Fp8Dot, dot_for
from llm_engine.backends.cpu.products.linear import PanelTask, prefetch
from llm_engine.backends.cpu.products.tile import row_tiles
from llm_engine.spec.formats import GROUP, WeightFormat

SLICE_BYTES = 16 << 10
"""A panel is unpacked in slices of this size, which stay in the L1 cache while all the tiles pass over them."""


def quantized_linear(
    isa: Instructions,
    task: Value,
    rows: Array,
    activations: Array,
    summaries: Array,
    panels: Array,
    weight_format: WeightFormat,
    rounding: Rounding,
    streams: int,
    **result: Any,
) -> None:
    """A task is one panel for one block of rows. `result` holds the last arguments of `PanelTask`.

    A lone tile unpacks the weights in registers. Several tiles share one unpacking, a slice at a time.
    """
    max_rows, groups, dot = isa.integer_tile_rows, rounding.groups, dot_for(isa, weight_format)
    own = PanelTask(isa, task, rows, rounding.inputs * activations.dtype.itemsize, max_rows, **result)
    panel, group_bytes, burst_bytes = panels[own.panel], -(-panels.shape[1] // groups), streams * LINE_BYTES
    packed_group = partial(_PackedGroup, isa, dot, weight_format, panel, rounding)
    first_codes = Group(isa, weight_format, panel, rounding.inputs, constant(0)).words
    new_tile = partial(_IntegerTile, isa, dot, rounding)
    left = activations.rows_from(own.first_row), summaries.rows_from(own.first_row)
    sums = scratch(np.float32, own.max_rows, isa.panel)
    with loop(0, own.rows) as row:
        sums[row].store(constant(0.0, isa.panel))

    with when(own.rows < max_rows + 1):
        ahead = first_codes.skip_bytes(own.ahead_bytes(streams))
        for tile_rows in cases(own.rows, range(1, max_rows + 1)):
            tile = new_tile(tile_rows, sums, *left)
            with loop(0, groups) as number:
                prefetch(ahead.skip_bytes(number * group_bytes), round_up(group_bytes, burst_bytes), streams)
                tile.add(packed_group(number), number)
            tile.store()

    with when(own.rows > max_rows):
        slice_groups = max(1, SLICE_BYTES // (dot.group_terms * STEP * isa.panel))
        slice_groups = -(-groups // -(-groups // slice_groups))  # even, so that no slice is short
        unpacked = _UnpackedGroup.scratch(isa, dot, rounding, slice_groups)
        pace = ceil_div(group_bytes, ceil_div(own.rows, max_rows))
        with loop(0, groups, slice_groups) as start:
            count = minimum(slice_groups, groups - start)
            with loop(0, count) as at:
                _UnpackedGroup(isa, rounding, unpacked[at]).fill(packed_group(start + at))
            ahead = first_codes.skip_bytes((start + slice_groups) * group_bytes)
            with row_tiles(own.rows, max_rows) as (index, first, height):
                for tile_rows in cases(height, range(-(-max_rows // 2), max_rows + 1)):
                    tile = new_tile(tile_rows, *(each.rows_from(first) for each in (sums, *left)))
                    with loop(0, count) as at:
                        with loop(0, pace, burst_bytes) as done:  # The tiles share the fetching of the next slice.
                            prefetch(ahead.skip_bytes((index * count + at) * pace + done), burst_bytes, streams)
                        tile.add(_UnpackedGroup(isa, rounding, unpacked[at]), start + at)
                    tile.store()
    own.write(sums, constant(0), own.rows)


class _Weights(Protocol):
    """One group of a panel, as a product takes it. Each list has a value for each vector of the panel."""

    def terms(self, index: int) -> list[Value]: ...

    def scales(self, part: int) -> list[Value]: ...

    def offsets(self, part: int) -> list[Value]:
        """Return what each activation of the part adds, whatever its code. Only a format with offsets has these."""


class _PackedGroup:
    """These `_Weights` are unpacked as they are read."""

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


class _UnpackedGroup:
    """These `_Weights` lie in `rows`, [rows, panel]: the terms, then the scales, and then any offsets."""

    def __init__(self, isa: Instructions, rounding: Rounding, rows: Array) -> None:
        self._isa, self._parts, self._rows = isa, rounding.parts, rows
        self._has_offsets = rounding.zero is None
        self._terms = rows.shape[0] - self._parts * (1 + self._has_offsets)

    @staticmethod
    def scratch(isa: Instructions, dot: ByteDot, rounding: Rounding, groups: int) -> Array:
        return scratch(np.float32, groups, dot.group_terms + rounding.parts * (1 + (rounding.zero is None)), isa.panel)

    def fill(self, source: _Weights) -> None:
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


class _IntegerTile:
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

    def add(self, weights: _Weights, number: Index) -> None:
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
            scales, offsets = weights.scales(part), weights.offsets(part) if rounding.zero is None else None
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


def quantized_embed(
    isa: Instructions,
    task: Value,
    rows: Array,
    token_ids: Array,
    panels: Array,
    out: Array,
    weight_format: WeightFormat,
    inputs: int,
    scale: float,
) -> None:
    """Read each token's row back out of the panels, so that a tied output layer needs no second copy."""
    declare_tasks(task, rows.load())
    token = token_ids[task].load()
    column, lane = token % isa.panel // isa.lanes * isa.lanes, token % isa.lanes
    values = scratch(np.float32, isa.lanes)
    row = scratch(np.float32, round_up(inputs, GROUP))
    with loop(0, -(-inputs // GROUP)) as number:
        group = Group(isa, weight_format, panels[token // isa.panel], inputs, number)
        for step in range(STEPS):
            codes = group.codes(step, column)
            factor = group.scale(step, column)
            offset = group.offset(step, column) if weight_format.offsets else None
            if weight_format.levels == "fp8":
                terms = (Fp8Dot.widen_byte(codes, at).convert("bitcast", F32) for at in range(STEP))
                levels = [term * Fp8Dot.HALF_SCALE**2 for term in terms]
            else:
                levels = [((codes >> 8 * at & 255) - group.zero).convert("sitofp", F32) for at in range(STEP)]
            for at, level in enumerate(levels):
                values.store(level * factor if offset is None else level * factor + offset)
                row[number * GROUP + step * STEP + at].store(values[lane].load())
    for start, width in spans(inputs, isa.lanes):
        out[task, start].store(row[start].load(width) * scale)
