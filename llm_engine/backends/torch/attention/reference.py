"""The `reference` backend computes attention in plain torch, on any device. It is slow, and easy to check."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llm_engine.backends.torch.attention.base import AttentionBackend
from llm_engine.backends.torch.attention.paging import Context, contexts, new_slots
from llm_engine.backends.torch.pool import TorchPool
from llm_engine.config import EngineConfig
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.batch import Batch, Ints

_MAX_SCORES = 2**25  # held at once, so that a long prompt's attention takes bounded memory


class _Span(NamedTuple):
    """A span is one sequence's queries, and the slots and positions of the keys that they see."""

    queries: slice
    slots: Tensor  # [keys]
    positions: Tensor  # [keys]; the last of them are the queries' own
    last_seen: Tensor  # [queries]: the last position that each sees


class ReferenceAttention(AttentionBackend):
    """It gathers each sequence's keys and values from the pool, and attends in float32."""

    kv: TorchPool

    def __init__(self, config: EngineConfig, heads: int, cores: CoreShare, kv: TorchPool | None = None) -> None:
        self.kv = kv or TorchPool(config)
        self._layout, self._vision = config.layout, config.vision
        self._new_slots: list[Tensor] = []  # for each group
        self._spans: list[list[_Span]] = []  # for each group and sequence

    def begin(self, batch: Batch) -> None:
        layout, groups = self._layout, range(len(self._layout.groups))
        self._new_slots = [torch.from_numpy(new_slots(batch, g, layout.block_size)).to(self.kv.device) for g in groups]
        self._spans = []
        for group in groups:
            last_seen = batch.positions
            if batch.images and self._vision and self._vision.is_bidirectional(layout.groups[group].window):
                last_seen = batch.images.last_seen
            self._spans.append([self._span(context, last_seen) for context in contexts(batch, group, layout)])

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        scale: float,
        cap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`sinks`, [heads], gives each softmax one more score, with no value to go with it."""
        group, place = self._layout.layer_places[layer]
        window = self._layout.groups[group].window
        if k is not None and v is not None:  # Without them, the queries attend to what the layer has already stored.
            self.kv.store(place, self._new_slots[group], k, v, group)
        outputs = []
        for span in self._spans[group]:
            keys, values = self.kv.gather(place, span.slots, group)
            queries = q[span.queries].float().unflatten(1, (keys.shape[1], -1))
            rows = max(1, _MAX_SCORES // (len(keys) * q.shape[1]))
            by_query = queries, span.positions[-len(queries) :], span.last_seen
            for some, positions, last_seen in zip(*(each.split(rows) for each in by_query), strict=True):
                scores = torch.einsum("qhgd,khd->hgqk", some, keys) * scale
                if cap is not None:
                    scores = (scores / cap).tanh() * cap
                hidden = span.positions > last_seen[:, None]
                if window is not None:
                    hidden |= positions[:, None] - span.positions >= window
                probabilities = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
                if sinks is not None:
                    probabilities *= (
                        scores.logsumexp(-1, keepdim=True) - sinks.view(*scores.shape[:2], 1, 1)
                    ).sigmoid()
                outputs.append(torch.einsum("hgqk,khd->qhgd", probabilities, values).flatten(1, 2))
        return torch.cat(outputs).to(q.dtype)

    def _span(self, context: Context, last_seen: Ints) -> _Span:
        size = self._layout.block_size
        positions = np.arange(context.start, context.end)
        slots = context.blocks[positions // size - context.start // size].astype(np.int64) * size + positions % size
        arrays = torch.from_numpy(np.concatenate([slots, positions, last_seen[context.queries]])).to(self.kv.device)
        return _Span(context.queries, *arrays.tensor_split([len(slots), 2 * len(slots)]))
