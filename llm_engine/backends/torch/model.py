"""The models that run on torch share this base class."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm_engine.backends.torch.attention.base import AttentionBackend, open_attention
from llm_engine.backends.torch.shared_weights import WeightStore
from llm_engine.config import EngineConfig
from llm_engine.parallel.cores import CoreShare
from llm_engine.sampling.device_check import choose_sampler
from llm_engine.sampling.sampler import LogitTask
from llm_engine.sampling.selection import Floats
from llm_engine.spec.batch import Batch, KVPool
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Token


class TorchModel(ABC):
    def __init__(self, config: EngineConfig, heads: int, cores: CoreShare) -> None:
        self.progress = 0
        self._device = torch.device(config.device)
        self._cores = cores
        self._weights = WeightStore()  # A model that loads into shared memory replaces this.
        self._sample = choose_sampler(self._device)
        self._attention: AttentionBackend = open_attention(config, heads, cores)

    @property
    def kv(self) -> KVPool:
        return self._attention.kv

    @torch.inference_mode()
    def step(self, batch: Batch, tasks: Sequence[LogitTask]) -> list[Token | RequestError]:
        results = self._sample(self.device_logits(batch), tasks)
        if not tasks:
            self._wait_for_device()  # No copy has waited for the step, whose KV may be read next.
        return results

    def forward(self, batch: Batch) -> Floats:
        """Write the batch's KV, and return its logits, [rows, vocab_size], in host memory."""
        logits = self.device_logits(batch).cpu()
        self._wait_for_device()  # The KV is read next on another stream, and copying no logits waits for nothing.
        return logits.numpy()

    @torch.inference_mode()
    def device_logits(self, batch: Batch) -> Tensor:
        """Queue the step on the current stream, and return float32 [rows, vocab_size], which the next step may reuse.

        This does not wait for the device. The caller must, before the step's KV is read on another stream.
        """
        self._take_core_share()
        self._attention.begin(batch)
        token_ids, positions, rows = (
            torch.from_numpy(array.astype(np.int64)).to(self._device)
            for array in (batch.token_ids, batch.positions, batch.logit_rows)
        )
        return self._logits(token_ids, positions, rows).float()

    def close(self) -> None:
        self._attention.close()
        self._weights.close()

    @abstractmethod
    def _logits(self, token_ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        """[rows, vocab_size], calling `_attend` once for each layer."""

    def _attend(self, *arguments: Any) -> Tensor:
        """Attend for one layer. Only the reference backend takes sinks, and the planner chooses no other for them."""
        self.progress += 1
        self._take_core_share()
        return self._attention.attend(*arguments)

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def _take_core_share(self) -> None:
        if (threads := self._cores.share()) != torch.get_num_threads():
            torch.set_num_threads(threads)
