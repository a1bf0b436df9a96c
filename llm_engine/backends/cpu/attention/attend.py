"""Compute causal attention over the KV pages in place, with an online softmax.

The keys are taken in segments on a fixed grid of absolute positions, and a key that a query may not see adds an
exact zero. So a query's result has the same bits whichever other queries share its task.
"""

from dataclasses import replace

import numpy as np

from llm_engine.backends.cpu.attention.segment import Int8Segment, KeyRange, Segment, segment_size
from llm_engine.backends.cpu.attention.softmax import SUMS, Softmax
from llm_engine.backends.cpu.attention.strands import SPLIT_ROWS, STRANDS, count_splits, strand_start
from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import Variable, declare_tasks, loop, when
from llm_engine.backends.cpu.codegen.values import Value, constant, maximum, minimum, select
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.products.tile import row_tiles

FIRST_ROW, TOKENS, OUT_ROW, ITEM_WORDS = range(4)
"""An item is a few consecutive tokens of one sequence. A task is one item for one KV head, or one strand of that."""


def item_tokens(group: int) -> int:
    """Return the most tokens in an item, where `group` query heads share each KV head."""
    return max(1, 48 // group)


def attend(
    isa: Instructions,
    task: Value,
    rows: Array,
    longest: Array,
    item_count: Array,
    items: Array,
    positions: Array,
    sequences: Array,
    tables: Array,
    queries: Array,
    pages: Array,
    partials: Array,
    out: Array,
    dim: int,
    window: int | None,
    scale: float,
    cap: float | None,
    streams: int,
    sinks: Array | None = None,
    last_seen: Array | None = None,
) -> None:
    """Write the attention output of one item's tokens, for all the query heads of one KV head.

    A head's sink is one more score in each of its softmaxes, with no value to go with it. A token sees the keys up to
    its own position, or up to its `last_seen`. In a split step a task leaves the softmax of its strand in `partials`,
    [KV heads, strands, tokens * query heads of a KV head, state], for `merge_strands`.
    """
    count, kv_heads, group, wide_dim = item_count.load(), pages.shape[1], *queries.shape[2:]
    segment = (Int8Segment if pages.dtype == np.int8 else Segment)(isa, pages, tables, queries.dtype, streams)
    size, splits = segment.size, count_splits(rows, longest, SPLIT_ROWS, segment.size)
    declare_tasks(task, count * kv_heads * splits)

    def first_seen(position: Value) -> Value:
        return constant(0) if window is None else maximum(0, position - window + 1)

    def seen_end(row: Value) -> Value:
        return (positions if last_seen is None else last_seen)[row].load() + 1

    def place_of(task: Value) -> tuple[Value, Value, Value]:
        """Return the task's KV head, item and split."""
        return task // splits // count, task // splits % count, task % splits

    def range_of(head: Value, item: Value) -> KeyRange:
        row, tokens = (items[item, word].load() for word in (FIRST_ROW, TOKENS))
        return KeyRange(head, sequences[row].load(), first_seen(positions[row].load()), seen_end(row + tokens - 1))

    head, item, split = place_of(task)
    next_head, next_item, next_split = place_of(minimum(task + 1, count * kv_heads * splits - 1))
    key_range, next_range = range_of(head, item), range_of(next_head, next_item)
    next_range = next_range.segment_at(strand_start(next_split, next_range.begin, size), size)
    first_row, tokens, out_row = (items[item, word].load() for word in (FIRST_ROW, TOKENS, OUT_ROW))
    own_queries = replace(queries[head, first_row], shape=(0, wide_dim))  # a row for each token and head
    query_count = tokens * group

    def following(strand: Value, start: Value) -> KeyRange:
        """Return the segment that this thread is likely to read after the one at `start`."""
        next_strand = strand_start(strand + splits, key_range.begin, size)
        next_strand = select(strand + splits < STRANDS, next_strand, key_range.end)
        start = select(start + STRANDS * size < key_range.end, start + STRANDS * size, next_strand)
        both = zip(key_range.segment_at(start, size), next_range, strict=True)
        return KeyRange(*(select(start < key_range.end, here, there) for here, there in both))

    def add_segment(softmax: Softmax, start: Value) -> None:
        with row_tiles(query_count, isa.tile.rows) as (_, first, height):
            segment.score(own_queries.rows_from(first), height)
            with loop(0, height) as row:
                token_row = first_row + (first + row) // group
                begin, end = first_seen(positions[token_row].load()), minimum(seen_end(token_row), start + size)
                softmax.rebase(first + row, segment, row, begin, end)
            with loop(0, height) as row:
                softmax.weigh(first + row, segment, row)
            segment.add_values(softmax.sums.rows_from(first), height)

    whole, later = (Softmax.scratch(item_tokens(group) * group, wide_dim) for _ in range(2))
    partial = partials[head, split].rows_from(out_row * group)
    result = Softmax(isa, whole.at_address(select(splits > 1, partial.address, whole.address)), wide_dim, scale, cap)
    result.clear(query_count)
    strands_done = Variable(0)
    with loop(split, STRANDS, splits) as strand:
        first_start = strand_start(strand, key_range.begin, size)
        with when(first_start < key_range.end):
            is_later = strands_done.get() > 0  # The first strand needs no merging.
            state = later.at_address(select(is_later, later.address, result.state.address))
            softmax = Softmax(isa, state, wide_dim, scale, cap)
            softmax.clear(select(is_later, query_count, 0))
            with loop(first_start, key_range.end, STRANDS * size) as start:
                segment.open(key_range.segment_at(start, size), following(strand, start))
                add_segment(softmax, start)
            with when(is_later), loop(0, query_count) as row:
                result.merge(row, later[row])
            strands_done.set(strands_done.get() + 1)

    with when(splits.equals(1)), loop(0, tokens) as token, loop(0, group) as member:
        _finish(result, token * group + member, out[out_row + token], head * group + member, dim, sinks)


def merge_strands(
    isa: Instructions,
    task: Value,
    rows: Array,
    longest: Array,
    partials: Array,
    out: Array,
    kv_heads: int,
    dim: int,
    scale: float,
    cap: float | None,
    sinks: Array | None = None,
) -> None:
    """In a split step, write the attention output of one token, for all the query heads of one KV head."""
    group, wide_dim = partials.shape[2] // SPLIT_ROWS, partials.shape[3] - SUMS
    splits = count_splits(rows, longest, SPLIT_ROWS, segment_size(isa))
    declare_tasks(task, select(splits > 1, rows.load() * kv_heads, 0))
    token, head = task % rows.load(), task // rows.load()
    result = Softmax(isa, partials[head, 0], wide_dim, scale, cap)
    with loop(0, group) as member:
        row = token * group + member
        with loop(1, splits) as split:
            result.merge(row, partials[head, split, row])
        _finish(result, row, out[token], head * group + member, dim, sinks)


def _finish(softmax: Softmax, row: Value, out: Array, head: Value, dim: int, sinks: Array | None) -> None:
    softmax.finish(row, out[head * dim], dim, None if sinks is None else sinks[head].load())
