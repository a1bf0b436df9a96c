"""These linear layers add each token's LoRA adapter. A model binds them when its first step with an adapter comes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import NUMPY_TYPES
from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import Buffers, zeros
from llm_engine.backends.cpu.products.linear_layers import LinearLayers
from llm_engine.backends.cpu.products.lora import ENTRY_WORDS, TILE_WORDS, shrink, shrink_in_order
from llm_engine.backends.cpu.products.lora_packing import PackedAdapter, adaptable_runs
from llm_engine.backends.cpu.rows import scatter_rows
from llm_engine.backends.cpu.step import InputBatch
from llm_engine.checkpoint.lora.content import MAX_RANK, OPEN_ADAPTERS
from llm_engine.config import EngineConfig
from llm_engine.layers.parts import Linear
from llm_engine.spec.batch import Batch
from llm_engine.spec.formats import WeightFormat


class _RowsByAdapter:
    """These arrays say which adapter each row of a product has, and group the rows into `shrink`'s tiles."""

    def __init__(self, budget: int, max_rows: int) -> None:
        self.tile_count, self.tiles = zeros(np.int32, 1), zeros(np.int32, budget, TILE_WORDS)
        self.slots, self.order = zeros(np.int32, 2, budget)
        self._max_rows = max_rows

    def load(self, slots: np.ndarray) -> None:
        self.slots[: len(slots)], self.order[: len(slots)] = slots, slots.argsort(kind="stable")
        start, *sizes = np.bincount(slots, minlength=1).tolist()
        tiles = []
        for slot, size in enumerate(sizes, 1):
            parts = -(-size // self._max_rows)
            for part in range(parts):
                first, end = size * part // parts, size * (part + 1) // parts
                tiles.append((slot, start + first, end - first))
            start += size
        self.tile_count[0] = len(tiles)
        if tiles:
            self.tiles[: len(tiles)] = tiles


class LoraLinearLayers(LinearLayers):
    """Adapters are held in the engine's dtype. Each one that a step uses has a slot in that step."""

    def __init__(
        self,
        isa: Instructions,
        packed: Mapping[str, np.ndarray],
        config: EngineConfig,
        buffers: Buffers,
        step: InputBatch,
    ) -> None:
        super().__init__(isa, packed, config.weight_formats, buffers)
        runs, self._dtype, self._step = adaptable_runs(config), config.layout.dtype, step
        self._places = {run: place for place, run in enumerate(runs)}
        self._map = partial(PackedAdapter, isa, runs, self._dtype)
        self._mapped: dict[str, PackedAdapter] = {}  # the least recently used first
        self._entries = zeros(np.int64, config.max_num_seqs + 1, len(runs), ENTRY_WORDS)
        self._in_slots: dict[str, PackedAdapter] = {}  # from slot 1 on; it keeps their arrays mapped
        self._every, self._wanted = (_RowsByAdapter(config.token_budget, isa.tile.rows) for _ in range(2))
        self._layout: object = None  # that of the last batch
        self._most_ranks = max(len(run.parts) for run in runs) * MAX_RANK
        self._expert_slots: np.ndarray | None = None  # in the layers of experts: the slot of each of their rows

    def adapter(self, adapter_id: str) -> PackedAdapter:
        """Map an adapter, which is packed first if no process of this host has done that."""
        adapter = self._mapped.pop(adapter_id) if adapter_id in self._mapped else self._map(adapter_id)
        self._mapped[adapter_id] = adapter
        if len(self._mapped) > OPEN_ADAPTERS:
            del self._mapped[next(iter(self._mapped))]
        return adapter

    def drop(self, adapter_ids: Collection[str]) -> None:
        """Unmap these adapters. The next batch fills its slots anew."""
        self._in_slots, self._layout = {}, None
        for adapter_id in adapter_ids:
            self._mapped.pop(adapter_id, None)

    def load(self, batch: Batch) -> None:
        """Take the adapters of a batch that has some."""
        layout = batch.adapters, batch.query_starts.tobytes(), batch.logit_rows.tobytes()
        if layout == self._layout:
            return  # Most decode steps repeat the one before.
        self._layout = layout
        used = sorted(set(batch.adapters) - {""})
        if used != list(self._in_slots):
            self._fill_slots(used)
        slot_of = {adapter_id: slot for slot, adapter_id in enumerate(["", *used])}
        slots = np.repeat([slot_of[each] for each in batch.adapters], np.diff(batch.query_starts))
        self._every.load(slots)
        self._wanted.load(slots[batch.logit_rows])

    def for_experts(self, buffers: Buffers, rows: np.ndarray, places: np.ndarray) -> tuple[LinearLayers, list[Call]]:
        layers, tokens = copy(self), self._rows_of(rows).slots[:, None]
        layers._buffers, layers._expert_slots = buffers, buffers.get("adapter slots", np.int32, 1)
        return layers, [
            Call(scatter_rows, self._isa, rows=rows, slots=places, source=tokens, out=layers._expert_slots, size=1)
        ]

    def _rows_of(self, count: np.ndarray) -> _RowsByAdapter:
        assert count is self._step.every.count or count is self._step.wanted.count, "the rows are the step's tokens"
        return self._every if count is self._step.every.count else self._wanted

    def _fill_slots(self, adapter_ids: Sequence[str]) -> None:
        self._in_slots = {each: self._in_slots.get(each) or self.adapter(each) for each in adapter_ids}
        for slot, adapter in enumerate(self._in_slots.values(), 1):
            self._entries[slot] = adapter.entries

    def _run(
        self, run: Linear, weight_format: WeightFormat | None, source: np.ndarray, rows: np.ndarray, **result: Any
    ) -> Iterator[partial[Call]]:
        *before, product = super()._run(run, weight_format, source, rows, **result)
        yield from before
        if run not in self._places:
            yield product
            return
        low = self._buffers.get("low rank", NUMPY_TYPES[self._isa.operand_dtype], self._most_ranks)
        shared: dict[str, Any] = {"entries": self._entries[:, self._places[run]], "low": low, "dtype": self._dtype}
        bind = partial(Call, isa=self._isa, source=source, inputs=run.inputs, **shared)
        if (slots := self._expert_slots) is not None:
            yield partial(bind, shrink_in_order, rows=rows, slots=slots)
        else:
            own = self._rows_of(rows)
            yield partial(bind, shrink, tile_count=own.tile_count, tiles=own.tiles, order=own.order)
            slots = own.slots
        yield partial(product, slots=slots, **shared)
