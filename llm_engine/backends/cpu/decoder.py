"""On the tuned CPU path, the decoder is a list of compiled kernels, which one native call runs at each step."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np

from llm_engine.backends.base import AllReduce
from llm_engine.backends.cpu.attention.rotary import find_angles
from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.products.lora_layers import LoraLinearLayers
from llm_engine.backends.cpu.step import Rows
from llm_engine.backends.cpu.threads import Program, ThreadTeam
from llm_engine.backends.cpu.workspace import PartialSum, Workspace, attention_kernels, mlp_kernels
from llm_engine.checkpoint.lora.content import open_adapter
from llm_engine.config import EngineConfig
from llm_engine.layers.gated_delta.cpu import gated_delta_kernels
from llm_engine.layers.gated_delta.spec import GatedDelta
from llm_engine.layers.graph import Attention, DenseMLP, Sublayer, decoder_of
from llm_engine.layers.layer_inputs.cpu import input_gate_kernels, layer_inputs_kernels, shared_attention_kernels
from llm_engine.layers.layer_inputs.spec import LayerInputGate, SharedAttention
from llm_engine.layers.moe.cpu import experts_kernels
from llm_engine.layers.moe.spec import MixtureOfExperts
from llm_engine.parallel.cores import CoreShare
from llm_engine.sampling.sampler import LogitTask, sample
from llm_engine.sampling.selection import Floats
from llm_engine.spec.batch import Batch, Ints
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Token

Segments = list[tuple[Program, PartialSum]]
_KERNELS: dict[type, Callable[[Workspace, Any, Rows], Iterator[Call | PartialSum]]] = {  # by the kind of operation
    Attention: attention_kernels,
    GatedDelta: gated_delta_kernels,
    DenseMLP: mlp_kernels,
    MixtureOfExperts: experts_kernels,
    SharedAttention: shared_attention_kernels,
    LayerInputGate: input_gate_kernels,
}


def prepare(config: EngineConfig) -> None:
    """Pack the weights and adapters, and compile the kernels, into the disk cache, so that workers only load them."""
    with closing(CompiledDecoder(config, CoreShare(threads=1))) as model:
        for adapter in config.all_adapters:
            model.with_adapters[0].adapter(adapter.id)


class CompiledDecoder:
    """This is a `Model`. As one rank of several, it runs the list in segments, and sums over the ranks between them."""

    def __init__(self, config: EngineConfig, cores: CoreShare, all_reduce: AllReduce | None = None) -> None:
        assert config.decoder is not None, "this model runs through Transformers"
        self._config, self._spec, self._decoder = config, config.decoder, decoder_of(config)
        self._space = space = Workspace(config, self._spec)
        self._step, self.kv = space.step, space.step.kv
        # An embedding model gives its last hidden states in place of logits.
        self._outputs = self._spec.hidden_size if config.pooling else config.vocab_size
        self._logits = space.buffers.get("logits", np.float32, self._outputs)

        self._all_reduce = all_reduce
        self._segments, self.program = self._bind()
        self._team = ThreadTeam(space.isa, cores)

    @property
    def progress(self) -> int:
        return self._team.progress

    def step(self, batch: Batch, tasks: Sequence[LogitTask]) -> list[Token | RequestError]:
        return sample(self.forward(batch), tasks)

    def forward(self, batch: Batch) -> Floats:
        """Write the batch's KV, and return its logits, [rows, vocab_size], which last until the next step."""
        self._step.load(batch)
        if self._space.states:
            self._space.states.load(batch)
        segments, program = self._segments, self.program
        if batch.adapters:
            linears, segments, program = self.with_adapters
            linears.load(batch)
        if self._all_reduce:
            for segment, (count, values) in segments:
                self._team.run(segment)
                # Even with no row wanted the ranks must meet, for the step is over only when all KV is written.
                self._all_reduce(values[: max(1, count[0])])
        self._team.run(program)
        return self._logits[: len(batch.logit_rows), : self._outputs]

    def accept(self, counts: Ints) -> None:
        assert self._space.states
        self._team.run(self._space.states.load_accepted(counts))
        if self._all_reduce:  # The ranks meet, for the states may be published next.
            self._all_reduce(self._space.delta[:1, : self._spec.hidden_size])

    def drop_adapters(self, adapter_ids: Collection[str]) -> None:
        open_adapter.cache_clear()
        if isinstance(self._space.linears, LoraLinearLayers):
            self._space.linears.drop(adapter_ids)

    def close(self) -> None:
        self._team.close()

    @cached_property
    def with_adapters(self) -> tuple[LoraLinearLayers, Segments, Program]:
        """The list is bound a second time for steps with LoRA adapters, so that no other step pays for them."""
        space = self._space
        space.linears = linears = LoraLinearLayers(space.isa, space.weights, self._config, space.buffers, space.step)
        return linears, *self._bind()

    def _bind(self) -> tuple[Segments, Program]:
        """Return the segments that each end with a sum over the ranks, and the rest of the list."""
        segments: Segments = []
        calls: list[Call] = []
        for each in self._kernels():
            if not isinstance(each, PartialSum):
                calls.append(each)
            elif self._all_reduce:
                segments.append((Program(calls), each))
                calls = []
        return segments, Program(calls)

    def _kernels(self) -> Iterator[Call | PartialSum]:
        """Yield the kernels in order, with a mark wherever the ranks sum their results."""
        decoder, space, step = self._decoder, self._space, self._step
        yield from self._inputs()
        if decoder.layer_inputs:
            yield from layer_inputs_kernels(space, decoder.layer_inputs)
        previous, rows = None, step.every
        last_to_store = decoder.layers[-1 - len(self._spec.kv_sources)].mixer
        for sublayer in decoder.sublayers:
            yield from self._add_and_norm(rows, previous, space.norm_weight(sublayer.input_norm), space.normed)
            if sublayer is last_to_store:  # Once all KV is written, a token matters only if its logits are wanted.
                rows = step.wanted
            yield from _KERNELS[type(sublayer.operation)](space, sublayer.operation, rows)
            if sublayer.summed:
                yield PartialSum(rows.count, space.delta[:, : self._spec.hidden_size])
            previous = sublayer
        weight = space.weights[decoder.norm.name]
        if decoder.head and self._config.pooling:
            yield from self._add_and_norm(rows, previous, weight, self._logits)
        elif decoder.head:
            yield from self._add_and_norm(rows, previous, weight * self._spec.logit_scale, space.normed)
            yield from space.linears.multiply(
                decoder.head, rows.count, space.normed, self._logits, self._spec.logit_softcap
            )

    def _inputs(self) -> Iterator[Call]:
        spec, step = self._spec, self._step
        yield step.plan
        yield self._space.linears.embed(
            self._decoder.embedding, step.every.count, step.token_ids, spec.embedding_scale, self._space.residual
        )
        for rotary, angles in zip(spec.rotaries, self._space.angles, strict=True):
            yield Call(
                find_angles,
                self._space.isa,
                rows=step.every.count,
                positions=step.positions,
                frequencies=np.array(rotary.inverse_frequencies, np.float32),
                scale=rotary.scale,
                out=angles,
            )

    def _add_and_norm(
        self, rows: Rows, previous: Sublayer | None, weight: np.ndarray | None, out: np.ndarray
    ) -> Iterator[Call]:
        """Yield the kernels that add the previous sublayer's result to the residual stream, and norm the sum."""
        space, addition = self._space, dict[str, object]()
        if previous:
            held = space.buffers.get("held", np.float32, self._spec.hidden_size)
            delta_weight = space.norm_weight(previous.output_norm)
            if previous.joint_norm:
                yield space.add_norm(rows, held, space.delta, delta=space.delta, delta_weight=delta_weight)
                delta_weight = space.norm_weight(previous.joint_norm)
            if previous.held:
                yield space.add_norm(rows, space.delta, held, delta_weight)
            else:
                addition = {"delta": space.delta, "delta_weight": delta_weight}
                addition |= {
                    "delta_scale": self._spec.residual_scale,
                    "factor": space.norm_weight(previous.stream_factor),
                }
        yield space.add_norm(rows, space.residual, out, weight, **addition)
