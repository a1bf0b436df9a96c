"""This module keeps a step's recurrent states in arrays that stay in place, and binds their kernels to them."""

from collections.abc import Iterator, Mapping

import numpy as np

from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import Buffers, zeros
from llm_engine.backends.cpu.state_pages import PagedState
from llm_engine.backends.cpu.threads import Program
from llm_engine.config import EngineConfig
from llm_engine.layers.gated_delta.cpu_kernels import (
    FIRST_ROW,
    KEPT,
    RESUMES,
    ROWS,
    SPAN_WORDS,
    convolve,
    copy_rows,
    delta_rule,
)
from llm_engine.layers.gated_delta.spec import GatedDelta
from llm_engine.spec.batch import Batch, Ints, States


class StateBatch:
    """Each layer sets the projections of tentative tokens aside. Accepting them runs the same two kernels on those."""

    def __init__(self, isa: Instructions, config: EngineConfig, pool: PagedState, buffers: Buffers) -> None:
        self._isa, self._layout, self._pool, self._buffers = isa, config.layout, pool, buffers
        self._sequences, self._tentative_count = zeros(np.int32, 2, 1)
        self._spans = zeros(np.int32, config.max_num_seqs, SPAN_WORDS)
        self._blocks = zeros(np.int32, config.max_num_seqs, config.layout.state_blocks)
        self._tentative_rows = zeros(np.int32, config.token_budget)
        self._replays: dict[int, list[Call]] = {}  # by layer
        self._replay: Program | None = None

    def load(self, batch: Batch) -> None:
        count, starts = len(batch.table_rows), batch.query_starts
        blocks, tentative = batch.states or States.null(count, self._layout.state_blocks)
        self._sequences[0], self._blocks[:count] = count, blocks
        spans = self._spans[:count]
        spans[:, FIRST_ROW], spans[:, ROWS] = starts[:-1], np.diff(starts)
        spans[:, KEPT], spans[:, RESUMES] = spans[:, ROWS] - tentative, batch.positions[starts[:-1]] > 0
        rows = [
            row for end, n in zip(starts[1:].tolist(), tentative.tolist(), strict=True) for row in range(end - n, end)
        ]
        self._tentative_count[0], self._tentative_rows[: len(rows)] = len(rows), rows

    def load_accepted(self, counts: Ints) -> Program:
        """Replace the step by the first `counts` tentative tokens of each sequence, and return what takes them in."""
        spans, chosen = self._spans[: len(counts)], np.flatnonzero(counts)
        tentative = spans[:, ROWS] - spans[:, KEPT]
        spans[:, FIRST_ROW] = np.cumsum(tentative) - tentative
        spans[:, RESUMES] |= spans[:, KEPT] > 0
        spans[:, ROWS] = spans[:, KEPT] = counts
        self._sequences[0] = len(chosen)
        self._spans[: len(chosen)], self._blocks[: len(chosen)] = spans[chosen], self._blocks[chosen]
        self._replay = self._replay or Program([call for calls in self._replays.values() for call in calls])
        return self._replay

    def mix(
        self, layer: GatedDelta, weights: Mapping[str, np.ndarray], projected: np.ndarray, out: np.ndarray
    ) -> Iterator[Call]:
        """Yield the kernels that take every token through the layer's state, and write what it reads to `out`."""
        shape, size = layer.shape, layer.projection.outputs
        state = {
            "sequences": self._sequences,
            "all_spans": self._spans,
            "blocks": self._blocks,
            "pages": self._pool.pages,
            "first_page": np.array([layer.layer * self._layout.state_pages], np.int32),
            "mixed": self._buffers.get("convolved", np.float32, layer.key_heads * shape.channels),
            "gates": self._buffers.get("decay and beta", np.float32, 2 * layer.value_heads),
            "shape": shape,
        }
        taps = weights[layer.conv.name].reshape(-1, shape.conv_size)[layer.conv_order()].transpose(0, 2, 1).copy()
        rates = np.exp(weights[layer.log_rate.name].astype(np.float64))
        decays = np.stack([rates, weights[layer.decay_bias.name]], axis=1).astype(np.float32)

        def kernels(source: np.ndarray) -> list[Call]:
            return [
                Call(
                    convolve, self._isa, **state, projected=source, weights=taps, decays=decays, columns=layer.columns
                ),
                Call(delta_rule, self._isa, **state, out=out),
            ]

        aside = self._buffers.get(f"tentative {layer.layer}", np.float32, size)
        self._replays.setdefault(layer.layer, kernels(aside))
        rows, picks = self._tentative_count, self._tentative_rows
        yield Call(copy_rows, self._isa, rows=rows, picks=picks, source=projected, out=aside, size=size)
        yield from kernels(projected)
