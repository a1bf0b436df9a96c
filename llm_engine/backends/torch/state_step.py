"""A step's recurrent states in torch, for any recurrent layer."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llm_engine.backends.torch.state import StateTensors, TorchState
from llm_engine.spec.batch import Batch, Ints, States

Recurrence = Callable[[StateTensors, Tensor, int], tuple[Tensor, StateTensors]]
"""It takes states, projections [sequences, tokens, columns], and how many of those tokens the states keep.

It returns each token's result, [sequences, tokens, ...], and the states after the kept tokens.
"""


class _Spans(NamedTuple):
    """Sequences that have equally many rows, of which their states keep equally many. They run together."""

    rows: Tensor  # [sequences, tokens]
    kept: int
    blocks: Tensor  # [sequences, state blocks]
    resumes: Tensor  # [sequences]: whether there is a state to start from


class TorchStates:
    """Takes a step's tokens through the recurrent states, and holds the tentative ones until `accept`."""

    def __init__(self, pool: TorchState, state_blocks: int, device: torch.device) -> None:
        self._pool, self._state_blocks, self._device = pool, state_blocks, device
        self._held: list[tuple[int, Tensor, Recurrence]] = []  # each layer's projections of the tentative tokens

    def begin(self, batch: Batch) -> None:
        starts, lengths = batch.query_starts[:-1], np.diff(batch.query_starts)
        self._states = batch.states or States.null(len(starts), self._state_blocks)
        kept = lengths - self._states.tentative
        resumes = batch.positions[starts] > 0
        self._spans = self._group(starts, lengths, kept, resumes)
        self._resumes_after = resumes | (kept > 0)
        self._held = []
        is_tentative = np.arange(len(batch.positions)) >= np.repeat(starts + kept, lengths)
        self._tentative_rows = self._tensor(np.flatnonzero(is_tentative))

    def advance(self, layer: int, projected: Tensor, recurrence: Recurrence) -> Tensor:
        """Take `projected`, [tokens, columns], through a layer's states, and return each token's result."""
        self._held.append((layer, projected[self._tentative_rows], recurrence))
        results = [self._run(layer, spans, projected, recurrence).flatten(0, 1) for spans in self._spans]
        rows = torch.cat([spans.rows.flatten() for spans in self._spans])
        return torch.cat(results)[rows.argsort()]

    def accept(self, counts: Ints) -> None:
        tentative = self._states.tentative
        for spans in self._group(np.cumsum(tentative) - tentative, counts, counts, self._resumes_after):
            for layer, projected, recurrence in self._held:
                self._run(layer, spans, projected, recurrence)

    def _run(self, layer: int, spans: _Spans, projected: Tensor, recurrence: Recurrence) -> Tensor:
        before = self._pool.load(spans.blocks, layer, spans.resumes)
        results, after = recurrence(before, projected[spans.rows], spans.kept)
        if spans.kept:
            self._pool.store(spans.blocks, layer, after)
        return results

    def _group(self, starts: np.ndarray, lengths: np.ndarray, kept: np.ndarray, resumes: np.ndarray) -> list[_Spans]:
        alike = defaultdict(list)
        for sequence in np.flatnonzero(lengths):
            alike[int(lengths[sequence]), int(kept[sequence])].append(sequence)
        groups = []
        for (length, count), own in alike.items():
            rows = self._tensor(starts[own, None] + np.arange(length))
            groups.append(_Spans(rows, count, self._tensor(self._states.blocks[own]), self._tensor(resumes[own]) > 0))
        return groups

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self._device)
