"""Multiply by quantised weights, which stay packed in memory.

Each token's activations are quantised by themselves, in groups along the inputs. A sum within a group is exact, and
the groups are added in the order of the inputs. So a token's result has the same bits in any batch and on any thread.
"""

from functools import partial
from typing import Any

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import LINE_BYTES, Array, scratch
from llm_engine.backends.cpu.codegen.flow import cases, declare_tasks, loop, spans, when
from llm_engine.backends.cpu.codegen.values import F32, Value, ceil_div, constant, minimum
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import round_up
from llm_engine.backends.cpu.products.activations import Rounding
from llm_engine.backends.cpu.products.blocks import STEPS, Group
from llm_engine.backends.cpu.products.dot import STEP, Fp8Dot, dot_for
from llm_engine.backends.cpu.products.integer_tile import IntegerTile, PackedGroup, UnpackedGroup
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
    packed_group = partial(PackedGroup, isa, dot, weight_format, panel, rounding)
    first_codes = Group(isa, weight_format, panel, rounding.inputs, constant(0)).words
    new_tile = partial(IntegerTile, isa, dot, rounding)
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
        unpacked = UnpackedGroup.scratch(isa, dot, rounding, slice_groups)
        pace = ceil_div(group_bytes, ceil_div(own.rows, max_rows))
        with loop(0, groups, slice_groups) as start:
            count = minimum(slice_groups, groups - start)
            with loop(0, count) as at:
                UnpackedGroup(isa, rounding, unpacked[at]).fill(packed_group(start + at))
            ahead = first_codes.skip_bytes((start + slice_groups) * group_bytes)
            with row_tiles(own.rows, max_rows) as (index, first, height):
                for tile_rows in cases(height, range(-(-max_rows // 2), max_rows + 1)):
                    tile = new_tile(tile_rows, *(each.rows_from(first) for each in (sums, *left)))
                    with loop(0, count) as at:
                        with loop(0, pace, burst_bytes) as done:  # The tiles share the fetching of the next slice.
                            prefetch(ahead.skip_bytes((index * count + at) * pace + done), burst_bytes, streams)
                        tile.add(UnpackedGroup(isa, rounding, unpacked[at]), start + at)
                    tile.store()
    own.write(sums, constant(0), own.rows)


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
