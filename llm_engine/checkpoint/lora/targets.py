"""Find which of a decoder's matrices each of an adapter's modules changes."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm_engine.checkpoint.lora.content import adaptable_linears
from llm_engine.config import EngineConfig
from llm_engine.layers.moe.spec import MixtureOfExperts

Floats = NDArray[np.float32]
# The columns of a stack of experts' B matrices: PEFT lets the experts alternate, and Unsloth may keep each together.
ColumnLayout = Literal["rank_major", "grouped_by_expert"]
_TEXT_MODEL = re.compile(r"^((model|language_model)\.)+")
# PEFT wraps a module once for each parameter that it adapts, and the inner wrappers are named `base_layer`.
_STACKED_EXPERTS = re.compile(r"(.*\.experts)(?:\.base_layer)*")


class Target(NamedTuple):
    """A target is one matrix that an adapter changes, with its factors as they were saved."""

    name: str  # as the `Decoder` has it
    module: str  # as the adapter's patterns see it
    down: Floats  # [rank, inputs]
    up: Floats  # [outputs, rank]


class Targets:
    """Knows the matrices of a model that an adapter may change."""

    def __init__(self, config: EngineConfig) -> None:
        self.model = config.model
        self._experts = next((each for each in config.graph.operations if isinstance(each, MixtureOfExperts)), None)
        self.embeds = not config.gives_logits
        shapes = config.graph.shapes()
        self.shapes = {part.name: shapes[part.name] for each in adaptable_linears(config.graph) for part in each.parts}

    def of(self, module: str, down: Floats, up: Floats, layout_of: Callable[[str], ColumnLayout]) -> Iterator[Target]:
        """Yield the targets of one module. Their names and shapes are for the caller to check.

        `layout_of` takes the name of a parameter that stacks experts. A stack's `up` may be [outputs, experts, rank].
        """
        is_grouped, up = up.ndim == 3, up.reshape(len(up), math.prod(up.shape[1:]))
        stacked, experts = _STACKED_EXPERTS.fullmatch(module), self._experts
        if not (stacked and experts and len(down) % experts.count == up.shape[1] % experts.count == 0):
            yield Target(self._name(module), module, down, up)
            return
        gate, gated, out = experts.projections
        # Only its shape tells which parameter a wrapper is for.
        if (down.shape[1], len(up)) == (experts.size, experts.hidden_size):
            parameter, rows = "down_proj", {out: slice(None)}
        elif experts.activation == "swiglu_oai":  # gpt-oss lets gates and ups alternate.
            parameter, rows = "gate_up_proj", {gate: slice(0, None, 2), gated: slice(1, None, 2)}
        else:
            parameter, rows = "gate_up_proj", {gate: slice(experts.size), gated: slice(experts.size, None)}
        if is_grouped or layout_of(parameter) == "grouped_by_expert":
            ups = np.split(up, experts.count, axis=1)
        else:
            ups = [up[:, expert :: experts.count] for expert in range(experts.count)]
        for expert, own_down in enumerate(np.split(down, experts.count)):
            for projection, own in rows.items():
                name = self._name(f"{stacked[1]}.{expert}.{projection}")
                yield Target(name, f"{stacked[1]}.{parameter}", own_down, ups[expert][own])

    def _name(self, module: str) -> str:
        """Transformers calls every mixture `mlp`, whatever its checkpoint does."""
        name, experts = _TEXT_MODEL.sub("", module), self._experts
        return name.replace(".mlp.", f".{experts.module}.") if experts and name not in self.shapes else name
