"""Multiply by 16- and 32-bit weights in panels: [panels, depth / pair, outputs of a panel, pair]."""

from typing import Any

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import LINE_BYTES, Array, scratch
from llm_engine.backends.cpu.codegen.flow import cases, declare_tasks, loop, spans
from llm_engine.backends.cpu.codegen.values import Value, ceil_div, select
from llm_engine.backends.cpu.functions import activate, gate_and_up, tanh
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.products.lora import expand
from llm_engine.backends.cpu.products.tile import Tile, even_part, row_tiles
from llm_engine.layers.parts import is_gated

BLOCK_BYTES = 400 << 10
"""A thread takes about this much input through all its panels, so that the input stays in its L2 cache."""
MAX_BLOCK_ROWS = 256
STREAM_AHEAD_BYTES, SHORT_AHEAD_BYTES = 6 << 10, 3 << 9
"""A lone tile prefetches this far ahead. The shorter distance is faster on AMD cores without AVX-512."""

PAGE_BYTES = 4 << 10


def least_block_rows(isa: Instructions) -> int:
    """However long its rows are, a block may have this many, which share one reading of each panel."""
    return 8 * isa.tile.rows


def panel_outputs(isa: Instructions, activation: str | None) -> int:
    """Return how many results one panel gives."""
    return isa.panel // 2 if is_gated(activation) else isa.panel


class PanelTask:
    """A task of a linear layer multiplies one block of rows by one panel of weights.

    With a gated `activation`, half of a panel's outputs are gates and the other half are their ups.
    """

    def __init__(
        self,
        isa: Instructions,
        task: Value,
        rows: Array,
        row_bytes: int,
        max_rows: int,
        out: Array,
        bias: Array | None,
        activation: str | None,
        cap: float | None,
        **lora: Any,
    ) -> None:
        """`row_bytes` is the size of one row of input, and `max_rows` is the greatest height of a tile.

        With adapters, `lora` holds the last arguments of `expand`.
        """
        self._bias, self._cap, self._lora = bias, cap, lora
        self._isa, self._max_rows, self._out, self._activation = isa, max_rows, out, activation
        self._outputs = panel_outputs(isa, activation)
        self.max_rows = min(MAX_BLOCK_ROWS, max(least_block_rows(isa), BLOCK_BYTES // row_bytes))
        blocks, panel_count = ceil_div(rows.load(), self.max_rows), out.shape[1] // self._outputs
        declare_tasks(task, blocks * panel_count)
        self.panel = task % panel_count
        self.first_row, self.rows = even_part(rows.load(), blocks, task // panel_count)

    def prefetch_plan(self, panels: Array, step_bytes: int, streams: int) -> tuple[Array, Value]:
        """Return where prefetching begins, and how many bytes it advances with each step of each tile.

        A lone tile prefetches just in front of itself. Several tiles share the prefetching of the next panel, so
        that memory stays busy while they reuse this one.
        """
        tiles = ceil_div(self.rows, self._max_rows)
        panel_bytes = panels.strides[0] * panels.dtype.itemsize
        ahead = panels[self.panel].skip_bytes(select(tiles > 1, panel_bytes, self.ahead_bytes(streams)))
        return ahead, ceil_div(step_bytes, tiles)

    def ahead_bytes(self, streams: int) -> int:
        """Return how far in front of itself a lone tile prefetches."""
        return SHORT_AHEAD_BYTES if streams == 1 and self._isa.lanes == 8 else STREAM_AHEAD_BYTES

    def write(self, sums: Array, first: Value, height: Value) -> None:
        """Apply the adapters, the bias, the activation and the soft cap to a tile's sums, and store the results."""
        isa, lanes, bias, cap = self._isa, self._isa.lanes, self._bias, self._cap
        if self._lora:
            expand(isa, sums, self.panel, self.first_row + first, height, **self._lora)
        with loop(0, height) as row:
            results = [sums[row, start].load(lanes) for start in range(0, isa.panel, lanes)]
            if bias is not None:
                results = [x + bias[self.panel * isa.panel + v * lanes].load(lanes) for v, x in enumerate(results)]
            if self._activation and not is_gated(self._activation):
                results = [activate(self._activation, x) for x in results]
            elif self._activation:
                gates, ups = results[: len(results) // 2], results[len(results) // 2 :]
                results = [gate_and_up(self._activation, gate, up) for gate, up in zip(gates, ups, strict=True)]
            for v, x in enumerate(results):
                target = self._out[self.first_row + first + row, self.panel * self._outputs + v * lanes]
                target.store(tanh(x / cap) * cap if cap else x)


def linear(
    isa: Instructions, task: Value, rows: Array, source: Array, panels: Array, streams: int, **result: Any
) -> None:
    """A task is one panel for one block of rows. `result` holds the last arguments of `PanelTask`."""
    max_rows, vectors = isa.tile
    steps = panels.shape[1]
    own = PanelTask(isa, task, rows, steps * panels.pair * source.dtype.itemsize, max_rows, **result)
    step_bytes = panels.strides[1] * panels.dtype.itemsize
    burst_steps = max(1, streams * LINE_BYTES // step_bytes)
    ahead, pace = own.prefetch_plan(panels, step_bytes, streams)
    sums = scratch(np.float32, max_rows, isa.panel)
    with row_tiles(own.rows, max_rows) as (index, first, height):
        left = source.rows_from(own.first_row + first)
        for tile_rows in cases(height, range(1, max_rows + 1)):
            tile = Tile(isa, tile_rows, vectors)
            for start, count in spans(steps, burst_steps):
                prefetch(ahead.skip_bytes((index * steps + start) * pace), burst_steps * step_bytes, streams)
                with loop(start, start + count) as step:
                    columns = [panels[own.panel, step, v * isa.lanes] for v in range(vectors)]
                    tile.step(left, step * panels.pair, columns)
            tile.store(sums)
        own.write(sums, first, height)


def apply_gate(
    isa: Instructions, task: Value, rows: Array, gate: Array, up: Array, out: Array, activation: str
) -> None:
    """Compute `activation(gate) * up`, for a gate and an up whose formats differ, and which so share no panel."""
    declare_tasks(task, rows.load())
    for start, width in spans(out.shape[1], isa.lanes):
        out[task, start].store(gate_and_up(activation, gate[task, start].load(width), up[task, start].load(width)))


def prefetch(place: Array, size_bytes: int, streams: int) -> None:
    """Emit one burst of a walk through memory. With several streams, it walks that many pages side by side."""
    lines = size_bytes // LINE_BYTES
    if streams > 1:
        window = streams * PAGE_BYTES
        walked = place.address % window
        # It runs one window ahead, since a window is whole only at the end of its walk.
        place = place.skip_bytes(window - walked + walked // streams)
    for line in range(lines):
        place.skip_bytes(line % streams * PAGE_BYTES + line // streams * LINE_BYTES).prefetch()


def embed(
    isa: Instructions, task: Value, rows: Array, token_ids: Array, panels: Array, scale: float, out: Array
) -> None:
    """Read each token's row back out of the panels, so that a tied output layer needs no second copy."""
    declare_tasks(task, rows.load())
    token = token_ids[task].load()
    with loop(0, panels.shape[1]) as step:
        out[task, step * panels.pair].store(
            panels[token // isa.panel, step, token % isa.panel].load(panels.pair) * scale
        )
