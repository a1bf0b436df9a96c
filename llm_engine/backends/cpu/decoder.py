"""On the tuned CPU path, the decoder is a list of compiled kernels, which one native call runs at each step."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np

from llm_engine.backends.base import AllReduce
from llm_engine.backends.cpu.attention.rotary import find_angles
from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.products.lora_layers import LoraLinearLayers
from llm_engine.backends.cpu.repacking import WeightWriter
from llm_engine.backends.cpu.threads import Program, ThreadTeam, useful_threads
from llm_engine.backends.cpu.workspace import Kernels, PartialSum, Workspace
from llm_engine.checkpoint.lora.content import open_adapter
from llm_engine.config import EngineConfig
from llm_engine.layers.operation import implementation
from llm_engine.parallel.cores import CoreShare
from llm_engine.sampling.sampler import LogitTask, sample
from llm_engine.sampling.selection import Floats
from llm_engine.spec.batch import Batch, Ints
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Token

Segments = list[tuple[Program, PartialSum]]


def prepare(config: EngineConfig) -> None:
    """Pack the weights and adapters, and compile the kernels, into the disk cache, so that workers only load them."""
    with closing(CompiledDecoder(config, CoreShare(threads=1))) as model:
        for adapter in config.all_adapters:
            model.with_adapters[0].adapter(adapter.id)


class CompiledDecoder:
    """A `Model`. As one rank of several, it runs the list in segments, and sums over the ranks between them."""

    def __init__(self, config: EngineConfig, cores: CoreShare, all_reduce: AllReduce | None = None) -> None:
        self._config, self._decoder = config, config.graph
        self._space = space = Workspace(config)
        self._step, self.kv = space.step, space.step.kv
        # An embedding model gives its last hidden states in place of logits.
        self._outputs = config.vocab_size if config.gives_logits else self._decoder.hidden_size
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
        threads = useful_threads(self._decoder.hidden_size, len(batch.token_ids))
        if self._all_reduce:
            for segment, (count, values) in segments:
                self._team.run(segment, threads)
                # Even with no row wanted the ranks must meet, for the step is over only when all KV is written.
                self._all_reduce(values[: max(1, count[0])])
        self._team.run(program, threads)
        return self._logits[: len(batch.logit_rows), : self._outputs]

    def accept(self, counts: Ints) -> None:
        assert self._space.states
        self._team.run(self._space.states.load_accepted(counts))
        if self._all_reduce:  # The ranks meet, for the states may be published next.
            self._all_reduce(self._space.delta[:1, : self._decoder.hidden_size])

    def drop_adapters(self, adapter_ids: Collection[str]) -> None:
        open_adapter.cache_clear()
        if isinstance(self._space.linears, LoraLinearLayers):
            self._space.linears.drop(adapter_ids)

    def write_weights(self, tensors: Mapping[str, Any]) -> None:
        moves = self._writer.moves
        try:
            self._writer.write(tensors)
        finally:
            if self._writer.moves == moves:
                self._space.refresh_derived()
            else:
                self._space.unbind()
                vars(self).pop("with_adapters", None)
                self._segments, self.program = self._bind()

    def close(self) -> None:
        self._team.close()

    @cached_property
    def _writer(self) -> WeightWriter:
        return WeightWriter(self._space.isa, self._config, self._space.weights, self._team)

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

    def _kernels(self) -> Kernels:
        """Yield the kernels in order, with a mark wherever the ranks sum their results."""
        decoder, space = self._decoder, self._space
        yield from self._inputs()
        rows = self._step.every
        last_with_cache = [operation for operation in decoder.operations if operation.cache][-1]
        branch_sum = space.buffers.get("sum of branches", np.float32, decoder.hidden_size)
        addition: dict[str, Any] = {}  # A sublayer's result is added by the kernel that norms the next one's input.
        deep_planes = self._config.deep_image_planes
        for index, sublayer in enumerate(decoder.sublayers):
            for branch in sublayer.branches:
                operation = branch.operation
                yield space.add_norm(rows, space.residual, space.normed, space.vector(branch.input_norm), **addition)
                addition = {}
                if operation is last_with_cache:  # Once all KV is written, only the tokens that need logits matter.
                    rows = self._step.wanted
                yield from implementation(type(operation), "cpu").kernels(operation, space, rows)
                if not operation.replicated:
                    yield PartialSum(rows.count, space.delta[:, : decoder.hidden_size])
                output_weight = space.vector(branch.output_norm)
                if branch is not sublayer.branches[0]:
                    yield space.add_norm(rows, branch_sum, space.delta, delta=space.delta, delta_weight=output_weight)
                elif sublayer.joint_norm:
                    yield space.add_norm(rows, space.delta, branch_sum, output_weight)
            addition = {
                "delta": space.delta,
                "delta_weight": space.vector(sublayer.joint_norm or branch.output_norm),
                "delta_scale": sublayer.scale,
                "factor": space.vector(sublayer.factor),
            }
            if self._step.images and index in deep_planes:
                yield self._step.images.insert(deep_planes[index], space.residual)
        weight = space.weights[decoder.norm.name]
        if decoder.head and not self._config.gives_logits:
            yield space.add_norm(rows, space.residual, self._logits, weight, **addition)
        elif decoder.head:
            scaled = space.derive(lambda: weight * decoder.logit_scale)
            yield space.add_norm(rows, space.residual, space.normed, scaled, **addition)
            yield from space.linears.multiply(
                decoder.head, rows.count, space.normed, self._logits, decoder.logit_softcap
            )

    def _inputs(self) -> Kernels:
        """Yield the kernels that plan the step, embed its tokens, find their angles, and run the preludes."""
        decoder, space, step = self._decoder, self._space, self._step
        yield step.plan
        yield space.linears.embed(
            decoder.embedding, step.every.count, step.token_ids, decoder.embedding_scale, space.residual
        )
        positions = {"positions": step.positions}
        if images := step.images:
            yield images.insert(0, space.residual)
            if axes := images.vision.rotary_axes:
                positions = {"positions": images.rotary_positions, "axes": np.array(axes, np.int32)}
        for rotary, angles in zip(decoder.rotaries, space.angles, strict=True):
            frequencies = np.array(rotary.inverse_frequencies, np.float32)
            arrays = {**positions, "frequencies": frequencies, "out": angles}
            yield space.call(find_angles, step.every, **arrays, scale=rotary.scale)
        for prelude in decoder.preludes:
            yield from implementation(type(prelude), "cpu").prelude_kernels(prelude, space)
