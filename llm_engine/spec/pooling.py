"""These records say how an embedding model turns the hidden states of an input into one vector."""

from dataclasses import dataclass, field
from typing import Literal

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
ProjectionKind = Literal["dense", "normalize"]


@dataclass(frozen=True)
class Projection:
    """A projection transforms the pooled vector: it is a dense layer, or it scales the vector to length 1."""

    kind: ProjectionKind
    weights_file: str | None = None  # of a dense layer, relative to the checkpoint's folder
    activation: str = "Identity"  # by the name of its class in torch


@dataclass(frozen=True)
class Pooling:
    """This is what a checkpoint's sentence-transformers files, or a GGUF file's metadata, ask for."""

    modes: tuple[PoolingMode, ...]  # their results are concatenated
    dimensions: int  # of the final vector
    projections: tuple[Projection, ...] = ()
    prompts: dict[str, str] = field(default_factory=dict)  # texts to put before an input, by name
    default_prompt: str = ""
    include_prompt: bool = True  # whether the prompt's tokens are pooled too
    lower_case: bool = False

    @property
    def normalizes(self) -> bool:
        return bool(self.projections) and self.projections[-1].kind == "normalize"
