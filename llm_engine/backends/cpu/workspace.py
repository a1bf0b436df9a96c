"""The arrays that the kernels of the tuned CPU path are bound to."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import NUMPY_TYPES
from llm_engine.backends.cpu.codegen.jit import Call, Kernel
from llm_engine.backends.cpu.host import instructions_for
from llm_engine.backends.cpu.memory import Buffers, zeros
from llm_engine.backends.cpu.norm import add_norm
from llm_engine.backends.cpu.packing import packed_weights
from llm_engine.backends.cpu.products.linear_layers import LinearLayers
from llm_engine.backends.cpu.state_step import StateBatch
from llm_engine.backends.cpu.step import InputBatch, Rows
from llm_engine.config import EngineConfig
from llm_engine.layers.parts import Norm


class PartialSum(NamedTuple):
    """Among kernels, this marks where the first `rows` of `values` are replaced by their sum over the ranks."""

    rows: np.ndarray  # their count
    values: np.ndarray


Kernels = Iterator[Call | PartialSum]


class Workspace:
    """An operation's kernels read `normed`, write `delta`, and take what else they need from `buffers`."""

    def __init__(self, config: EngineConfig) -> None:
        self.decoder = decoder = config.graph
        self.isa = isa = instructions_for(config.arithmetic)
        self.weights = packed_weights(isa, config)
        self.step = InputBatch(isa, config, decoder.query_heads)
        self.operand = NUMPY_TYPES[isa.operand_dtype]  # the type of a linear layer's input
        self.buffers = Buffers(config.token_budget, isa.panel)
        self._formats = config.weight_formats
        self.linears = LinearLayers(isa, self.weights, self._formats, self.buffers)
        self.residual = self.buffers.get("residual", np.float32, decoder.hidden_size)
        self.delta = self.buffers.get("delta", np.float32, decoder.hidden_size)
        self.normed = self.buffers.get("normed", self.operand, decoder.hidden_size)
        self.angles = [zeros(np.float32, config.token_budget, 2, len(r.inverse_frequencies)) for r in decoder.rotaries]
        state = self.step.kv.state
        self.states = StateBatch(isa, config, state, self.buffers) if state else None
        self._derived: list[tuple[np.ndarray, Callable[[], np.ndarray]]] = []

    def vector(self, norm: Norm | None) -> np.ndarray | None:
        """Return the values of a norm or a parameter that a layer may have."""
        return self.weights[norm.name] if norm else None

    def derive(self, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return an array that is computed from the weights, and is kept up to date with them.

        `compute` must not refer to the workspace, which would then outlive its model until a garbage collection.
        """
        self._derived.append((array := compute(), compute))
        return array

    def refresh_derived(self) -> None:
        for array, compute in self._derived:
            array[...] = compute()

    def unbind(self) -> None:
        """Forget what the kernels that were bound so far have left here."""
        self._derived.clear()
        self.linears = LinearLayers(self.isa, self.weights, self._formats, self.buffers)
        if self.states:
            self.states.unbind()

    def call(self, kernel: Kernel, rows: Rows, **arguments: object) -> Call:
        """Bind a kernel that takes a count of `rows`."""
        return Call(kernel, self.isa, rows=rows.count, **arguments)

    def add_norm(
        self, rows: Rows, stream: np.ndarray, out: np.ndarray, weight: np.ndarray | None = None, **addition: object
    ) -> Call:
        """Return the kernel that writes `rows` of `stream` to `out`. Only the residual stream has every token's row."""
        return self.call(
            add_norm,
            rows,
            row_indices=rows.indices if stream is self.residual else None,
            residual=stream,
            weight=weight,
            out=out,
            size=self.decoder.hidden_size,
            eps=self.decoder.norm_eps,
            **addition,
        )
