"""Add each token's own LoRA adapter to a linear layer: `up @ (down @ x)`.

`shrink` multiplies by `down`, once for all the tokens that share an adapter. `expand` multiplies by `up` inside the
layer's own kernel, where the sums are at hand and come before the activation. Each output is one chain of additions
in a fixed order, and a token without an adapter adds nothing, so neither depends on the rest of the batch.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any, cast

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import NUMPY_TYPES, Array, pair_of
from llm_engine.backends.cpu.codegen.flow import cases, declare_tasks, loop, when
from llm_engine.backends.cpu.codegen.values import Index, Value, minimum
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.products.tile import Tile

DOWN, DOWN_VECTORS, UP, UP_DEPTH, STARTS, ENTRY_WORDS = range(6)
"""An entry says where one adapter's arrays for one layer are. It is all zeros if the adapter leaves the layer alone.

With the ranks of the layer's parts side by side, `down` is [vectors, inputs / pair, lanes, pair]. A vector of outputs
needs only its own part's ranks, which begin at its place in `starts`, so `up` is [panels, depth / pair, panel, pair].
"""

SLOT, FIRST, HEIGHT, TILE_WORDS = range(4)
"""A tile is a run of the step's tokens, once they are ordered by the slot that their adapter has. Slot 0 is none."""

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
    isa: Instructions, task: Value, tile_count: Array, tiles: Array, order: Array, entries: Array, **product: Any
) -> None:
    """Run `_shrink_tile` with the arguments in `product`. A task is one tile."""
    declare_tasks(task, tile_count.load())
    entry, first = entries[tiles[task, SLOT].load()], tiles[task, FIRST].load()
    for height in cases(tiles[task, HEIGHT].load(), range(1, isa.tile.rows + 1)):
        _shrink_tile(isa, entry, [order[first + row].load() for row in range(height)], **product)


def shrink_in_order(isa: Instructions, task: Value, rows: Array, slots: Array, entries: Array, **product: Any) -> None:
    """Do as `shrink` for the rows of one expert, which only the step itself knows, and so have no tiles."""
    declare_tasks(task, 1)
    for entry, first, count in _adapted_runs(slots, entries, rows.load()):
        _shrink_tile(isa, entry, [first + row for row in range(count)], **product)


def _shrink_tile(
    isa: Instructions, entry: Array, rows: list[Value], source: Array, low: Array, inputs: int, dtype: str
) -> None:
    """Fill these `rows` of `low`, [rows, ranks], from `source`. `dtype` is that of the adapters' matrices."""
    pair = pair_of(NUMPY_TYPES[dtype])
    steps = -(-inputs // pair)
    down = _array_at(entry[DOWN], dtype, steps, isa.lanes * pair)
    left = cast(Array, _GatheredRows(source, rows))
    with loop(0, entry[DOWN_VECTORS].load()) as vector:
        tile = Tile(isa, len(rows), 1)
        with loop(0, steps) as step:
            down[vector, step].skip_bytes(AHEAD_BYTES).prefetch()
            tile.step(left, step * pair, [down[vector, step]])
        tile.store(cast(Array, _GatheredRows(low.rows_from(0, vector * isa.lanes), rows)))


def expand(
    isa: Instructions,
    sums: Array,
    panel: Value,
    first_row: Value,
    height: Value,
    slots: Array,
    entries: Array,
    low: Array,
    dtype: str,
) -> None:
    """Add `up @ low` to a linear layer's sums for one panel, [height, panel], of the rows from `first_row` on."""
    vectors = range(isa.tile.vectors)
    for entry, first, count in _adapted_runs(slots.rows_from(first_row), entries, height):
        depth = entry[UP_DEPTH].load()
        starts = _array_at(entry[STARTS], "int32", len(vectors))[panel]
        up = _array_at(entry[UP], dtype)[panel * depth * isa.panel]
        lefts = [low.rows_from(first_row + first, starts[v].load()) for v in vectors]
        targets = [sums.rows_from(first, v * isa.lanes) for v in vectors]
        tiles = [Tile(isa, count, 1, start=target) for target in targets]
        with loop(0, depth, RANK_STEP) as start:
            for at in range(0, RANK_STEP, up.pair):
                for v, tile, left in zip(vectors, tiles, lefts, strict=True):
                    tile.step(left.rows_from(0, start), at, [up[(start + at) * isa.panel + v * isa.lanes * up.pair]])
        for tile, target in zip(tiles, targets, strict=True):
            tile.store(target)


def _adapted_runs(slots: Array, entries: Array, rows: Value) -> Iterator[tuple[Array, Value, int]]:
    """Cover the rows that have an adapter here: yield (entry, first row, rows) within a loop.

    The rows of a prompt come several at a time, so that they share the loads of their adapter.
    """

    def if_adapted(first: Value, count: int) -> Iterator[tuple[Array, Value, int]]:
        entry = entries[slots[first].load()]
        with when(entry[UP_DEPTH].load() > 0):
            yield entry, first, count

    with loop(0, rows, SHARED_ROWS) as start:
        first, *others = (slots[minimum(start + at, rows - 1)].load() for at in range(SHARED_ROWS))
        shared = reduce(Value.__and__, map(first.equals, others), rows - start >= SHARED_ROWS)
        with when(shared):
            yield from if_adapted(start, SHARED_ROWS)
        with when(shared.equals(False)), loop(start, minimum(start + SHARED_ROWS, rows)) as row:
            yield from if_adapted(row, 1)


def _array_at(word: Array, dtype: str, *inner: int) -> Array:
    """Return the contiguous array whose address is in `word`. `inner` is its shape without the first dimension."""
    strides = tuple(math.prod(inner[axis:]) for axis in range(len(inner) + 1))
    kind = np.dtype(NUMPY_TYPES.get(dtype, dtype))
    return replace(word.at_address(word.load()), dtype=kind, shape=(0, *inner), strides=strides)
