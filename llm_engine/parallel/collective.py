"""The ranks of a tensor-parallel worker sum their partial results here, with gloo on a CPU and NCCL on GPUs."""

import os
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from llm_engine.config import EngineConfig

LOOPBACK = "127.0.0.1"
TIMEOUT = timedelta(minutes=30)  # a last resort: a silent rank and a stalled step are noticed far sooner


class Collective:
    """One rank's end of a process group. It avoids torch's global group, so a process may hold several."""

    def __init__(self, config: EngineConfig) -> None:
        self._shard, self._device = config.shard, config.device
        self._group: Any = None

    def join(self, rendezvous: str) -> None:
        """Wait until every rank has joined. They share a host, so they meet in a file and talk on loopback."""
        rank, degree = self._shard.rank, self._shard.degree
        store = distributed.FileStore(rendezvous, degree)
        if self._device == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            self._group = distributed.ProcessGroupNCCL(store, rank, degree, distributed.ProcessGroupNCCL.Options())
        else:
            # Left to itself, gloo listens on whatever address the host's name has.
            gloo: Any = distributed.ProcessGroupGloo
            options = gloo._Options()
            options._devices, options._timeout, options._threads = [gloo.create_device(LOOPBACK)], TIMEOUT, 1
            self._group = gloo(store, rank, degree, options)
        self.all_reduce(torch.zeros(1, device=self._device))  # NCCL connects on first use

    def all_reduce(self, partial: np.ndarray | Tensor) -> None:
        """Replace `partial` by its sum over all the ranks."""
        if self._device == "cuda":
            self._group.allreduce([partial]).wait()
            return
        # Gloo's own sum adds in an order that depends on a value's place in the batch. Adding in the order of
        # the ranks gives a token the same bits in any batch.
        own = np.asarray(partial)
        parts = np.empty((self._shard.degree, *own.shape), own.dtype)
        outputs = [torch.from_numpy(part) for part in parts]
        self._group.allgather([outputs], [torch.from_numpy(np.ascontiguousarray(own))]).wait()
        np.add(parts[0], parts[1], out=own)
        for part in parts[2:]:
            own += part

    def close(self) -> None:
        self._group = None
