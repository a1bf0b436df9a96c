"""The `cpu` backend lends the tuned path's attention kernels and KV pool to models that otherwise run in torch."""

import numpy as np
import torch

from llm_engine.backends.cpu.host import instructions_for
from llm_engine.backends.cpu.memory import zeros
from llm_engine.backends.cpu.step import InputBatch
from llm_engine.backends.cpu.threads import Program, ThreadTeam
from llm_engine.backends.torch.attention.base import AttentionBackend
from llm_engine.config import EngineConfig
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.batch import Batch


class CpuAttention(AttentionBackend):
    """It copies each layer's queries, keys and values into the arrays of the compiled kernels."""

    def __init__(self, config: EngineConfig, heads: int, cores: CoreShare) -> None:
        isa, layout = instructions_for(config.arithmetic), config.layout
        self._step = InputBatch(isa, config, heads)
        self.kv = self._step.kv
        self._qkv = zeros(np.float32, config.token_budget, (heads + 2 * layout.kv_heads) * layout.page.head_dim)
        self._out = zeros(np.float32, config.token_budget, heads * layout.page.head_dim)
        self._programs: dict[tuple[int, float, float | None], Program] = {}
        self._team = ThreadTeam(isa, cores)

    def begin(self, batch: Batch) -> None:
        self._step.load(batch)
        self._step.plan()

    def attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, cap: float | None
    ) -> torch.Tensor:
        step, key, tokens = self._step, (layer, scale, cap), len(q)
        if key not in self._programs:
            attend = step.attend(layer, step.every, out=self._out, scale=float(scale), cap=cap and float(cap))
            self._programs[key] = Program([step.store(layer, qkv=self._qkv), *attend])
        torch.from_numpy(self._qkv[:tokens]).copy_(torch.cat([q, k, v], dim=1).flatten(1))
        self._team.run(self._programs[key])
        return torch.from_numpy(self._out[:tokens]).view(q.shape).to(q.dtype, copy=True)

    def close(self) -> None:
        self._team.close()
