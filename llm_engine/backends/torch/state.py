"""Recurrent state in torch, for any recurrent layer: where it lies in the pool, and how a step advances it."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.cache.layout import KVLayout
from llm_engine.spec.batch import Batch, Ints, States

StateTensors = dict[str, Tensor]
"""One layer's states, by the names in its cache spec. Each is [sequences, KV heads, then its shape there]."""

Recurrence = Callable[[StateTensors, Tensor, int], tuple[Tensor, StateTensors]]
"""It takes states, projections [sequences, tokens, columns], and how many of those tokens the states keep.

It returns each token's result, [sequences, tokens, ...], and the states after the kept tokens.
"""


class StatePages:
    """`load` and `store` work on one layer of several states, and `read` and `write` on all the layers of one."""

    def __init__(self, layout: KVLayout, pool: Tensor) -> None:
        """`pool` is [layers of a group, 2, blocks, block_size, kv_heads, row_size]."""
        self._layout = layout
        self._pages = pool.view(torch.float32).permute(2, 0, 4, 1, 3, 5)  # [blocks, layers, heads, then a page]

    def load(self, blocks: Tensor, layer: int, resumes: Tensor) -> StateTensors:
        """Return a copy of the states, with zeros for each sequence that does not resume."""
        tensors = self._layout.state[layer].tensors
        floats = torch.where(resumes[:, None, None], self._load_floats(blocks, layer, slice(None)), 0.0)
        parts = floats.split([tensor.size for tensor in tensors], dim=2)
        return {tensor.name: part.unflatten(2, tensor.shape) for tensor, part in zip(tensors, parts, strict=True)}

    def store(self, blocks: Tensor, layer: int, state: StateTensors) -> None:
        spec = self._layout.state[layer]
        parts = [state[tensor.name].reshape(len(blocks), spec.kv_heads, -1) for tensor in spec.tensors]
        self._store_floats(blocks, layer, slice(None), torch.cat(parts, dim=2))

    def read(self, blocks: Tensor, heads: range, out: memoryview) -> bool:
        """Copy a state into the payload of a chunk, and say whether every value is finite."""
        own = slice(heads.start, heads.stop)
        floats = torch.cat([self._load_floats(blocks[None], layer, own) for layer in self._layout.state], dim=2)
        np.frombuffer(out, np.float32)[:] = floats.cpu().numpy().ravel()
        return bool(floats.isfinite().all())

    def write(self, blocks: Tensor, heads: range, data: memoryview) -> None:
        floats = torch.tensor(np.frombuffer(data, np.float32), device=blocks.device).view(1, len(heads), -1)
        parts = floats.split([spec.head_floats for spec in self._layout.state.values()], dim=2)
        for layer, part in zip(self._layout.state, parts, strict=True):
            self._store_floats(blocks[None], layer, slice(heads.start, heads.stop), part)

    def _load_floats(self, blocks: Tensor, layer: int, heads: slice) -> Tensor:
        """Return [sequences, heads, the layer's floats]."""
        pages = self._pages[:, :, heads][self._places(blocks, layer)]
        return pages.transpose(1, 2).flatten(2)[..., : self._layout.state[layer].head_floats]

    def _store_floats(self, blocks: Tensor, layer: int, heads: slice, floats: Tensor) -> None:
        shape = torch.Size((len(self._layout.state_pages[layer]), *self._pages.shape[3:]))
        padded = functional.pad(floats, (0, shape.numel() - floats.shape[2]))
        self._pages[:, :, heads][self._places(blocks, layer)] = padded.unflatten(2, shape).transpose(1, 2)

    def _places(self, blocks: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """Return the block of each of the layer's pages, [sequences, pages], and its place in that block, [pages]."""
        own, per_block = self._layout.state_pages[layer], self._layout.group_size
        pages = torch.arange(own.start, own.stop, device=blocks.device)
        return blocks[:, pages // per_block], pages % per_block


class _Spans(NamedTuple):
    """Sequences that have equally many rows, of which their states keep equally many. They run together."""

    rows: Tensor  # [sequences, tokens]
    kept: int
    blocks: Tensor  # [sequences, state blocks]
    resumes: Tensor  # [sequences]: whether there is a state to start from


class StepStates:
    """Takes a step's tokens through the recurrent states, and holds the tentative ones until `accept`."""

    def __init__(self, pool: StatePages, state_blocks: int, device: torch.device) -> None:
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
