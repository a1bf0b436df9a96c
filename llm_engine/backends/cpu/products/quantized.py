"""Multiply by quantised weights, which stay packed in memory.

Each token's activations are quantised by themselves, in groups along the inputs. A sum within a group is exact, and
the groups are added in the order of the inputs. So a token's result has the same bits in any batch and on any thread.
"""

from typing import Any

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import LINE_BYTES, Array, scratch
from llm_engine.backends.cpu.codegen.flow import cases, declare_tasks, spans, when
from llm_engine.backends.cpu.codegen.values import F32, I32, Value, constant, in_register, maximum, vector
from llm_engine.backends.cpu.functions import multiply_add, reduce
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import round_up
from llm_engine.backends.cpu.products.blocks import STEPS, Group, groups_of
from llm_engine.backends.cpu.products.dot import STEP, ByteDot, Fp8Dot, dot_for
from llm_engine.backends.cpu.products.linear import PanelTask, prefetch
from llm_engine.backends.cpu.products.tile import row_tiles
from llm_engine.backends.cpu.rows import task_rows
from llm_engine.spec.formats import GROUP, WeightFormat

SCALE, SUM, FIRST_HALF, SECOND_HALF, SUMMARY_WORDS = range(5)
"""A group of activations is summarised by its scale, and by the sums of its integers: all, and each half."""

_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in a float32's lowest bits


