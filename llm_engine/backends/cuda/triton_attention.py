"""The `triton` backend runs our own paged attention kernels, which need no build beside a CUDA install of torch."""

import torch
from torch import Tensor

from llm_engine.backends.cuda.kernels.attention import paged_attention, span_tokens
from llm_engine.backends.cuda.step_buffer import StepBuffer, StepInputs
from llm_engine.backends.torch.attention.base import AttentionBackend
from llm_engine.backends.torch.pool import TorchPool
from llm_engine.config import EngineConfig
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.batch import Batch


class TritonAttention(AttentionBackend):
    """It reads pages of any size, so it can also work on the pool `kv` of another backend."""

    kv: TorchPool
    inputs: StepInputs  # of the step that began last

    def __init__(self, config: EngineConfig, heads: int, cores: CoreShare, kv: TorchPool | None = None) -> None:
        self.kv = kv or TorchPool(config)
        self._layout = layout = config.layout
        longest_span = span_tokens(heads // layout.kv_heads, layout.page.head_dim, getattr(torch, layout.dtype))
        self.buffer = StepBuffer(config, longest_span)

    def begin(self, batch: Batch, padding: int = 0) -> None:
        self.buffer.load(batch, padding)
        self.inputs = self.buffer.inputs()

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None) -> Tensor:
        group, place = self._layout.layer_places[layer]
        self.kv.store(place, self.inputs.slots[group], k, v)
        return self.attend_stored(layer, q.contiguous(), scale, cap)

    def attend_stored(self, layer: int, q: Tensor, scale: float, cap: float | None) -> Tensor:
        """Attend with queries whose keys and values are in the pool already."""
        group, place = self._layout.layer_places[layer]
        keys, values = self.kv.layer_blocks(place)
        return paged_attention(q, keys, values, self.inputs.work, group, self._layout.groups[group].window, scale, cap)
