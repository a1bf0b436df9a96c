"""Find which of a decoder's matrices each of an adapter's modules changes."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from llm_engine.checkpoint.lora.content import adaptable_linears
from llm_engine.checkpoint.lora.stacks import ColumnLayout, ExpertStacks, Factors, Floats
from llm_engine.config import EngineConfig
from llm_engine.layers.attention.spec import Attention
from llm_engine.layers.latent_attention.spec import expansions
from llm_engine.layers.moe.spec import MixtureOfExperts
from llm_engine.spec.errors import StartError

MERGE = "merge it into its base model with PEFT's merge_and_unload, and serve that"
_TEXT_MODEL = re.compile(r"^((model|language_model|text_model|backbone)\.)+")
# Transformers gives these modules other names than their checkpoints do, and an adapter may have either.
_RENAMED = {".router": ".router.layer", ".g_proj": ".gate_proj"}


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
        self.takes_images = config.vision is not None
        shapes = config.graph.shapes()
        self.shapes = {part.name: shapes[part.name] for each in adaptable_linears(config.graph) for part in each.parts}
        self._expansions = expansions(config.graph.operations)
        self.shapes |= {name: expansion.shape for name, expansion in self._expansions.items()}
        # Transformers once gave these matrices to the layers that read another's KV too, and never ran them.
        self._unused = {
            f"layers.{each.layer}.self_attn.{projection}"
            for each in config.graph.operations
            if isinstance(each, Attention) and each.shared_kv is not None
            for projection in ("k_proj", "v_proj")
        }

    def of(
        self, modules: Mapping[str, Factors], layout_of: Callable[[str], ColumnLayout], is_before_0_19: bool
    ) -> Iterator[Target]:
        """Yield the targets of an adapter's modules. Their names and shapes are for the caller to check.

        `layout_of` takes the name of a parameter that stacks experts. `is_before_0_19` is of the PEFT that saved them.
        """
        stacks = self._experts and ExpertStacks(self._experts)
        stacked = {module: each for module, each in modules.items() if stacks and stacks.is_stack(module, each)}
        for module, factors in modules.items():
            if module not in stacked and (name := self._name(module)) not in self._unused:
                yield from self._by_head(Target(name, module, factors.down, factors.up_matrix))
        if not stacks:
            return
        is_transposed = stacks.are_transposed(stacked.values(), is_before_0_19)
        for module, factors in stacked.items():
            # If no parameter fits, the caller refuses the shape.
            parameter, *others = stacks.parameters(factors, is_transposed) or ["down_proj"]
            if others:
                raise StartError(
                    f"the adapter's {module!r:.200} fits both {parameter} and {others[0]} of {self.model}; {MERGE}"
                )
            stack = module.replace(".base_layer", "")
            for name, own in stacks.split(parameter, factors, layout_of, is_transposed):
                yield Target(self._name(f"{stack}.{name}"), f"{stack}.{parameter}", *own)

    def _by_head(self, target: Target) -> Iterator[Target]:
        """Cut up latent attention's `kv_b_proj` as the layer holds it. Yield any other target as it is."""
        expansion = self._expansions.get(target.name)
        if not (expansion and (len(target.up), target.down.shape[1]) == expansion.shape):
            yield target
            return
        for name, view in expansion.views.items():
            up = view.cut(target.up)
            # A transposed product has its factors transposed, in the other order.
            factors = Factors(up.copy(), target.down.T) if view.transposed else Factors(target.down, up)
            yield Target(name, target.module, *factors)

    def _name(self, module: str) -> str:
        """Return the decoder's name for a module."""
        name = _TEXT_MODEL.sub("", module)
        renamed = [name.removesuffix(own) + published for own, published in _RENAMED.items() if name.endswith(own)]
        if self._experts:  # Transformers calls most mixtures `mlp`, whatever their checkpoints do.
            renamed.append(name.replace(".mlp.", f".{self._experts.module}."))
        return next((each for each in (name, *renamed) if each in self.shapes), name)
