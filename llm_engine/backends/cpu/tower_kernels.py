"""The two operations of a vision tower that torch is slow at on a CPU: attention among all patches, and GELU."""

import numpy as np

from llm_engine.backends.cpu.attention.softmax import Softmax
from llm_engine.backends.cpu.codegen.arrays import Array, pair_of, scratch
from llm_engine.backends.cpu.codegen.flow import loop, spans
from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.codegen.values import Value, constant, minimum
from llm_engine.backends.cpu.functions import activate
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import round_up
from llm_engine.backends.cpu.products.tile import Tile

SEGMENT = 256
_GROUP_TILES = 16  # So many tiles of queries go through a segment while it is in the cache.


def attend_to_all(
    isa: Instructions, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, scale: float
) -> np.ndarray:
    """Return one head's output for these queries. Each array is [rows, dim], in the `operand_dtype` of `isa`."""
    (count, dim), pair, tile = keys.shape, pair_of(keys.dtype), isa.tile
    own_queries = _padded(queries, tile.rows, isa.lanes)
    wide_dim = own_queries.shape[1]
    panels = _padded(keys, SEGMENT, isa.lanes).reshape(-1, tile.vectors * isa.lanes, wide_dim // pair, pair)
    paired_values = _padded(values, SEGMENT, isa.lanes).reshape(-1, pair, wide_dim)
    out = np.empty_like(own_queries)
    Call(
        _attend_to_all,
        isa,
        counts=np.array([len(own_queries), count]),
        queries=own_queries,
        keys=np.ascontiguousarray(panels.swapaxes(1, 2)),  # [panels, dim / pair, keys of a panel, pair]
        values=np.stack(list(paired_values.swapaxes(0, 1)), axis=-1),  # [keys / pair, dim, pair]
        out=out,
        scale=scale,
    )()
    return out[: len(queries), :dim]


def gelu_in_place(isa: Instructions, rows: np.ndarray) -> None:
    """Apply the tanh form of GELU to [rows, size]."""
    Call(_gelu, isa, rows=rows)(len(rows))


def _gelu(isa: Instructions, count: Value, rows: Array) -> None:
    with loop(0, count) as row:
        for start, width in spans(rows.shape[1], isa.lanes):
            rows[row, start].store(activate("gelu", rows[row, start].load(width)))


def _attend_to_all(
    isa: Instructions, task: Value, counts: Array, queries: Array, keys: Array, values: Array, out: Array, scale: float
) -> None:
    query_count, key_count = counts[0].load(), counts[1].load()
    height, dim = isa.tile.rows, queries.shape[1]
    segment = _Segment(isa, keys, values)
    with loop(0, query_count, _GROUP_TILES * height) as first:
        rows = minimum(_GROUP_TILES * height, query_count - first)
        softmax = Softmax(isa, Softmax.scratch(_GROUP_TILES * height, dim), dim, scale)
        softmax.clear(rows)
        with loop(0, key_count, SEGMENT) as origin, loop(0, rows, height) as top:
            segment.score(origin, queries.rows_from(first + top))
            with loop(0, height) as row:
                softmax.rebase(top + row, segment, row, origin, key_count)
            with loop(0, height) as row:
                softmax.weigh(top + row, segment, row)
            segment.add_values(softmax.sums.rows_from(top))
        with loop(0, rows) as row:
            softmax.finish(row, out[first + row], dim)


class _Segment:
    """The `Scores` of one tile of queries for SEGMENT keys, of which the last may be padding."""

    def __init__(self, isa: Instructions, keys: Array, values: Array) -> None:
        self._isa, self._keys, self._values = isa, keys, values
        self.width, self.stride = constant(SEGMENT), isa.tile.vectors * isa.lanes
        self.scores = scratch(np.float32, isa.tile.rows, SEGMENT)
        self._weights = scratch(values.dtype, isa.tile.rows, SEGMENT)

    def score(self, origin: Value, queries: Array) -> None:
        self.origin = origin
        isa, pair = self._isa, self._keys.pair
        with loop(0, SEGMENT, self.stride) as start:
            tile, panel = Tile(isa, *isa.tile), self._keys[(origin + start) // self.stride]
            with loop(0, queries.shape[1], pair) as dim:
                tile.step(queries, dim, [panel[dim // pair, key] for key in range(0, self.stride, isa.lanes)])
            tile.store(self.scores.rows_from(0, start))

    def store_weights(self, tile_row: Value, start: Value, weights: Value) -> None:
        self._weights[tile_row, start].store(weights)

    def add_values(self, sums: Array) -> None:
        isa, pair = self._isa, self._values.pair
        for start, width in spans(self._values.shape[1], self.stride):
            tile = Tile(isa, isa.tile.rows, width // isa.lanes, sums.rows_from(0, start))
            with loop(0, SEGMENT, pair) as key:
                row = self._values[(self.origin + key) // pair]
                tile.step(self._weights, key, [row[start + dim] for dim in range(0, width, isa.lanes)])
            tile.store(sums.rows_from(0, start))


def _padded(matrix: np.ndarray, row_step: int, column_step: int) -> np.ndarray:
    """Return a copy with zeros up to multiples of these sizes."""
    rows, columns = matrix.shape
    padded = np.zeros((round_up(rows, row_step), round_up(columns, column_step)), matrix.dtype)
    padded[:rows, :columns] = matrix
    return padded
