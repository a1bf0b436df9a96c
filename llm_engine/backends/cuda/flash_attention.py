"""The `flash` backend computes attention on CUDA, through flash-attn's paged variable-length call."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm_engine.backends.torch.attention.base import AttentionBackend
from llm_engine.backends.torch.attention.paging import contexts, new_slots
from llm_engine.backends.torch.pool import TorchPool
from llm_engine.cache.layout import NULL_BLOCK
from llm_engine.config import EngineConfig
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.batch import Batch
from llm_engine.spec.errors import StartError


class FlashAttention(AttentionBackend):
    """It gives flash-attn the blocks of a `TorchPool`, which it reads in place."""

    kv: TorchPool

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
        self._new_slots: list[Tensor] = []  # for each layer group
        self._arguments: list[dict[str, Any]] = []  # likewise

    def begin(self, batch: Batch) -> None:
        size, groups = self._layout.block_size, range(len(self._layout.groups))
        self._new_slots = [torch.tensor(new_slots(batch, group, size), device=self.kv.device) for group in groups]
        self._arguments = [self._group_arguments(batch, group) for group in groups]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None) -> Tensor:
        group, place = self._layout.layer_places[layer]
        self.kv.store(place, self._new_slots[group], k, v)
        return self.attend_stored(layer, q, scale, cap)

    def attend_stored(self, layer: int, q: Tensor, scale: float, cap: float | None) -> Tensor:
        """Attend with queries whose keys and values are in the pool already."""
        group, place = self._layout.layer_places[layer]
        keys, values = self.kv.layer_blocks(place)
        return self._flash(q, keys, values, softmax_scale=scale, softcap=cap or 0.0, **self._arguments[group])

    def _group_arguments(self, batch: Batch, group: int) -> dict[str, Any]:
        """Return the arguments of flash-attn that all the layers of a group share in this step."""
        # flash-attn aligns its mask with a sequence's end, so blocks before the window can simply be left out.
        size, seen = self._layout.block_size, contexts(batch, group, self._layout)
        lengths = [context.end - context.start // size * size for context in seen]
        table = np.full((len(seen), self._layout.blocks_for(max(lengths))), NULL_BLOCK)
        for row, context in zip(table, seen, strict=True):
            row[: len(context.blocks)] = context.blocks
        window = self._layout.groups[group].window
        as_ints = partial(torch.tensor, dtype=torch.int32, device=self.kv.device)
        return {
            "cu_seqlens_q": as_ints(batch.query_starts),
            "cu_seqlens_k": as_ints(np.cumsum([0, *lengths])),
            "max_seqlen_q": int(np.diff(batch.query_starts).max()),
            "max_seqlen_k": max(lengths),
            "causal": True,
            "window_size": (-1, -1) if window is None else (window - 1, 0),  # ours counts the token itself
            "block_table": as_ints(table),
        }