def quantize_rows(
    _isa: Instructions,
    task: Value,
    rows: Array,
    source: Array,
    order: Array | None,
    activations: Array,
    summaries: Array,
    inputs: int,
    bounds_pairs: bool,
) -> None:
    """Fill `activations` [rows, inputs] and `summaries` [rows, groups * SUMMARY_WORDS] from `source`."""
    with task_rows(task, rows) as row:
        for start, width in spans(inputs, GROUP):
            if order is None:
                x = source[row, start].load(width)
            else:
                x = vector([source[row, order[start + at].load()].load() for at in range(width)])
            x = x.shuffle([min(lane, width) for lane in range(GROUP)])
            summary = summaries[row, start // GROUP * SUMMARY_WORDS]
            if activations.dtype == np.float32:
                activations[row, start].store(x * Fp8Dot.HALF_SCALE)
                summary[SCALE].store(Fp8Dot.HALF_SCALE)
                continue
            bounded = [x, x + x.shuffle([lane ^ 1 for lane in range(GROUP)])] if bounds_pairs else [x]
            # Compared as integers, a NaN is the largest magnitude, and so reaches the result through the scale.
            sizes = [each.convert("bitcast", I32) & 0x7FFFFFFF for each in bounded]
            largest = reduce(maximum, maximum(sizes[0], sizes[-1])).convert("bitcast", F32)
            shifted = x * (127.0 / maximum(1e-30, largest)) + _ROUNDER
            activations[row, start].store(shifted.convert("bitcast", I32))
            halves = [(shifted - _ROUNDER).shuffle(list(range(at, at + GROUP // 2))) for at in (0, GROUP // 2)]
            first, second = (reduce(Value.__add__, half) for half in halves)
            summary.store(vector([largest * (1 / 127), first + second, first, second]))


def quantized_linear(
    isa: Instructions,
    task: Value,
    rows: Array,
    activations: Array,
    summaries: Array,
    panels: Array,
    weight_format: WeightFormat,
    inputs: int,
    streams: int,
    **result: Any,
) -> None:
    """A task is one panel for one block of rows. `result` holds the last arguments of `PanelTask`."""
    max_rows, dot, groups = isa.integer_tile_rows, dot_for(isa, weight_format), -(-inputs // GROUP)
    own = PanelTask(isa, task, rows, inputs * activations.dtype.itemsize, max_rows, **result)
    group_bytes = -(-panels.shape[1] // groups)
    ahead, pace = own.prefetch_plan(panels, group_bytes, streams)
    half_bytes, whole_bytes = (round_up(-(-group_bytes // parts), streams * LINE_BYTES) for parts in (2, 1))
    sums = scratch(np.float32, max_rows, isa.panel)
    with row_tiles(own.rows, max_rows) as (index, first, height):
        for tile_rows in cases(height, range(1, max_rows + 1)):
            for row in range(tile_rows):
                sums[row].store(constant(0.0, isa.panel))
            for number, group in groups_of(isa, weight_format, panels[own.panel], inputs):
                place = ahead.skip_bytes((index * groups + number) * pace)
                prefetch(place, half_bytes, streams)
                with when(own.rows.equals(height)):  # A lone tile has no other to share the prefetching with.
                    prefetch(place.skip_bytes(half_bytes), whole_bytes - half_bytes, streams)
                left = activations.rows_from(own.first_row + first, number * GROUP)
                summary = summaries.rows_from(own.first_row + first, number * SUMMARY_WORDS)
                halves = {FIRST_HALF: range(STEPS // 2), SECOND_HALF: range(STEPS // 2, STEPS)}
                for word, steps in halves.items() if weight_format.sub_block == 16 else [(SUM, range(STEPS))]:
                    products = _multiply(isa, dot, group, steps, left, tile_rows)
                    if tile_rows > 2:
                        sums.keep_in_memory()
                    _accumulate(isa, sums, products, group, steps.start, group.zero - dot.bias, summary, word)
        own.write(sums, first, height)


def _multiply(isa: Instructions, dot: ByteDot, group: Group, steps: range, left: Array, rows: int) -> list[list[Value]]:
    """Return the sums of codes times activations over these steps, for each vector of the panel and each row."""
    columns = range(0, isa.panel, isa.lanes)
    per_word = 4 // left.dtype.itemsize
    totals: dict[tuple[int, int], Value] = {}
    chains: dict[tuple[int, int], Value] = {}
    for step in steps:
        terms = list(zip(*(dot.terms(group.codes(step, column)) for column in columns), strict=True))
        for index, operands in enumerate(terms):
            ends_chain = index == len(terms) - 1 and ((step + 1) % dot.chain == 0 or step == steps[-1])
            for row in range(rows):
                word = left[row, step * STEP + index * per_word].load_bits(per_word).reinterpret(I32, 1)
                for column, operand in zip(columns, operands, strict=True):
                    place = column, row
                    chain = dot.add(chains.pop(place, None), operand, word.spread(isa.lanes))
                    if ends_chain:
                        wide = dot.widen(chain)
                        totals[place] = in_register(totals[place] + wide if place in totals else wide)
                    else:
                        chains[place] = in_register(chain)
    return [[totals[column, row] for row in range(rows)] for column in columns]


def _accumulate(
    isa: Instructions,
    sums: Array,
    products: list[list[Value]],
    group: Group,
    step: int,
    zero: int,
    summary: Array,
    word: int,
) -> None:
    """Add `activation scale * (scale * product + (offset - zero * scale) * sum of activations)` to each sum."""
    for column, own in zip(range(0, isa.panel, isa.lanes), products, strict=True):
        scale, offset = group.scale(step, column), group.offset(step, column)
        if zero:
            offset = scale * float(-zero) if offset is None else multiply_add(scale, float(-zero), offset)
        for row, product in enumerate(own):
            term = (product.convert("sitofp", F32) if product.element == I32 else product) * scale
            if offset is not None:
                term = multiply_add(offset, summary[row, word].load(), term)
            sums[row, column].store(multiply_add(term, summary[row, SCALE].load(), sums[row, column].load(isa.lanes)))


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
    for number, group in groups_of(isa, weight_format, panels[token // isa.panel], inputs):
        for step in range(STEPS):
            codes = group.codes(step, column)
            factor = group.scale(step, column)
            offset = group.offset(step, column)
            if weight_format.levels == "fp8":
                levels = [term * Fp8Dot.HALF_SCALE**2 for term in Fp8Dot(isa, 255).terms(codes)]
            else:
                levels = [((codes >> 8 * at & 255) - group.zero).convert("sitofp", F32) for at in range(STEP)]
            for at, level in enumerate(levels):
                values.store(level * factor if offset is None else level * factor + offset)
                row[number * GROUP + step * STEP + at].store(values[lane].load())
    for start, width in spans(inputs, isa.lanes):
        out[task, start].store(row[start].load(width) * scale)
