"""A family's entry in the table of architectures is made of these records."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from transformers import PreTrainedConfig, PreTrainedModel

from llm_engine.checkpoint.files import Checkpoint
from llm_engine.config import DecoderSpec
from llm_engine.model_facts import AttentionShape


class NotTuned(Exception):
    """Our decoder cannot run this model. The message names what it lacks."""


@dataclass(frozen=True)
class Draft:
    """A draft is a checkpoint read as if it were a Llama, together with what it was read from."""

    checkpoint: Checkpoint
    config: PreTrainedConfig  # of the text model
    skeleton: PreTrainedModel  # Transformers' model, without weights
    spec: DecoderSpec
    shape: AttentionShape

    def with_spec(self, **changes: Any) -> Self:
        return replace(self, spec=replace(self.spec, **changes))

    def with_shape(self, **changes: Any) -> Self:
        return replace(self, shape=replace(self.shape, **changes))


Departure = Callable[[Draft], Draft]


@dataclass(frozen=True)
class Family:
    """A family is the ways in which it departs from Llama. Each corrects the draft in turn, or raises `NotTuned`."""

    departures: tuple[Departure, ...] = ()
    unless: tuple[str, ...] = ()  # settings that send a model to the fallback when they are on
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    text_models: tuple[str, ...] = ()  # where a multimodal config may hold any text model: the ones that we run
