"""An online softmax takes a query's scores a segment at a time, and the results for two sets of keys can be merged."""

import math
from typing import Protocol

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import Array, scratch
from llm_engine.backends.cpu.codegen.flow import Variable, loop, spans
from llm_engine.backends.cpu.codegen.values import I32, Index, Value, constant, lane_numbers, maximum, minimum, select
from llm_engine.backends.cpu.functions import LOG2_E, exp2, multiply_add, reduce, tanh
from llm_engine.backends.cpu.host import Instructions

PEAK, TOTALS, SUMS = 0, 16, 32
"""A row's state is log2 of its largest weight, and relative to that its total weights and its weighted values."""

_NO_PEAK = -1e30  # finite, since a row may see none of a segment


class Scores(Protocol):
    """The scores of one tile of rows for the keys of a segment."""

    scores: Array  # [rows of a tile, keys]
    origin: Value  # the position of the first key
    width: Value  # the keys, rounded up to a multiple of `stride`
    stride: int

    def store_weights(self, tile_row: Value, start: Value, weights: Value) -> None:
        """Keep some of a row's softmax weights, for the product with the values."""


class Softmax:
    """It works on `state`, [rows, at least SUMS + dim], where `dim` is the size of a value."""

    def __init__(self, isa: Instructions, state: Array, dim: int, scale: float, cap: float | None = None) -> None:
        self._isa, self.state, self._dim, self._scale, self._cap = isa, state, dim, scale, cap
        self._to_exponent = (cap or scale) * LOG2_E
        self.sums = state.rows_from(0, SUMS)

    @staticmethod
    def scratch(rows: int, dim: int) -> Array:
        return scratch(np.float32, rows, SUMS + dim)

    def clear(self, rows: Index) -> None:
        with loop(0, rows) as row:
            self.state[row, PEAK].store(_NO_PEAK)
            for start, width in self._running():
                self.state[row, start].store(constant(0.0, width))

    def rebase(self, row: Value, segment: Scores, tile_row: Value, begin: Value, end: Value) -> None:
        """Mask the scores outside the positions from `begin` up to `end`, and rescale the row to its new maximum."""
        lanes, scores, state = self._isa.lanes, segment.scores[tile_row], self.state[row]
        if self._cap:
            with loop(0, segment.width, lanes) as at:
                scores[at].store(tanh(scores[at].load(lanes) * (self._scale / self._cap)))
        begin, end = begin - segment.origin, end - segment.origin
        for low, high in ((0, minimum(begin, segment.width)), (maximum(0, end) // lanes * lanes, segment.width)):
            with loop(low, high, lanes) as at:
                seen = between(lane_numbers(lanes) + at.convert("trunc", I32), begin, end)
                scores[at].store(select(seen, scores[at].load(lanes), -math.inf))

        old_peak = state[PEAK].load()
        peaks = Variable(constant(-math.inf, segment.stride))
        with loop(0, segment.width, segment.stride) as at:
            peaks.set(maximum(peaks.get(), scores[at].load(segment.stride)))
        peak = maximum(old_peak, reduce(maximum, peaks.get()) * self._to_exponent)
        state[PEAK].store(peak)
        correction = exp2(old_peak - peak)
        for start, width in self._running():
            state[start].store(state[start].load(width) * correction)

    def weigh(self, row: Value, segment: Scores, tile_row: Value) -> None:
        """Turn a row's scores into weights, and add them to its total."""
        lanes, scores, state = self._isa.lanes, segment.scores[tile_row], self.state[row]
        shift, total = 0.0 - state[PEAK].load(), Variable(state[TOTALS].load(lanes))
        with loop(0, segment.width, segment.stride) as start:
            for at in range(0, segment.stride, lanes):
                exponent = multiply_add(scores[start + at].load(lanes), self._to_exponent, shift)
                weight = exp2(exponent, coarse=self._isa.dot)
                segment.store_weights(tile_row, start + at, weight)
                total.set(total.get() + weight)
        state[TOTALS].store(total.get())

    def merge(self, row: Index, later: Array) -> None:
        """Add the state for some later keys to a row's. If either has seen no key, the result is exactly the other."""
        state = self.state[row]
        peaks = state[PEAK].load(), later[PEAK].load()
        highest = maximum(*peaks)
        own_factor, later_factor = (exp2(peak - highest) for peak in peaks)
        state[PEAK].store(highest)
        for start, width in self._running():
            own = state[start].load(width) * own_factor
            state[start].store(multiply_add(later[start].load(width), later_factor, own))

    def finish(self, row: Index, out: Array, dim: int, sink: Value | None = None) -> None:
        """Write the first `dim` of a row's weighted values, divided by its total weight."""
        state = self.state[row]
        total = reduce(Value.__add__, state[TOTALS].load(self._isa.lanes))
        if sink is not None:
            total += exp2(minimum(126.0, sink * LOG2_E - state[PEAK].load()))
        factor = 1.0 / total
        for start, width in spans(dim, self._isa.lanes):
            out[start].store(state[SUMS + start].load(width) * factor)

    def _running(self) -> list[tuple[int, int]]:
        """List (start, width) of the vectors that are relative to a row's peak."""
        lanes = self._isa.lanes
        return [(TOTALS, lanes), *((SUMS + at, min(lanes, self._dim - at)) for at in range(0, self._dim, lanes))]


def between(positions: Value, begin: Value, end: Value) -> Value:
    return (positions >= begin.convert("trunc", I32)) & (positions < end.convert("trunc", I32))
