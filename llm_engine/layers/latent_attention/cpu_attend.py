"""Attend to the latents in the pool, which are the keys and the values of all heads at once."""

from dataclasses import replace

from llm_engine.backends.cpu.attention.attend import FIRST_ROW, OUT_ROW, TOKENS, item_tokens
from llm_engine.backends.cpu.attention.rotary import hadamard
from llm_engine.backends.cpu.attention.softmax import Softmax
from llm_engine.backends.cpu.attention.strands import SPLIT_ROWS, STRANDS, count_splits
from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import declare_tasks, loop
from llm_engine.backends.cpu.codegen.values import Value, constant, minimum, select
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.products.tile import even_part, row_tiles
from llm_engine.layers.latent_attention.cpu_segment import LatentSegment, latent_segment_size

_TASK_QUERIES = 64  # The queries and the sums of so many stay in the L2 cache, beside a segment.


def max_split_rows(token_budget: int) -> int:
    """Return the most tokens of a step whose strands are tasks. Each then needs a partial result of its own."""
    return min(SPLIT_ROWS, token_budget // STRANDS)


def attend_latents(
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
    rank: int,
    scale: float,
    split_rows: int,
) -> None:
    """Fill `partials`, which has a row for each split, token and head. A task takes some of one item's queries."""
    heads, splits = queries.shape[2], count_splits(rows, longest, split_rows, latent_segment_size(queries.dtype))
    parts = -(-heads // _TASK_QUERIES)
    declare_tasks(task, item_count.load() * parts * splits)
    item, part, split = items[task // splits // parts], task // splits % parts, task % splits
    first_row, tokens, out_row = (item[word].load() for word in (FIRST_ROW, TOKENS, OUT_ROW))
    first_position = positions[first_row].load()
    end = first_position + tokens
    first_query, count = even_part(tokens * heads, constant(parts), part)
    own_queries = replace(queries[0, out_row], shape=(0, queries.shape[3])).rows_from(first_query)

    result = Softmax(isa, partials.rows_from((split * rows.load() + out_row) * heads + first_query), rank, scale)
    result.clear(count)
    segment = LatentSegment(isa, pages, tables[sequences[first_row].load()], queries.dtype, rank)
    turn = STRANDS * segment.size
    with loop(split * segment.size, minimum(end, turn), splits * segment.size) as strand_start:
        state = Softmax.scratch(-(-item_tokens(heads) * heads // parts), segment.value_dim)
        softmax = Softmax(isa, state, segment.value_dim, scale)
        softmax.clear(count)
        with loop(strand_start, end, turn) as start:
            segment.open(start, end, select(start + turn < end, start + turn, strand_start + splits * segment.size))
            with row_tiles(count, isa.tile.rows) as (index, first, height):
                segment.score(own_queries.rows_from(first), height, fetch=index.equals(0))
                with loop(0, height) as row:
                    position = first_position + (first_query + first + row) // heads
                    softmax.rebase(first + row, segment, row, start, minimum(position + 1, start + segment.size))
                with loop(0, height) as row:
                    softmax.weigh(first + row, segment, row)
                segment.add_values(softmax.sums.rows_from(first), height)
        with loop(0, count) as query:
            result.merge(query, state[query])


def finish_latents(
    isa: Instructions,
    task: Value,
    rows: Array,
    longest: Array,
    slots: Array,
    partials: Array,
    out: Array,
    rank: int,
    scale: float,
    split_rows: int,
    segment: int,
    int8: bool,
) -> None:
    """Merge the partial results of each head of a token, and write its weighted mean of the latents to its slot."""
    declare_tasks(task, rows.load())
    heads, splits = slots.shape[1], count_splits(rows, longest, split_rows, segment)
    result = Softmax(isa, partials, rank, scale)
    with loop(0, heads) as head:
        row = task * heads + head
        with loop(1, splits) as split:
            result.merge(row, partials[split * rows.load() * heads + row])
        if int8:  # The pool holds transformed latents, and the transform is its own inverse.
            hadamard(result.sums[row], rank)
        result.finish(row, out[slots[task, head].load()], rank)
