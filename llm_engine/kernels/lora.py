"""These kernels add each token's own LoRA adapter to a linear layer: `up @ (down @ x)`.

`shrink` multiplies by `down`, once for all the tokens that share an adapter. `Expand` multiplies by `up` inside the
layer's own kernel, where the sums are at hand and come before the activation. Each output is one chain of additions
in a fixed order, and a token without an adapter adds nothing, so neither depends on the rest of the batch.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import cast

import numpy as np

from llm_engine.kernels.codegen.arrays import LINE_BYTES, NUMPY_TYPES, Array, pair_of
from llm_engine.kernels.codegen.flow import cases, declare_tasks, loop, when
from llm_engine.kernels.codegen.values import Index, Value, minimum
from llm_engine.kernels.host import Instructions
from llm_engine.kernels.tile import Tile

DOWN, DOWN_VECTORS, UP, UP_DEPTH, STARTS, ENTRY_WORDS = range(6)
"""An entry says where one adapter's arrays for one layer are. It is all zeros if the adapter leaves the layer alone.

With the ranks of the layer's parts side by side, `down` is [vectors, inputs / pair, lanes, pair]. A vector of outputs
needs only its own part's ranks, which begin at its place in `starts`, so `up` is [panels, depth / pair, panel, pair].
"""

SLOT, FIRST, HEIGHT, TILE_WORDS = range(4)
"""A tile is a run of the step's tokens, once they are ordered by the slot that their adapter has in this step."""

TILES, SLOTS = range(2)
"""These are the places in `counts`. Slot 0 stands for no adapter."""

RANK_STEP = 8
"""Ranks are padded to a multiple of this."""

AHEAD_BYTES = 2 << 10
SHARED_ROWS = 4


class _GatheredRows:
    """These rows of an array can stand on the left of a `Tile`."""

    def __init__(self, source: Array, rows: list[Value]) -> None:
        self._rows = [source[row] for row in rows]

    def __getitem__(self, key: tuple[int, Index]) -> Array:
        return self._rows[key[0]][key[1]]


def shrink(
    isa: Instructions,
    task: Value,
    counts: Array,
    tiles: Array,
    order: Array,
    entries: Array,
    source: Array,
    low: Array,
    inputs: int,
    dtype: str,
) -> None:
    """Fill `low` [rows, ranks] from `source`. A task is one tile, and `dtype` is that of the adapters' matrices."""
    declare_tasks(task, counts[TILES].load())
    entry, first = entries[tiles[task, SLOT].load()], tiles[task, FIRST].load()
    pair = pair_of(NUMPY_TYPES[dtype])
    steps = -(-inputs // pair)
    down = _array_at(entry[DOWN], dtype, steps, isa.lanes * pair)
    for height in cases(tiles[task, HEIGHT].load(), range(1, isa.linear_tile.rows + 1)):
        rows = [order[first + row].load() for row in range(height)]
        left = cast(Array, _GatheredRows(source, rows))
        with loop(0, entry[DOWN_VECTORS].load()) as vector:
            tile = Tile(isa, height, 1)
            with loop(0, steps) as step:
                down[vector, step].skip_bytes(AHEAD_BYTES).prefetch()
                tile.step(left, step * pair, [down[vector, step]])
            tile.store(cast(Array, _GatheredRows(low.rows_from(0, vector * isa.lanes), rows)))


@dataclass(frozen=True)
class Expand:
    """A linear layer's kernel calls this for one panel of outputs. The arrays are arguments of that kernel."""

    isa: Instructions
    panel: Value
    counts: Array
    slots: Array  # [rows]
    entries: Array  # [slots, ENTRY_WORDS]
    low: Array
    dtype: str

    def prefetch(self) -> None:
        """Start to fetch this panel of each of the step's adapters."""
        with loop(1, self.counts[SLOTS].load()) as slot:
            up, depth = self._up(self.entries[slot]), self.entries[slot, UP_DEPTH].load()
            with loop(0, depth * (self.isa.panel * up.dtype.itemsize), LINE_BYTES) as offset:
                up.skip_bytes(offset).prefetch()

    def add_to(self, sums: Array, first_row: Value, height: Value) -> None:
        """Add to a tile's sums, [height, panel], which belong to the rows from `first_row` on."""
        with loop(0, height, SHARED_ROWS) as start:
            # The rows of a prompt share their adapter, and so its loads. A row beyond the tile is never read.
            slots = [self.slots[first_row + minimum(start + at, height - 1)].load() for at in range(SHARED_ROWS)]
            alike = reduce(Value.__and__, [slot.equals(slots[0]) for slot in slots[1:]])
            shared = alike & (height - start >= SHARED_ROWS)
            with when(shared):
                self._add_rows(sums.rows_from(start), first_row + start, SHARED_ROWS)
            with when(shared.equals(False)), loop(start, minimum(start + SHARED_ROWS, height)) as row:
                self._add_rows(sums.rows_from(row), first_row + row, 1)

    def _add_rows(self, sums: Array, first_row: Value, rows: int) -> None:
        entry = self.entries[self.slots[first_row].load()]
        with when(entry[UP_DEPTH].load() > 0):
            self._multiply(entry, sums, self.low.rows_from(first_row), rows)

    def _multiply(self, entry: Array, sums: Array, low: Array, rows: int) -> None:
        isa, vectors = self.isa, range(self.isa.linear_tile.vectors)
        up, starts = self._up(entry), _array_at(entry[STARTS], "int32")[self.panel * len(vectors)]
        lefts = [low.rows_from(0, starts[v].load()) for v in vectors]
        targets = [sums.rows_from(0, v * isa.lanes) for v in vectors]
        tiles = [Tile(isa, rows, 1, start=target) for target in targets]
        with loop(0, entry[UP_DEPTH].load(), RANK_STEP) as start:
            for depth in range(0, RANK_STEP, up.pair):
                for v, tile, left in zip(vectors, tiles, lefts, strict=True):
                    column = up[start * isa.panel][depth * isa.panel + v * isa.lanes * up.pair]
                    tile.step(left.rows_from(0, start), depth, [column])
        for tile, target in zip(tiles, targets, strict=True):
            tile.store(target)

    def _up(self, entry: Array) -> Array:
        return _array_at(entry[UP], self.dtype)[self.panel * entry[UP_DEPTH].load() * self.isa.panel]


def _array_at(word: Array, dtype: str, *inner: int) -> Array:
    """Return the contiguous array whose address is in `word`. `inner` is its shape without the first dimension."""
    strides = tuple(math.prod(inner[axis:]) for axis in range(len(inner) + 1))
    kind = np.dtype(NUMPY_TYPES.get(dtype, dtype))
    return replace(word.at_address(word.load()), dtype=kind, shape=(0, *inner), strides=strides)
