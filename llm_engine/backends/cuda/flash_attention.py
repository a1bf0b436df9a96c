"""The `flash` backend computes attention on CUDA, through flash-attn's paged variable-length call."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llm_engine.backends.torch.attention.paging import contexts, new_slots
from llm_engine.backends.torch.pool import TorchPool
from llm_engine.cache.layout import NULL_BLOCK
from llm_engine.config import EngineConfig
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.batch import Batch
from llm_engine.spec.errors import StartError


class _Step(NamedTuple):
    """Flash-attn's arguments for one layer group in one step."""

    new_slots: Tensor  # [tokens]
    query_starts: Tensor  # [sequences + 1]
    key_starts: Tensor  # [sequences + 1]
    most_queries: int
    most_keys: int
    block_table: Tensor  # [sequences, blocks]


class FlashAttention:
    """An `Attention` that gives flash-attn the blocks of a `TorchPool`, which it reads in place."""

    def __init__(self, config: EngineConfig, heads: int, cores: CoreShare) -> None:
        try:
            from flash_attn import flash_attn_varlen_func
        except ImportError as error:
            raise StartError(
                f"flash-attn does not load ({error}); build it for this torch, or pass --attention-backend triton"
            ) from error
        self.kv = TorchPool(config)
        self._flash = flash_attn_varlen_func
        self._layout = config.layout
        self._steps: list[_Step] = []

    def begin(self, batch: Batch) -> None:
        self._steps = [self._step(batch, group) for group in range(len(self._layout.groups))]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None) -> Tensor:
        group, place = self._layout.layer_places[layer]
        self.kv.store(place, self._steps[group].new_slots, k, v)
        return self.attend_stored(layer, q, scale, cap)

    def attend_stored(self, layer: int, q: Tensor, scale: float, cap: float | None) -> Tensor:
        """Attend with queries whose keys and values are in the pool already."""
        group, place = self._layout.layer_places[layer]
        step, window = self._steps[group], self._layout.groups[group].window
        keys, values = self.kv.layer_blocks(place)
        return self._flash(
            q,
            keys,
            values,
            cu_seqlens_q=step.query_starts,
            cu_seqlens_k=step.key_starts,
            max_seqlen_q=step.most_queries,
            max_seqlen_k=step.most_keys,
            softmax_scale=scale,
            causal=True,
            window_size=(-1, -1) if window is None else (window - 1, 0),  # ours counts the token itself
            softcap=cap or 0.0,
            block_table=step.block_table,
        )

    def close(self) -> None:
        """There is nothing to stop."""

    def _step(self, batch: Batch, group: int) -> _Step:
        # flash-attn aligns its mask with a sequence's end, so blocks before the window can simply be left out.
        size, seen = self._layout.block_size, contexts(batch, group, self._layout)
        lengths = [context.end - context.start // size * size for context in seen]
        table = np.full((len(seen), self._layout.blocks_for(max(lengths))), NULL_BLOCK)
        for row, context in zip(table, seen, strict=True):
            row[: len(context.blocks)] = context.blocks
        device = self.kv.device
        return _Step(
            new_slots=torch.tensor(new_slots(batch, group, size), device=device),
            query_starts=torch.tensor(batch.query_starts, dtype=torch.int32, device=device),
            key_starts=torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device),
            most_queries=int(np.diff(batch.query_starts).max()),
            most_keys=max(lengths),
            block_table=torch.tensor(table, dtype=torch.int32, device=device),
        )
