"""On the tuned CPU path, the decoder is a list of compiled kernels, which one native call runs at each step."""

from collections.abc import Iterator, Sequence

import numpy as np

from llm_engine.kernels.codegen.arrays import NUMPY_TYPES
from llm_engine.kernels.codegen.jit import Call
from llm_engine.kernels.host import instructions_for
from llm_engine.kernels.linear_layers import LinearLayers
from llm_engine.kernels.memory import Buffers, zeros
from llm_engine.kernels.norm import add_norm
from llm_engine.kernels.packing import packed_weights
from llm_engine.kernels.rotary import find_angles
from llm_engine.kernels.step import InputBatch, Rows
from llm_engine.kernels.threads import Program, ThreadTeam
from llm_engine.models.base import AllReduce
from llm_engine.parallel.cores import CoreShare
from llm_engine.sampling.sampler import LogitTask, sample
from llm_engine.sampling.selection import Floats
from llm_engine.spec.batch import Batch
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.decoder import Attention, DenseMLP, Norm, Sublayer, decoder_of
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Token


def prepare(config: EngineConfig) -> None:
    """Pack the weights and compile the kernels into the disk cache, so that workers need only load them."""
    CompiledDecoder(config, CoreShare(threads=1)).close()


class CompiledDecoder:
    """This is a `Model`. As one rank of several, it runs the list in segments, and sums over the ranks between them."""

    def __init__(self, config: EngineConfig, cores: CoreShare, all_reduce: AllReduce | None = None) -> None:
        assert config.decoder is not None, "this model runs through Transformers"
        self._config, self._spec, self._decoder = config, config.decoder, decoder_of(config)
        self._isa = isa = instructions_for(config.arithmetic)
        self._weights = packed_weights(isa, config, self._spec)
        self._step = InputBatch(isa, config, self._spec.heads)
        self.kv = self._step.kv

        self._operand = NUMPY_TYPES[isa.operand_dtype]
        self._buffers = Buffers(config.token_budget, isa.panel)
        self._linears = LinearLayers(isa, self._weights, config.weight_formats, self._buffers)
        hidden = self._spec.hidden_size
        self._residual, self._delta = (self._buffers.get(name, np.float32, hidden) for name in ("residual", "delta"))
        self._normed = self._buffers.get("normed", self._operand, hidden)
        self._angles = zeros(np.float32, len(self._spec.rotaries), config.token_budget, 2, config.layout.head_dim // 2)
        self._logits = self._buffers.get("logits", np.float32, config.vocab_size)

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
        self._team = ThreadTeam(isa, cores)

    @property
    def progress(self) -> int:
        return self._team.progress

    def step(self, batch: Batch, tasks: Sequence[LogitTask]) -> list[Token | RequestError]:
        return sample(self.forward(batch), tasks)

    def forward(self, batch: Batch) -> Floats:
        """Write the batch's KV, and return its logits, [rows, vocab_size], which last until the next step."""
        self._step.load(batch)
        if self._all_reduce:
            for segment, rows in self._segments:
                self._team.run(segment)
                # Even with no row wanted the ranks must meet, for the step is over only when all KV is written.
                self._all_reduce(self._delta[: max(1, rows.count[0]), : self._spec.hidden_size])
        self._team.run(self.program)
        return self._logits[: len(batch.logit_rows), : self._config.vocab_size]

    def close(self) -> None:
        self._team.close()

    def _kernels(self) -> Iterator[Call | Rows]:
        """Yield the kernels in order, and `Rows` wherever those rows of the delta are one rank's part of a sum."""
        decoder, step = self._decoder, self._step
        yield from self._inputs()
        previous = None
        for layer in decoder.layers:
            # Once the last layer's KV is written, a token matters only if its logits are wanted.
            rows = step.wanted if layer is decoder.layers[-1] else step.every
            for sublayer, input_rows in ((layer.mixer, step.every), (layer.feed_forward, rows)):
                yield self._add_and_norm(input_rows, previous, sublayer.input_norm)
                match sublayer.operation:
                    case Attention():
                        yield from self._attention(sublayer.operation, rows)
                    case DenseMLP():
                        yield from self._mlp(sublayer.operation, rows)
                yield rows
                previous = sublayer
        if decoder.head:
            yield self._add_and_norm(step.wanted, previous, decoder.norm)
            yield from self._linears.multiply(
                decoder.head, step.wanted.count, self._normed, self._logits, self._spec.logit_softcap
            )

    def _inputs(self) -> Iterator[Call]:
        spec, step = self._spec, self._step
        yield step.plan
        yield self._linears.embed(
            self._decoder.embedding, step.every.count, step.token_ids, spec.embedding_scale, self._residual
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

    def _attention(self, attention: Attention, rows: Rows) -> Iterator[Call]:
        step = self._step
        qkv = self._buffers.get("qkv", np.float32, attention.qkv.outputs)
        attended = self._buffers.get("attended", self._operand, attention.out.inputs)
        head_norms = self._norm_weight(attention.query_norm), self._norm_weight(attention.key_norm)
        yield from self._linears.multiply(attention.qkv, step.every.count, self._normed, qkv)
        yield step.store(attention.layer, qkv, self._angles[attention.rotary], *head_norms, self._spec.norm_eps)
        yield step.attend(attention.layer, rows, attended, attention.scale, attention.softcap)
        yield from self._linears.multiply(attention.out, rows.count, attended, self._delta)

    def _mlp(self, mlp: DenseMLP, rows: Rows) -> Iterator[Call]:
        gated = self._buffers.get("gated", self._operand, mlp.gate_up.outputs)
        yield from self._linears.multiply(mlp.gate_up, rows.count, self._normed, gated)
        yield from self._linears.multiply(mlp.out, rows.count, gated, self._delta)

    def _add_and_norm(self, rows: Rows, previous: Sublayer | None, norm: Norm) -> Call:
        """Return the kernel that adds the previous sublayer's result to the residual stream, and norms the sum."""
        return Call(
            add_norm,
            self._isa,
            rows=rows.count,
            picks=rows.picks,
            residual=self._residual,
            delta=self._delta if previous else None,
            delta_weight=self._norm_weight(previous.output_norm) if previous else None,
            weight=self._norm_weight(norm),
            out=self._normed,
            size=norm.size,
            eps=self._spec.norm_eps,
        )

    def _norm_weight(self, norm: Norm | None) -> np.ndarray | None:
        return self._weights[norm.name] if norm else None
