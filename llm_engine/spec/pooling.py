"""How an embedding model turns an input into one vector, and a reranker a pair into one score."""

from dataclasses import dataclass, field
from typing import Any, Literal

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DenseActivation = Literal["Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"]  # by their classes in torch
ScoreHead = Literal["classifier", "logits", "dense"]
"""A score comes from a sequence classification head, the logits of two answers, or the last of the projections."""


@dataclass(frozen=True)
class Projection:
    """A projection of the pooled vector is a dense layer or a layer norm, or it scales the vector to length 1."""

    kind: Literal["dense", "layer_norm", "normalize"]
    weights_file: str = ""  # relative to the checkpoint's folder
    activation: DenseActivation = "Identity"
    residual: bool = False  # The layer's input is added to its output.
    digest: str = ""  # of the weights file


@dataclass(frozen=True)
class Pooling:
    """What a checkpoint's sentence-transformers files, or a GGUF file's metadata, ask for."""

    modes: tuple[PoolingMode, ...]  # Their results are concatenated.
    dimensions: int  # of the final vector
    projections: tuple[Projection, ...] = ()
    max_tokens: int | None = None  # the longest input that the model is meant for
    prompts: dict[str, str] = field(default_factory=dict)  # texts to put before an input, by name
    default_prompt: str = ""
    include_prompt: bool = True  # whether the prompt's tokens are pooled too
    lower_case: bool = False
    chat_template_kwargs: dict[str, Any] | None = None  # set if each text goes through the chat template
    is_assumed: bool = False  # The checkpoint is a bare encoder, which states no pooling.
    head: ScoreHead | None = None  # set for a reranker, whose vector is one score
    activation: DenseActivation = "Identity"  # of that score
    answer_token_ids: tuple[int, ...] = ()  # The score is the logit of the first, less that of any second.
    pad_token_id: int | None = None  # A decoder's classification head reads the last token that is not this.

    @property
    def normalizes(self) -> bool:
        return bool(self.projections) and self.projections[-1].kind == "normalize"
