"""Compute causal attention over the KV pages in place, with an online softmax.

The keys are taken in segments on a fixed grid of absolute positions, and a key that a query may not see adds an
exact zero. So a query's result has the same bits whichever other queries share its task.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import LINE_BYTES, Array, scratch
from llm_engine.backends.cpu.codegen.flow import Variable, cases, declare_tasks, loop, spans, when
from llm_engine.backends.cpu.codegen.values import (
    I32,
    Index,
    Value,
    ceil_div,
    constant,
    lane_numbers,
    maximum,
    minimum,
    select,
)
from llm_engine.backends.cpu.functions import LOG2_E, exp2, reduce, tanh
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.pages import BLOCK, KEYS, VALUES, Page
from llm_engine.backends.cpu.products.tile import Tile, row_tiles

SEGMENT = 256
FIRST_ROW, TOKENS, OUT_ROW, ITEM_WORDS = range(4)
"""An item is a few consecutive tokens of one sequence. A task is one item for one KV head."""


def item_tokens(group: int) -> int:
    """Return the most tokens in an item, where `group` query heads share each KV head."""
    return max(1, 48 // group)


class KeyRange(NamedTuple):
    """A task reads the keys of one head of one sequence, at the positions from `begin` up to `end`."""

    head: Value
    sequence: Value
    begin: Value
    end: Value


def attend(
    isa: Instructions,
    task: Value,
    item_count: Array,
    items: Array,
    positions: Array,
    sequences: Array,
    tables: Array,
    queries: Array,
    pages: Array,
    out: Array,
    dim: int,
    window: int | None,
    scale: float,
    cap: float | None,
    sinks: Array | None = None,
    last_seen: Array | None = None,
) -> None:
    """Write the attention output of one item's tokens, for all the query heads of one KV head.

    A head's sink is one more score in each of its softmaxes, with no value to go with it. A token sees the keys up to
    its own position, or up to its `last_seen`.
    """
    count, kv_heads, group = item_count.load(), pages.shape[1], queries.shape[2]
    declare_tasks(task, count * kv_heads)

    def first_seen(position: Value) -> Value:
        return constant(0) if window is None else maximum(0, position - window + 1)

    def seen_end(row: Value) -> Value:
        return (positions if last_seen is None else last_seen)[row].load() + 1

    def range_of(task: Value) -> KeyRange:
        row, tokens = (items[task % count, word].load() for word in (FIRST_ROW, TOKENS))
        begin = first_seen(positions[row].load())
        return KeyRange(task // count, sequences[row].load(), begin, seen_end(row + tokens - 1))

    key_range, next_range = range_of(task), range_of(minimum(task + 1, count * kv_heads - 1))
    first_row, tokens, out_row = (items[task % count, word].load() for word in (FIRST_ROW, TOKENS, OUT_ROW))
    own_queries = replace(
        queries[key_range.head, first_row], shape=(0, queries.shape[3])
    )  # a row for each token and head
    segment = (_Int8Segment if pages.dtype == np.int8 else _Segment)(isa, pages, tables, queries.dtype)
    softmax = Softmax(isa, item_tokens(group) * group, tokens * group, queries.shape[3], scale, cap)

    with loop(key_range.begin // SEGMENT * SEGMENT, key_range.end, SEGMENT) as start:
        more = start + SEGMENT < key_range.end
        following = zip(key_range._replace(begin=start + SEGMENT), next_range, strict=True)
        segment.open(
            key_range._replace(begin=maximum(start, key_range.begin), end=minimum(start + SEGMENT, key_range.end)),
            KeyRange(*(select(more, here, there) for here, there in following)),
        )
        with row_tiles(tokens * group, isa.attention_tile.rows) as (index, first, height):
            segment.score(own_queries.rows_from(first), height, fetch=index.equals(0))
            with loop(0, height) as row:
                token_row = first_row + (first + row) // group
                begin, end = first_seen(positions[token_row].load()), minimum(seen_end(token_row), start + SEGMENT)
                softmax.rebase(first + row, segment, row, begin, end)
            with loop(0, height) as row:
                softmax.weigh(first + row, segment, row)
            segment.add_values(softmax.sums.rows_from(first), height, fetch=index.equals(0))

    with loop(0, tokens) as token, loop(0, group) as member:
        head = key_range.head * group + member
        sink = None if sinks is None else sinks[head].load()
        softmax.finish(token * group + member, out[out_row + token, head * dim], dim, sink)


class _Segment:
    """A segment finds the pages of up to SEGMENT positions, and multiplies a tile of rows by their keys and values."""

    def __init__(self, isa: Instructions, pages: Array, tables: Array, operand: np.dtype) -> None:
        self._isa, self._pages, self._tables = isa, pages, tables
        self._dim, self._pair = Page(pages[0, 0]).dim, pages.pair
        self._run = pages.pair  # This many terms of a sum are added for each `_fetch`.
        self.stride = max(BLOCK, isa.attention_tile.vectors * isa.lanes)  # keys in one tile of scores
        self.scores = scratch(np.float32, isa.attention_tile.rows, SEGMENT)
        self._weights = scratch(operand, isa.attention_tile.rows, SEGMENT)
        self._key_pages, self._value_pages, self._next_pages = (scratch(np.int64, SEGMENT // BLOCK) for _ in range(3))
        self._edges = scratch(pages.dtype, 2, *pages.shape[2:])

    def open(self, key_range: KeyRange, following: KeyRange) -> None:
        """Look up the pages of `key_range`, and those of the `following` segment, which are to be prefetched."""
        self.origin = key_range.begin // BLOCK * BLOCK  # the position of the first score
        self._blocks = ceil_div(key_range.end - self.origin, BLOCK)
        self.width = ceil_div(key_range.end - self.origin, self.stride) * self.stride
        with loop(0, self.width // BLOCK) as index:
            address = self._find(key_range, index)
            self._key_pages[index].store(address)
            self._value_pages[index].store(address)
            self._next_pages[index].store(self._find(following, index))
        self._fetch_page, self._fetch_offset = Variable(0), Variable(0)
        self._hide_stale(key_range)

    def _hide_stale(self, key_range: KeyRange) -> None:
        """Keep what the first and the last page hold outside the range from reaching a sum."""
        with when(key_range.begin % BLOCK > 0):
            self._clean(key_range, constant(0), self._edges[0])
        with when(key_range.end % BLOCK > 0):
            self._clean(key_range, self._blocks - 1, self._edges[1])

    def _find(self, key_range: KeyRange, index: Value) -> Value:
        """Return a page's address. Table entries past the end may be stale, so the last page stands in for them."""
        place = minimum(key_range.begin // BLOCK + index, (key_range.end - 1) // BLOCK)
        return self._pages[self._tables[key_range.sequence, place].load(), key_range.head].address

    def _page(self, addresses: Array, index: Index) -> Array:
        return self._pages[0, 0].at_address(addresses[index].load())

    def _clean(self, key_range: KeyRange, index: Value, copy: Array) -> None:
        """Use a copy of a page's values with zeros outside the range: a weight of zero would not cancel a NaN."""
        isa, page = self._isa, Page(self._page(self._key_pages, index))
        lanes = isa.lanes * self._pair
        with loop(0, BLOCK, self._pair) as token:
            position = lane_numbers(lanes) % self._pair + (self.origin + index * BLOCK + token).convert("trunc", I32)
            inside = _between(position, key_range.begin, key_range.end)
            with loop(0, self._dim, isa.lanes) as dim:
                Page(copy).value(token, dim).store_bits(select(inside, page.value(token, dim).load_bits(lanes), 0))
        self._value_pages[index].store(copy.address)

    def score(self, queries: Array, height: Value, fetch: Value) -> None:
        """Fill `scores` with the products of `height` queries and the segment's keys."""
        isa = self._isa
        max_rows, vectors = self._isa.attention_tile
        for rows in cases(height, range(1, max_rows + 1)):
            with loop(0, self.width, vectors * isa.lanes) as start:
                tokens = [start + v * isa.lanes for v in range(vectors)]
                pages = [self._page(self._key_pages, token // BLOCK) for token in tokens]
                tile = Tile(isa, rows, vectors)
                for dim in self._terms(self._dim, vectors, fetch):
                    keys = [Page(page).key(token % BLOCK, dim) for page, token in zip(pages, tokens, strict=True)]
                    tile.step(queries, dim, keys)
                self._store_scores(tile, start)

    def _store_scores(self, tile: Tile, start: Value) -> None:
        tile.store(self.scores.rows_from(0, start))

    def store_weights(self, tile_row: Value, start: Value, weights: Value) -> None:
        self._weights[tile_row, start].store(weights)

    def add_values(self, sums: Array, height: Value, fetch: Value) -> None:
        """Add the segment's values, times their weights, to `height` rows of `sums`."""
        isa = self._isa
        max_rows, vectors = self._isa.attention_tile
        for rows in cases(height, range(1, max_rows + 1)):
            for start, width in spans(self._dim, vectors * isa.lanes):
                tile = Tile(isa, rows, width // isa.lanes, sums.rows_from(0, start))
                with loop(0, self._blocks) as index:
                    page = Page(self._page(self._value_pages, index))
                    dims = [start + at for at in range(0, width, isa.lanes)]
                    for token in self._terms(BLOCK, len(dims), fetch):
                        tile.step(self._weights, index * BLOCK + token, [page.value(token, dim) for dim in dims])
                tile.store(sums.rows_from(0, start))

    def _terms(self, depth: int, vectors: int, fetch: Value) -> Iterator[Value]:
        """Emit the loop over the depth of a product, yielding the depth of each step of a tile."""
        with loop(0, depth, self._run) as first:
            with when(fetch):
                self._fetch(vectors)
            for term in range(0, self._run, self._pair):
                yield first + term

    def _fetch(self, vectors: int) -> None:
        """Bring as much of the following segment from memory as one run of terms reads of this one.

        The pages take turns, because several streams come faster than one.
        """
        size_bytes = vectors * self._isa.lanes * self._run * self._pages.dtype.itemsize
        page, offset = self._fetch_page.get(), self._fetch_offset.get()
        for line in range(0, size_bytes, LINE_BYTES):
            self._page(self._next_pages, page).skip_bytes(offset + line).prefetch()
        last = page + 1 >= self._blocks
        self._fetch_page.set(select(last, 0, page + 1))
        self._fetch_offset.set(select(last, offset + size_bytes, offset))


class _Int8Segment(_Segment):
    """A segment that multiplies by int8 codes. A key's scale goes on its score, and a value's scale on its weight."""

    def __init__(self, isa: Instructions, pages: Array, tables: Array, operand: np.dtype) -> None:
        super().__init__(isa, pages, tables, operand)
        self._run = 4
        self._scales = scratch(np.float32, 2, SEGMENT)

    def _hide_stale(self, key_range: KeyRange) -> None:
        """Gather the segment's scales, with zeros outside the range. Stale codes are finite, and so do no harm."""
        with loop(0, self.width // BLOCK) as index:
            page = Page(self._page(self._key_pages, index))
            following = self._page(self._next_pages, index)
            position = lane_numbers(BLOCK) + (self.origin + index * BLOCK).convert("trunc", I32)
            inside = _between(position, key_range.begin, key_range.end)
            for kind in (KEYS, VALUES):
                self._scales[kind, index * BLOCK].store(select(inside, page.scale(kind, 0).load(BLOCK), 0.0))
                # `_fetch` covers as many bytes as the codes take, which leaves out a page's last two lines.
                following.skip_bytes(2 * BLOCK * self._dim + kind * LINE_BYTES).prefetch()

    def _store_scores(self, tile: Tile, start: Value) -> None:
        tile.scale(self._scales[KEYS, start])
        super()._store_scores(tile, start)

    def store_weights(self, tile_row: Value, start: Value, weights: Value) -> None:
        super().store_weights(tile_row, start, weights * self._scales[VALUES, start].load(weights.lanes))


class Scores(Protocol):
    """The scores of one tile of rows for the keys of a segment."""

    scores: Array  # [rows of a tile, keys]
    origin: Value  # the position of the first key
    width: Value  # the keys, rounded up to a multiple of `stride`
    stride: int

    def store_weights(self, tile_row: Value, start: Value, weights: Value) -> None:
        """Keep some of a row's softmax weights, for the product with the values."""


class Softmax:
    """An online softmax keeps each row's highest score, and relative to it the total weight and weighted values."""

    NO_PEAK = -1e30  # finite, since a row may see none of its task's first segment

    def __init__(
        self, isa: Instructions, max_rows: int, rows: Value, dim: int, scale: float, cap: float | None
    ) -> None:
        self._isa, self._scale, self._cap = isa, scale, cap
        self._to_exponent = (cap or scale) * LOG2_E
        self._peaks = scratch(np.float32, max_rows)
        self._totals = scratch(np.float32, max_rows, isa.lanes)
        self.sums = scratch(np.float32, max_rows, dim)
        with loop(0, rows) as row:
            self._peaks[row].store(self.NO_PEAK)
            self._totals[row].store(constant(0.0, isa.lanes))
            self.sums[row].store(constant(0.0, dim))

    def rebase(self, row: Value, segment: Scores, tile_row: Value, begin: Value, end: Value) -> None:
        """Mask the scores outside the positions from `begin` up to `end`, and rescale the row to its new maximum."""
        lanes, scores = self._isa.lanes, segment.scores[tile_row]
        if self._cap:
            with loop(0, segment.width, lanes) as at:
                scores[at].store(tanh(scores[at].load(lanes) * (self._scale / self._cap)))
        begin, end = begin - segment.origin, end - segment.origin
        for low, high in ((0, minimum(begin, segment.width)), (maximum(0, end) // lanes * lanes, segment.width)):
            with loop(low, high, lanes) as at:
                seen = _between(lane_numbers(lanes) + at.convert("trunc", I32), begin, end)
                scores[at].store(select(seen, scores[at].load(lanes), -math.inf))

        old_peak = self._peaks[row].load()
        peaks = Variable(old_peak.spread(segment.stride))
        with loop(0, segment.width, segment.stride) as at:
            peaks.set(maximum(peaks.get(), scores[at].load(segment.stride)))
        peak = reduce(maximum, peaks.get())
        self._peaks[row].store(peak)

        correction = exp2((old_peak - peak) * self._to_exponent)
        for running in (self.sums[row], self._totals[row]):
            for start in range(0, running.shape[0], lanes):
                running[start].store(running[start].load(lanes) * correction)

    def weigh(self, row: Value, segment: Scores, tile_row: Value) -> None:
        """Turn a row's scores into weights, and add them to its total."""
        lanes, scores = self._isa.lanes, segment.scores[tile_row]
        peak, total = self._peaks[row].load(), Variable(self._totals[row].load(lanes))
        with loop(0, segment.width, segment.stride) as start:
            for at in range(0, segment.stride, lanes):
                weight = exp2((scores[start + at].load(lanes) - peak) * self._to_exponent, coarse=self._isa.dot)
                segment.store_weights(tile_row, start + at, weight)
                total.set(total.get() + weight)
        self._totals[row].store(total.get())

    def peak(self, row: Value) -> Value:
        return self._peaks[row].load()

    def total(self, row: Value) -> Value:
        return reduce(Value.__add__, self._totals[row].load(self._isa.lanes))

    def finish(self, row: Value, out: Array, dim: int, sink: Value | None) -> None:
        """Write a row's weighted values, divided by its total weight."""
        total = self.total(row)
        if sink is not None:
            total += exp2(minimum(126.0, sink * LOG2_E - self._peaks[row].load() * self._to_exponent))
        factor = 1.0 / total
        for start, width in spans(dim, self._isa.lanes):
            out[start].store(self.sums[row, start].load(width) * factor)


def _between(positions: Value, begin: Value, end: Value) -> Value:
    return (positions >= begin.convert("trunc", I32)) & (positions < end.convert("trunc", I32))
