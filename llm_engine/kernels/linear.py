"""Linear layers on weights that are packed in panels: [panels, depth / pair, outputs of a panel, pair]."""

import numpy as np

from llm_engine.kernels.codegen.arrays import LINE_BYTES, Array, scratch
from llm_engine.kernels.codegen.flow import cases, declare_tasks, loop, spans
from llm_engine.kernels.codegen.values import Value, ceil_div, select
from llm_engine.kernels.functions import activate, tanh
from llm_engine.kernels.host import Instructions
from llm_engine.kernels.tile import Tile, even_part, row_tiles

BLOCK_BYTES = 400 << 10
"""A thread takes about this much input through all its panels, so that the input stays in its L2 cache."""
STREAM_AHEAD_BYTES = 6 << 10
PAGE_BYTES = 4 << 10


def linear(
    isa: Instructions,
    task: Value,
    rows: Array,
    source: Array,
    panels: Array,
    bias: Array | None,
    out: Array,
    streams: int,
    activation: str | None = None,
    cap: float | None = None,
) -> None:
    """A task is one panel for one block of rows. With an `activation`, half a panel is gate and half is up."""
    most, vectors = isa.linear_tile
    steps, row_count = panels.shape[1], rows.load()
    blocks = ceil_div(row_count, max(8 * most, BLOCK_BYTES // (steps * panels.pair * source.dtype.itemsize)))
    outputs = isa.panel // 2 if activation else isa.panel
    panel_count = out.shape[1] // outputs
    declare_tasks(task, blocks * panel_count)
    panel = task % panel_count
    block_start, block_rows = even_part(row_count, blocks, task // panel_count)

    # The weights are fetched ahead at one even pace. A lone tile fetches just in front of itself; several tiles
    # share the fetching of the next panel, so that memory stays busy while they reuse this one.
    step_bytes = panels.strides[1] * panels.dtype.itemsize
    burst_steps = max(1, streams * LINE_BYTES // step_bytes)
    tiles = ceil_div(block_rows, most)
    pace = ceil_div(step_bytes, tiles)
    ahead = panels[panel].skip_bytes(select(tiles > 1, steps * step_bytes, STREAM_AHEAD_BYTES))

    sums = scratch(np.float32, most, isa.panel)
    with row_tiles(block_rows, most) as (index, first, height):
        left = source.rows_from(block_start + first)
        for tile_rows in cases(height, range(1, most + 1)):
            tile = Tile(isa, tile_rows, vectors)
            for start, count in spans(steps, burst_steps):
                _fetch(ahead.skip_bytes((index * steps + start) * pace), burst_steps * step_bytes, streams)
                with loop(start, start + count) as step:
                    tile.step(left, step * panels.pair, [panels[panel, step, v * isa.lanes] for v in range(vectors)])
            tile.store(sums)
        with loop(0, height) as row:
            results = [sums[row, start].load(isa.lanes) for start in range(0, isa.panel, isa.lanes)]
            if bias is not None:
                results = [x + bias[panel * isa.panel + v * isa.lanes].load(isa.lanes) for v, x in enumerate(results)]
            if activation:
                gates, ups = results[: vectors // 2], results[vectors // 2 :]
                results = [activate(activation, gate) * up for gate, up in zip(gates, ups, strict=True)]
            for v, x in enumerate(results):
                target = out[block_start + first + row, panel * outputs + v * isa.lanes]
                target.store(tanh(x / cap) * cap if cap else x)


def _fetch(place: Array, size_bytes: int, streams: int) -> None:
    """One burst of a walk through memory. With several streams, it walks that many pages side by side."""
    lines = size_bytes // LINE_BYTES
    if streams > 1:
        window = streams * PAGE_BYTES
        walked = place.address % window
        place = place.skip_bytes(
            window - walked + walked // streams
        )  # a window on, since each is whole only at its end
    for line in range(lines):
        place.skip_bytes(line % streams * PAGE_BYTES + line // streams * LINE_BYTES).prefetch()


def embed(
    isa: Instructions, task: Value, rows: Array, token_ids: Array, panels: Array, scale: float, out: Array
) -> None:
    """Reads each token's row back out of the panels, so that a tied output layer needs no second copy."""
    declare_tasks(task, rows.load())
    token = token_ids[task].load()
    with loop(0, panels.shape[1]) as step:
        out[task, step * panels.pair].store(
            panels[token // isa.panel, step, token % isa.panel].load(panels.pair) * scale
        )
