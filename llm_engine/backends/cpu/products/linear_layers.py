"""A linear layer's weights choose its kernels here, so that the decoder need not know their format."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.host import Instructions, memory_streams
from llm_engine.backends.cpu.memory import Buffers, round_up
from llm_engine.backends.cpu.packing import fused_runs
from llm_engine.backends.cpu.products.activations import Rounding, quantize_rows
from llm_engine.backends.cpu.products.dot import dot_for
from llm_engine.backends.cpu.products.linear import apply_gate, embed, linear, panel_outputs
from llm_engine.backends.cpu.products.quantized import quantized_embed, quantized_linear
from llm_engine.layers.parts import Linear
from llm_engine.spec.formats import GROUP, WeightFormat


class LinearLayers:
    """It binds kernels to packed weights. Inputs and outputs come from `buffers`, and `rows` is a count of rows."""

    def __init__(
        self, isa: Instructions, packed: Mapping[str, np.ndarray], formats: Mapping[str, WeightFormat], buffers: Buffers
    ) -> None:
        self._isa, self._packed, self._formats, self._buffers = isa, packed, formats, buffers

    def embed(self, layer: Linear, rows: np.ndarray, token_ids: np.ndarray, scale: float, out: np.ndarray) -> Call:
        """Return the kernel that looks up each token's row of the layer's matrix."""
        arrays = {"rows": rows, "token_ids": token_ids, "panels": self._packed[layer.name], "out": out}
        if weight_format := self._formats.get(layer.name):
            return Call(
                quantized_embed, self._isa, **arrays, weight_format=weight_format, inputs=layer.inputs, scale=scale
            )
        return Call(embed, self._isa, **arrays, scale=scale)

    def for_experts(self, buffers: Buffers, rows: np.ndarray, places: np.ndarray) -> tuple["LinearLayers", list[Call]]:
        """Return the layers for `buffers`, in which each token has these `places`, and the kernels to run first."""
        return LinearLayers(self._isa, self._packed, self._formats, buffers), []

    def multiply(
        self, layer: Linear, rows: np.ndarray, source: np.ndarray, out: np.ndarray, cap: float | None = None
    ) -> Iterator[Call]:
        """Yield the kernels that apply the layer to `source`. `cap` soft-caps the results."""
        return (bind() for bind in self.unbound(layer, rows, source, out, cap))

    def unbound(
        self, layer: Linear, rows: np.ndarray, source: np.ndarray, out: np.ndarray, cap: float | None = None
    ) -> Iterator[partial[Call]]:
        """Yield the same kernels with their arguments, before they are compiled."""
        runs = fused_runs(layer, self._formats)
        gated_apart = layer.gated and len(runs) > 1
        target = self._buffers.get("gate and up", np.float32, 2 * layer.outputs) if gated_apart else out
        start = 0
        for run, weight_format in runs:
            # The last panel of a run may spill into the columns of the next run, which then overwrites them.
            width = round_up(run.outputs, panel_outputs(self._isa, run.activation))
            yield from self._run(run, weight_format, source, rows=rows, out=target[:, start : start + width], cap=cap)
            start += run.outputs
        if gated_apart:
            gate, up, gated = target, target[:, layer.outputs :], out[:, : layer.outputs]
            yield partial(
                Call, apply_gate, isa=self._isa, rows=rows, gate=gate, up=up, out=gated, activation=layer.activation
            )

    def _run(
        self, run: Linear, weight_format: WeightFormat | None, source: np.ndarray, rows: np.ndarray, **result: Any
    ) -> Iterator[partial[Call]]:
        """Yield the kernels of parts that have one format. The last is the product, and takes `result`."""
        product = partial(
            Call,
            isa=self._isa,
            rows=rows,
            panels=self._packed[run.name],
            bias=self._packed.get(f"{run.name}.bias"),
            streams=memory_streams(),
            activation=run.activation,
            **result,
        )
        if weight_format is None:
            yield partial(product, linear, source=source)
            return
        dot = dot_for(self._isa, weight_format)
        rounding = Rounding.of(dot, weight_format, run.inputs)
        quantized: dict[str, Any] = {
            "activations": self._buffers.get("quantised", dot.operand, round_up(run.inputs, GROUP)),
            "summaries": self._buffers.get("summaries", np.float32, rounding.summary_words),
            "rounding": rounding,
        }
        order = self._packed.get(f"{run.name}.order")
        yield partial(Call, quantize_rows, isa=self._isa, rows=rows, source=source, order=order, **quantized)
        yield partial(product, quantized_linear, weight_format=weight_format, **quantized)
