"""Multiply tiles of queries by a segment of latents, first as keys and then as values.

The pool holds a latent once, in the order that suits the product with keys. A task widens each segment into its own
scratch memory, and transposes it there into values. All the task's queries share that work.
"""

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import Array, pair_of, scratch
from llm_engine.backends.cpu.codegen.flow import cases, loop, when
from llm_engine.backends.cpu.codegen.values import (
    I16,
    I32,
    Value,
    ceil_div,
    interleave,
    lane_numbers,
    minimum,
    select,
    transpose,
)
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import round_up
from llm_engine.backends.cpu.pages import BLOCK, Page
from llm_engine.backends.cpu.products.tile import Tile

_CHANNEL_BYTES = 256  # of one channel of a whole segment, so that 576 channels of keys and values take under 300 KB


def latent_segment_size(operand: np.dtype) -> int:
    """Return the tokens in a segment."""
    return _CHANNEL_BYTES // operand.itemsize


class LatentSegment:
    """It has the `Scores` that a softmax works on. `table` is the block table of the task's sequence."""

    def __init__(self, isa: Instructions, pages: Array, table: Array, operand: np.dtype, rank: int) -> None:
        self._isa, self._pages, self._table, self._rank = isa, pages, table, rank
        self._dim, self._pair = Page(pages[0, 0]).dim, pair_of(operand)
        self._columns = isa.tile.vectors * isa.lanes  # of a tile
        self.size = latent_segment_size(operand)
        self.stride = max(BLOCK, self._columns)
        self.value_dim = round_up(rank, self._columns)  # The channels after `rank` hold anything, and meet no other.
        self.scores = scratch(np.float32, isa.tile.rows, self.size)
        self._weights = scratch(operand, isa.tile.rows, self.size)
        self._keys = scratch(operand, self.size // BLOCK, 1, max(self._dim, self.value_dim) * BLOCK)  # as pages
        self._values = scratch(operand, self.value_dim // self._columns, self.size * self._columns)

    def open(self, start: Value, end: Value, following: Value) -> None:
        """Take the segment that begins at `start`, of a sequence of `end` tokens. `following` is to be prefetched."""
        self.origin, self._end, self._following = start, end, following
        tokens = minimum(self.size, end - start)
        self._blocks, self.width = ceil_div(tokens, BLOCK), ceil_div(tokens, self.stride) * self.stride
        with loop(0, self._blocks) as block:
            inside = lane_numbers(BLOCK) < (tokens - block * BLOCK).convert("trunc", I32)
            self._widen(self._page(start + block * BLOCK), inside, Page(self._keys[block]))
            self._transpose(block)

    def _page(self, position: Value) -> Page:
        """Table entries past the end may be stale, so the last page stands in for them."""
        return Page(self._pages[self._table[minimum(position, self._end - 1) // BLOCK].load(), 0])

    def _widen(self, page: Page, inside: Value, keys: Page) -> None:
        """Copy a page in the operands' type, with zeros past the end: a weight of zero would not cancel a NaN."""
        if self._isa.dot:
            with loop(0, self._dim, 2) as dim:
                pairs = page.key(0, dim).load_bits(2 * BLOCK).reinterpret(I32, BLOCK)
                keys.key(0, dim).store_bits(select(inside, pairs, 0))
            return
        parts = ((0, self._rank), (self._rank, self._dim)) if page.int8 else ((0, self._dim),)
        for kind, (first, end) in enumerate(parts):
            scales = page.scale(kind, 0).load(BLOCK) if page.int8 else None
            with loop(first, end, self._pages.pair) as dim:
                for term in range(self._pages.pair):
                    channel = page.key(0, dim).load_term(BLOCK, term)
                    keys.key(0, dim + term).store(select(inside, channel if scales is None else channel * scales, 0.0))

    def _transpose(self, block: Value) -> None:
        """Turn one block of keys into values, which are [strips of a tile's width, token / pair, channel, pair]."""
        lanes, pair, keys = self._isa.lanes, self._pair, Page(self._keys[block])
        with loop(0, self.value_dim, lanes * pair) as dim, loop(0, BLOCK, lanes) as first:
            channels = [keys.key(first, dim + at * pair).load_bits(lanes * pair) for at in range(lanes)]
            tokens = transpose([channel.reinterpret(I32, lanes) for channel in channels])
            if pair == 2:
                halves = [token.reinterpret(I16, 2 * lanes) for token in tokens]
                tokens = [interleave(even, odd) for even, odd in zip(halves[::2], halves[1::2], strict=True)]
            for index, bits in enumerate(tokens):
                token = block * BLOCK + first + index * pair
                self._values[dim // self._columns, token * self._columns + dim % self._columns * pair].store_bits(bits)

    def score(self, queries: Array, height: Value, fetch: Value) -> None:
        """Fill `scores` with the products of `height` queries and the keys. With `fetch`, prefetch as many."""
        isa = self._isa
        for rows in cases(height, range(1, isa.tile.rows + 1)):
            with loop(0, self.width, self._columns) as start:
                tokens = [start + at for at in range(0, self._columns, isa.lanes)]
                pages = [Page(self._keys[token // BLOCK]) for token in tokens]
                next_pages = [self._page(self._following + start + at) for at in range(0, self._columns, BLOCK)]
                tile = Tile(isa, rows, len(tokens))
                with loop(0, self._dim, self._pair) as dim:
                    with when(fetch):
                        for page in next_pages:
                            page.key(0, dim).prefetch()
                    keys = [page.key(token % BLOCK, dim) for page, token in zip(pages, tokens, strict=True)]
                    tile.step(queries, dim, keys)
                tile.store(self.scores.rows_from(0, start))

    def store_weights(self, tile_row: Value, start: Value, weights: Value) -> None:
        self._weights[tile_row, start].store(weights)

    def add_values(self, sums: Array, height: Value) -> None:
        """Add the segment's latents, times their weights, to `height` rows of `sums`."""
        isa, columns = self._isa, self._columns
        for rows in cases(height, range(1, isa.tile.rows + 1)):
            with loop(0, self.value_dim // columns) as strip:
                tile = Tile(isa, rows, isa.tile.vectors, sums.rows_from(0, strip * columns))
                with loop(0, self._blocks * BLOCK, self._pair) as token:
                    values = self._values[strip, token * columns]
                    tile.step(self._weights, token, [values[at * self._pair] for at in range(0, columns, isa.lanes)])
                tile.store(sums.rows_from(0, strip * columns))
