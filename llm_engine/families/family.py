"""The records that a family's entry in the table is made of."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import msgspec
from transformers import PreTrainedConfig, PreTrainedModel

from llm_engine.checkpoint.files import Checkpoint
from llm_engine.layers.graph import Branch, Decoder, Sublayer
from llm_engine.layers.operation import Operation
from llm_engine.layers.parts import Norm

Kind = TypeVar("Kind", bound=Operation)
VECTOR_CHANNELS = 16
"""A head of another size is padded with zeros in the CPU's pool, so its pages cannot hold a state or other heads."""


class NotTuned(Exception):
    """Our decoder cannot run this model. The message names what it lacks."""


def check_recurrent_layer(kind: str, attention_head_dim: int, conv_size: int, activation: str = "silu") -> None:
    """Raise `NotTuned` for what no kind of recurrent layer can have."""
    if attention_head_dim % VECTOR_CHANNELS:
        raise NotTuned(
            f"{kind} beside attention heads of {attention_head_dim} channels, "
            f"which is not a multiple of {VECTOR_CHANNELS}"
        )
    if conv_size < 2:
        raise NotTuned(f"{kind} with a kernel of the length {conv_size}")
    if activation != "silu":
        raise NotTuned(f"{kind} with the activation {activation}")


@dataclass(frozen=True)
class DecoderDraft:
    """A checkpoint read as if it were a Llama, together with what it was read from."""

    checkpoint: Checkpoint
    config: PreTrainedConfig  # of the text model
    skeleton: PreTrainedModel  # Transformers' model, without weights
    decoder: Decoder

    def each(self, kind: type[Kind]) -> list[Kind]:
        return [operation for operation in self.decoder.operations if isinstance(operation, kind)]

    def norm(self, layer: int, name: str) -> Norm:
        """Return a norm over the residual stream."""
        return Norm(f"layers.{layer}.{name}", self.decoder.hidden_size)

    def with_decoder(self, **changes: Any) -> Self:
        return replace(self, decoder=replace(self.decoder, **changes))

    def with_each(self, kind: type[Operation], **changes: Any) -> Self:
        """Set these fields in each operation of a kind."""
        return self.replacing(kind, lambda operation: msgspec.structs.replace(operation, **changes))

    def replacing(self, kind: type[Kind], change: Callable[[Kind], Operation]) -> Self:
        """Put `change(operation)` in the place of each operation of a kind."""

        def changed(branch: Branch) -> Branch:
            return replace(branch, operation=change(branch.operation)) if isinstance(branch.operation, kind) else branch

        return replace(self, decoder=self.decoder.with_branches(changed))

    def with_norms(self, mixer: tuple[str | None, str | None], feed_forward: tuple[str | None, str | None]) -> Self:
        """Name the norms before and after each layer's mixer, and those around its feed-forward operation."""
        sublayers = []
        for index, sublayer in enumerate(self.decoder.sublayers):
            [branch] = sublayer.branches
            names = feed_forward if index % 2 else mixer
            before, after = (self.norm(branch.operation.layer, name) if name else None for name in names)
            sublayers.append(replace(sublayer, branches=(Branch(before, branch.operation, after),)))
        return self.with_decoder(sublayers=tuple(sublayers))

    def with_sublayers(self, change: Callable[[Sublayer], Sublayer]) -> Self:
        return self.with_decoder(sublayers=tuple(map(change, self.decoder.sublayers)))


Departure = Callable[[DecoderDraft], DecoderDraft]


@dataclass(frozen=True)
class Family:
    """The ways in which a family departs from Llama. Each corrects the draft in turn, or raises `NotTuned`."""

    departures: tuple[Departure, ...] = ()
    unless: tuple[str, ...] = ()  # settings that send a model to the fallback when they are on
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    text_models: tuple[str, ...] = ()  # where a multimodal config may hold any text model: those whose entries it takes
    eps_setting: str = "rms_norm_eps"
