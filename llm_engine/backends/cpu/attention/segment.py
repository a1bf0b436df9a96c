"""Multiply tiles of queries by one segment of a head's keys and values, which stay in their pages."""

from typing import NamedTuple

import numpy as np

from llm_engine.backends.cpu.attention.softmax import between
from llm_engine.backends.cpu.codegen.arrays import LINE_BYTES, Array, scratch
from llm_engine.backends.cpu.codegen.flow import cases, loop, spans, when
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
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.pages import BLOCK, KEYS, VALUES, Page
from llm_engine.backends.cpu.products.tile import Tile

_AHEAD_BYTES = 8 << 10
"""The products prefetch this far ahead, which keeps memory busy and yet stays in the L1 cache."""
_LEAST_LEAD = 4  # A tile reads the keys of up to so many pages at once.


def segment_size(isa: Instructions) -> int:
    """Return the positions in a segment. A tile's scores and weights for so many stay in the L1 cache."""
    return 512 if isa.dot else 256


class KeyRange(NamedTuple):
    """A task reads the keys of one head of one sequence, at the positions from `begin` up to `end`."""

    head: Value
    sequence: Value
    begin: Value
    end: Value

    def segment_at(self, start: Value, size: int) -> "KeyRange":
        """Return the part of the range that lies in the segment at `start`."""
        return self._replace(begin=maximum(start, self.begin), end=minimum(start + size, self.end))


