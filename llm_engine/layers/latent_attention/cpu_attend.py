"""Attend to the latents in the pool, which are the keys and the values of all heads at once.

With one KV head, a lone sequence would be one task. So its segments are dealt out in turn to `STRANDS` strands, each
with an online softmax of its own, and their partial results are merged in order. In a small step each strand is a task,
and in a large one a task takes them all. Merging with an empty result is exact, so the bits are the same either way.
"""

from dataclasses import replace

import numpy as np

from llm_engine.backends.cpu.attention.attend import FIRST_ROW, OUT_ROW, TOKENS, Softmax, item_tokens
from llm_engine.backends.cpu.attention.rotary import hadamard
from llm_engine.backends.cpu.codegen.arrays import Array, scratch
from llm_engine.backends.cpu.codegen.flow import declare_tasks, loop, spans
from llm_engine.backends.cpu.codegen.values import Value, constant, maximum, minimum, select
from llm_engine.backends.cpu.functions import LOG2_E, exp2
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.products.tile import even_part, row_tiles
from llm_engine.layers.latent_attention.cpu_segment import LatentSegment

STRANDS = 8
PEAK, TOTAL, SUMS = 0, 1, 16
"""A partial result is a highest score, and relative to it a total weight and, on a new cache line, weighted latents."""

_TASK_QUERIES = 64  # The queries and the sums of so many stay in the L2 cache, beside a segment.
_SPLIT_ROWS = 32  # A step with more tokens has tasks enough.


def max_split_rows(token_budget: int) -> int:
    """Return the most tokens of a step whose strands are tasks. Each then needs a partial result of its own."""
    return min(_SPLIT_ROWS, token_budget // STRANDS)


def attend_latents(
    isa: Instructions,
    task: Value,
    rows: Array,
    item_count: Array,
    items: Array,
    positions: Array,
    sequences: Array,
    tables: Array,
    queries: Array,
    pages: Array,
    partials: Array,
    rank: int,
    scale: float,
    split_rows: int,
) -> None:
    """Fill `partials`, which has a row for each token, head and split. A task takes some of one item's queries."""
    heads, splits = queries.shape[2], _splits(rows, split_rows)
    parts = -(-heads // _TASK_QUERIES)
    declare_tasks(task, item_count.load() * parts * splits)
    item, part, split = items[task // splits // parts], task // splits % parts, task % splits
    first_row, tokens, out_row = (item[word].load() for word in (FIRST_ROW, TOKENS, OUT_ROW))
    first_position = positions[first_row].load()
    end = first_position + tokens
    first_query, count = even_part(tokens * heads, constant(parts), part)
    own_queries = replace(queries[0, out_row], shape=(0, queries.shape[3])).rows_from(first_query)

    def partial_of(query: Value) -> Array:
        return partials[(out_row * heads + first_query + query) * splits + split]

    with loop(0, count) as query:
        _clear(isa, partial_of(query), rank)
    segment = LatentSegment(isa, pages, tables[sequences[first_row].load()], queries.dtype, rank)
    turn = STRANDS * segment.size
    with loop(split * segment.size, minimum(end, turn), splits * segment.size) as strand_start:
        softmax = Softmax(isa, -(-item_tokens(heads) * heads // parts), count, segment.value_dim, scale, None)
        with loop(strand_start, end, turn) as start:
            segment.open(start, end, select(start + turn < end, start + turn, strand_start + splits * segment.size))
            with row_tiles(count, isa.attention_tile.rows) as (index, first, height):
                segment.score(own_queries.rows_from(first), height, fetch=index.equals(0))
                with loop(0, height) as row:
                    position = first_position + (first_query + first + row) // heads
                    softmax.rebase(first + row, segment, row, start, minimum(position + 1, start + segment.size))
                with loop(0, height) as row:
                    softmax.weigh(first + row, segment, row)
                segment.add_values(softmax.sums.rows_from(first), height)
        with loop(0, count) as query:
            _merge(isa, partial_of(query), softmax.peak(query), softmax.total(query), softmax.sums[query], rank, scale)


def finish_latents(
    isa: Instructions,
    task: Value,
    rows: Array,
    slots: Array,
    partials: Array,
    out: Array,
    rank: int,
    scale: float,
    split_rows: int,
    int8: bool,
) -> None:
    """Merge the partial results of each head of a token, and write its weighted mean of the latents to its slot."""
    declare_tasks(task, rows.load())
    heads, splits = slots.shape[1], _splits(rows, split_rows)
    merged = scratch(np.float32, SUMS + rank)
    with loop(0, heads) as head:
        _clear(isa, merged, rank)
        with loop(0, splits) as split:
            partial = partials[(task * heads + head) * splits + split]
            _merge(isa, merged, partial[PEAK].load(), partial[TOTAL].load(), partial[SUMS], rank, scale)
        if int8:  # The pool holds transformed latents, and the transform is its own inverse.
            hadamard(merged[SUMS], rank)
        factor = 1.0 / merged[TOTAL].load()
        for start, width in spans(rank, isa.lanes):
            out[slots[task, head].load(), start].store(merged[SUMS + start].load(width) * factor)


def _splits(rows: Array, split_rows: int) -> Value:
    """Return among how many tasks the strands of a query are divided in this step."""
    return select(rows.load() > split_rows, 1, constant(STRANDS))


def _clear(isa: Instructions, partial: Array, rank: int) -> None:
    partial[PEAK].store(Softmax.NO_PEAK)
    partial[TOTAL].store(0.0)
    for start, width in spans(rank, isa.lanes):
        partial[SUMS + start].store(constant(0.0, width))


def _merge(isa: Instructions, partial: Array, peak: Value, total: Value, sums: Array, rank: int, scale: float) -> None:
    """Add a later partial result to `partial`."""
    earlier_peak = partial[PEAK].load()
    highest = maximum(earlier_peak, peak)
    earlier, later = (exp2((each - highest) * (scale * LOG2_E)) for each in (earlier_peak, peak))
    partial[PEAK].store(highest)
    partial[TOTAL].store(partial[TOTAL].load() * earlier + total * later)
    for start, width in spans(rank, isa.lanes):
        partial[SUMS + start].store(partial[SUMS + start].load(width) * earlier + sums[start].load(width) * later)
