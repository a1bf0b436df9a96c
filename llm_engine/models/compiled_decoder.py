"""Our decoder on the tuned CPU path: a list of kernels, run by one native call for each step."""

from collections.abc import Iterator

import numpy as np

from llm_engine.kernels.codegen.arrays import NUMPY_TYPES
from llm_engine.kernels.codegen.jit import Call
from llm_engine.kernels.host import instructions_for, memory_streams
from llm_engine.kernels.linear import embed, linear
from llm_engine.kernels.memory import matrix, round_up, zeros
from llm_engine.kernels.norm import add_norm
from llm_engine.kernels.packing import packed_weights
from llm_engine.kernels.rotary import find_angles
from llm_engine.kernels.step import Rows, Step
from llm_engine.kernels.threads import Program, Team
from llm_engine.models.base import AllReduce, Batch, Logits
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.config import EngineConfig


def prepare(config: EngineConfig) -> None:
    """Pack the weights and compile the kernels into the disk cache, so that workers need only load them."""
    CompiledDecoder(config, CoreShare(threads=1)).close()


class CompiledDecoder:
    """A `Model`. As one rank of several, it runs the list in segments, and sums over the ranks between them."""

    def __init__(self, config: EngineConfig, cores: CoreShare, all_reduce: AllReduce | None = None) -> None:
        if config.decoder is None:
            raise ValueError(f"{config.model} is not a model that the tuned path can run")
        self._config, self._spec = config, config.decoder
        self._isa = isa = instructions_for(config.arithmetic)
        self._weights = packed_weights(isa, config, self._spec)
        self._step = Step(isa, config, self._spec.heads)
        self.kv = self._step.kv

        def buffer(dtype: np.dtype | type, width: int, multiple: int = isa.panel) -> np.ndarray:
            return matrix(dtype, config.token_budget, round_up(width, multiple))

        spec, layout, operand = self._spec, config.layout, NUMPY_TYPES[isa.operand_dtype]
        self._residual, self._delta = buffer(np.float32, spec.hidden_size), buffer(np.float32, spec.hidden_size)
        self._normed = buffer(operand, spec.hidden_size)
        self._qkv = buffer(np.float32, (spec.heads + 2 * layout.kv_heads) * layout.head_dim)
        self._attended = buffer(operand, spec.heads * layout.head_dim)
        self._gated = buffer(operand, spec.intermediate_size, isa.panel // 2)
        self._angles = zeros(np.float32, len(spec.rotaries), config.token_budget, 2, layout.head_dim // 2)
        self._logits = zeros(np.float32, config.token_budget, round_up(config.vocab_size, isa.panel))
        self._all_reduce = all_reduce
        self._segments: list[tuple[Program, Rows]] = []
        calls: list[Call] = []
        for each in self._kernels():
            if not isinstance(each, Rows):
                calls.append(each)
            elif all_reduce:
                self._segments.append((Program(calls), each))
                calls = []
        self.program = Program(calls)
        self._team = Team(isa, cores)

    @property
    def progress(self) -> int:
        return self._team.progress

    def forward(self, batch: Batch) -> Logits:
        self._step.load(batch)
        if self._all_reduce:
            for segment, rows in self._segments:
                self._team.run(segment)
                # Even with no row wanted the ranks must meet, for the step is over only when all KV is written.
                self._all_reduce(self._delta[: max(1, rows.count[0])])
        self._team.run(self.program)
        return self._logits[: len(batch.logit_rows), : self._config.vocab_size]

    def close(self) -> None:
        self._team.close()

    def _kernels(self) -> Iterator[Call | Rows]:
        """`Rows` stand wherever those rows of the delta hold only this rank's part of a sum."""
        spec, step, weights = self._spec, self._step, self._weights
        yield from self._inputs()
        layers = len(self._config.layout.layer_windows)
        for layer in range(layers):
            yield self._norm(step.every, f"{layer}.attention_norm", f"{layer - 1}.mlp_out_norm" if layer else None)
            yield self._linear(step.every, f"{layer}.qkv", self._normed, self._qkv)
            head_norms = weights.get(f"{layer}.query_norm"), weights.get(f"{layer}.key_norm")
            yield step.store(layer, self._qkv, self._angles[spec.layer_rotaries[layer]], *head_norms, spec.norm_eps)
            # Once the last layer's KV is written, a token matters only if its logits are wanted.
            rows = step.every if layer < layers - 1 else step.wanted
            yield step.attend(layer, rows, self._attended, spec.attention_scale, spec.attention_softcap)
            yield self._linear(rows, f"{layer}.o", self._attended, self._delta)
            yield rows
            yield self._norm(rows, f"{layer}.mlp_norm", f"{layer}.attention_out_norm")
            yield self._linear(rows, f"{layer}.gate_up", self._normed, self._gated, activation=spec.activation)
            yield self._linear(rows, f"{layer}.down", self._gated, self._delta)
            yield rows
        if self._config.shard.rank:
            return  # only rank 0 samples
        yield self._norm(step.wanted, "norm", f"{layers - 1}.mlp_out_norm")
        yield self._linear(step.wanted, "head", self._normed, self._logits, cap=spec.logit_softcap)

    def _inputs(self) -> Iterator[Call]:
        spec, step = self._spec, self._step
        yield step.plan
        yield Call(
            embed,
            self._isa,
            rows=step.every.count,
            token_ids=step.token_ids,
            panels=self._weights["head" if spec.tied_embeddings else "embedding"],
            scale=spec.embedding_scale,
            out=self._residual,
        )
        for rotary, angles in zip(spec.rotaries, self._angles, strict=True):
            yield Call(
                find_angles,
                self._isa,
                rows=step.every.count,
                positions=step.positions,
                frequencies=np.array(rotary.inverse_frequencies, np.float32),
                scale=rotary.scale,
                out=angles,
            )

    def _norm(self, rows: Rows, name: str, delta_norm: str | None) -> Call:
        """`delta_norm` is None where no block came before; else it names a weight that only some families have."""
        return Call(
            add_norm,
            self._isa,
            rows=rows.count,
            picks=rows.picks,
            residual=self._residual,
            delta=self._delta if delta_norm else None,
            delta_weight=self._weights.get(delta_norm) if delta_norm else None,
            weight=self._weights[name],
            out=self._normed,
            size=self._spec.hidden_size,
            eps=self._spec.norm_eps,
        )

    def _linear(self, rows: Rows, name: str, source: np.ndarray, out: np.ndarray, **ending: object) -> Call:
        panels, bias = self._weights[name], self._weights.get(f"{name}.bias")
        arrays = {"rows": rows.count, "source": source, "panels": panels, "bias": bias, "out": out}
        return Call(linear, self._isa, **arrays, streams=memory_streams(), **ending)