class Segment:
    """A segment finds the pages of some positions, and multiplies a tile of rows by their keys and values."""

    def __init__(self, isa: Instructions, pages: Array, tables: Array, operand: np.dtype, streams: int) -> None:
        """The values of up to `streams` pages are prefetched side by side."""
        self._isa, self._pages, self._tables, self._streams = isa, pages, tables, min(streams, _LEAST_LEAD)
        self._dim = Page(pages[0, 0]).dim
        self._pair = 2 if isa.dot else pages.pair  # the terms of one step
        self._run = LINE_BYTES // (BLOCK * pages.dtype.itemsize)  # the terms in one cache line of keys
        self.size = segment_size(isa)
        self.stride = max(BLOCK, self._tile_columns(1))  # keys in the widest tile of scores
        self.scores = scratch(np.float32, isa.tile.rows, self.size)
        self._weights = scratch(operand, isa.tile.rows, self.size)
        self._key_pages, self._value_pages = (scratch(np.int64, self.size // BLOCK) for _ in range(2))
        self._edges = scratch(pages.dtype, 2, *pages.shape[2:])
        self._plane_bytes = pages.strides[2] * pages.dtype.itemsize
        self._lead = max(_LEAST_LEAD, _AHEAD_BYTES // self._plane_bytes)  # in planes
        # The planes in the order of their use: this segment's keys, its values, and the first keys of the next.
        self._planes = scratch(np.int64, 2 * self.size // BLOCK + self._lead + _LEAST_LEAD)

    def open(self, key_range: KeyRange, following: KeyRange) -> None:
        """Look up the pages of `key_range`, and the first of the `following` segment, which are to be prefetched."""
        self.origin = key_range.begin // BLOCK * BLOCK  # the position of the first score
        self._blocks = ceil_div(key_range.end - self.origin, BLOCK)
        self.width = ceil_div(key_range.end - self.origin, self.stride) * self.stride
        with loop(0, self.width // BLOCK) as index:
            address = self._find(key_range, index)
            self._key_pages[index].store(address)
            self._value_pages[index].store(address)
        with loop(0, self._blocks) as index:
            address = self._key_pages[index].load()
            self._planes[index].store(address)
            self._planes[self._blocks + index].store(address + self._plane_bytes)
        with loop(0, self._lead + _LEAST_LEAD) as index:
            self._planes[2 * self._blocks + index].store(self._find(following, index))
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
            inside = between(position, key_range.begin, key_range.end)
            with loop(0, self._dim, isa.lanes) as dim:
                Page(copy).value(token, dim).store_bits(select(inside, page.value(token, dim).load_bits(lanes), 0))
        self._value_pages[index].store(copy.address)

    def _tile_columns(self, rows: int) -> int:
        """A low tile is twice as wide, so that it has sums enough to hide their latency."""
        max_rows, vectors = self._isa.tile
        return vectors * self._isa.lanes * (2 if 2 * rows <= max_rows else 1)

    def score(self, queries: Array, height: Value) -> None:
        """Fill `scores` with the products of `height` queries and the segment's keys."""
        isa = self._isa
        for rows in cases(height, range(1, isa.tile.rows + 1)):
            with loop(0, self.width, self._tile_columns(rows)) as start:
                tokens = [start + at for at in range(0, self._tile_columns(rows), isa.lanes)]
                pages = [Page(self._page(self._key_pages, token // BLOCK)) for token in tokens]
                tile = Tile(isa, rows, len(tokens))
                with loop(0, self._dim, self._run) as first:
                    for at in range(0, self._tile_columns(rows), BLOCK):
                        self._prefetch((start + at) // BLOCK, first * BLOCK, self._run * BLOCK)
                    for dim in (first + term for term in range(0, self._run, self._pair)):
                        keys = [page.key(token % BLOCK, dim) for page, token in zip(pages, tokens, strict=True)]
                        self._step(tile, queries, dim, keys, BLOCK)
                self._store_scores(tile, start)

    def _step(self, tile: Tile, left: Array, depth: Value, right: list[Array], next_term: int) -> None:
        """Take one step of a product. In a page without pairs, each term lies `next_term` after the one before."""
        tile.step(left, depth, right)

    def _store_scores(self, tile: Tile, start: Value) -> None:
        tile.store(self.scores.rows_from(0, start))

    def store_weights(self, tile_row: Value, start: Value, weights: Value) -> None:
        self._weights[tile_row, start].store(weights)

    def add_values(self, sums: Array, height: Value) -> None:
        """Add the segment's values, times their weights, to `height` rows of `sums`."""
        isa = self._isa
        for rows in cases(height, range(1, isa.tile.rows + 1)):
            for start, width in spans(self._dim, self._tile_columns(rows)):
                tile = Tile(isa, rows, width // isa.lanes, sums.rows_from(0, start))
                with loop(0, self._blocks) as index:
                    page = Page(self._page(self._value_pages, index))
                    dims = [start + at for at in range(0, width, isa.lanes)]
                    with loop(0, BLOCK, self._pair) as token:
                        self._prefetch_values(index, token, start, width)
                        values = [page.value(token, dim) for dim in dims]
                        self._step(tile, self._weights, index * BLOCK + token, values, self._dim)
                tile.store(sums.rows_from(0, start))

    def _prefetch_values(self, index: Value, token: Value, start: Index, width: int) -> None:
        """Prefetch as much as one step reads of a page's values. The streams' pages take turns."""
        step = (index % self._streams * BLOCK + token) // self._pair
        plane = self._blocks + index - index % self._streams + step % self._streams
        pair = self._pages.pair
        for term in range(0, self._pair, pair):
            self._prefetch(plane, (step // self._streams * self._pair + term) * self._dim + start * pair, width * pair)

    def _prefetch(self, plane: Value, first: Value, count: int) -> None:
        """Prefetch some elements of the plane that lies `_lead` after the one of this number."""
        place = self._page(self._planes, plane + self._lead)[0, first]
        for line in range(0, count * self._pages.dtype.itemsize, LINE_BYTES):
            place.skip_bytes(line).prefetch()


class Int8Segment(Segment):
    """A segment that multiplies by int8 codes. A key's scale goes on its score, and a value's scale on its weight."""

    def __init__(self, isa: Instructions, pages: Array, tables: Array, operand: np.dtype, streams: int) -> None:
        super().__init__(isa, pages, tables, operand, streams)
        self._scales = scratch(np.float32, 2, self.size)

    def _hide_stale(self, key_range: KeyRange) -> None:
        """Gather the segment's scales, with zeros outside the range. Stale codes are finite, and so do no harm."""
        with loop(0, self.width // BLOCK) as index:
            page = Page(self._page(self._key_pages, index))
            position = lane_numbers(BLOCK) + (self.origin + index * BLOCK).convert("trunc", I32)
            inside = between(position, key_range.begin, key_range.end)
            for kind in (KEYS, VALUES):
                self._scales[kind, index * BLOCK].store(select(inside, page.scale(kind, 0).load(BLOCK), 0.0))

    def _step(self, tile: Tile, left: Array, depth: Value, right: list[Array], next_term: int) -> None:
        if not self._isa.dot:
            tile.step(left, depth, right)
            return
        # A code has so few bits that its bfloat16 is the upper half of its float32, whose lower half is zero.
        terms = [
            [each[at].load_term(self._isa.lanes, 0).convert("bitcast", I32) for at in (0, next_term)] for each in right
        ]
        tile.add_pairs(left, depth, [first >> 16 | second for first, second in terms])

    def _store_scores(self, tile: Tile, start: Value) -> None:
        tile.scale(self._scales[KEYS, start])
        super()._store_scores(tile, start)

    def store_weights(self, tile_row: Value, start: Value, weights: Value) -> None:
        super().store_weights(tile_row, start, weights * self._scales[VALUES, start].load(weights.lanes))
