"""On torch, each LoRA adapter of a step is two small products over its own tokens, for each matrix that it changes."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.checkpoint.lora.content import adaptable_linears, open_adapter
from llm_engine.config import EngineConfig
from llm_engine.layers.parts import Matrix
from llm_engine.spec.batch import Batch

IDLE_BYTES = 512 << 20
"""Adapters that the present step does not use stay on the device up to this size, the most recently used first."""


class _LoadedAdapter(NamedTuple):
    """One tensor-parallel rank's part of an adapter, on the device."""

    factors: dict[Matrix, tuple[Tensor, Tensor]]  # [rank, inputs] and [outputs, rank]
    size_bytes: int


class TorchAdapters:
    """Loads adapters onto the device as steps need them, and applies those of the present step."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._device, self._dtype = torch.device(config.device), getattr(torch, config.weight_dtype)
        self._loaded: dict[str, _LoadedAdapter] = {}  # the least recently used first
        self.active: list[tuple[_LoadedAdapter, Tensor]] = []  # each with its tokens
        self._gathered: Tensor | None = None

    def begin(self, batch: Batch) -> None:
        """Find the tokens of each of the batch's adapters."""
        self.active = []
        if not batch.adapters:
            return
        of_tokens = np.repeat(batch.adapters, np.diff(batch.query_starts))
        used = sorted(set(batch.adapters) - {""})
        self._evict_all_but(used)
        for adapter_id in used:
            adapter = self._loaded.pop(adapter_id) if adapter_id in self._loaded else self._load(adapter_id)
            self._loaded[adapter_id] = adapter
            self.active.append((adapter, torch.from_numpy(np.flatnonzero(of_tokens == adapter_id)).to(self._device)))

    def drop(self, adapter_ids: Collection[str]) -> None:
        """Take these adapters off the device."""
        open_adapter.cache_clear()
        self.active = []
        for adapter_id in adapter_ids:
            self._loaded.pop(adapter_id, None)

    @contextmanager
    def gathered(self, tokens: Tensor) -> Iterator[None]:
        """Within this scope, the rows of a product are only these of the step's tokens, as for one expert."""
        self._gathered = tokens
        try:
            yield
        finally:
            self._gathered = None

    def add_to(self, product: Tensor, matrix: Matrix, x: Tensor) -> None:
        """Add the adapters to `product`, [tokens, outputs], which is the base matrix applied to `x`."""
        for adapter, tokens in self.active:
            if factors := adapter.factors.get(matrix):
                down, up = factors
                rows = tokens if self._gathered is None else torch.isin(self._gathered, tokens).nonzero()[:, 0]
                update = functional.linear(functional.linear(x[rows].to(self._dtype), down), up)
                product.index_add_(0, rows, update.to(product.dtype))

    def _evict_all_but(self, used: list[str]) -> None:
        idle = [adapter_id for adapter_id in self._loaded if adapter_id not in used]
        while sum(self._loaded[adapter_id].size_bytes for adapter_id in idle) > IDLE_BYTES:
            del self._loaded[idle.pop(0)]

    def _load(self, adapter_id: str) -> _LoadedAdapter:
        updates, factors = open_adapter(adapter_id), {}
        for linear in adaptable_linears(self._config.graph):
            for part in linear.parts:
                if part.name in updates:
                    down, up = updates[part.name].cut(part)
                    factors[part] = self._tensor(down), self._tensor(up)
        return _LoadedAdapter(factors, sum(down.nbytes + up.nbytes for down, up in factors.values()))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.copy()).to(self._device, self._dtype)
