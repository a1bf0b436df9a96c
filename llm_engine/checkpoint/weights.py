"""Every kind of checkpoint gives its weights through the one interface of this module."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from llm_engine.checkpoint.files import Checkpoint, open_checkpoint
from llm_engine.checkpoint.quantization.quantize import QuantizingWeights
from llm_engine.checkpoint.quantization.quantized import QuantizedMatrix
from llm_engine.checkpoint.safetensors.weights import SafetensorsWeights
from llm_engine.config import EngineConfig
from llm_engine.layers.graph import Matrix, Norm

if TYPE_CHECKING:
    from torch import Tensor


class Weights(Protocol):
    """A reader gives the tensors that a `Decoder` names, and of each matrix only the part that one rank holds."""

    def norm(self, norm: Norm) -> "Tensor":
        """Return the norm's weight in float32, without the spec's `norm_offset`."""

    def matrix(self, matrix: Matrix) -> "Tensor | QuantizedMatrix":
        """Return [outputs, inputs]. It is quantised if `weight_formats` names it, and otherwise as it is stored."""

    def bias(self, matrix: Matrix) -> "Tensor | None":
        """Return [outputs] in float32, or None if this rank adds no bias."""


def open_weights(config: EngineConfig) -> Weights:
    """Open the weights of a model that our own decoder runs."""
    assert config.decoder is not None, "this model runs through Transformers"
    checkpoint = open_checkpoint(config.model, Path(config.folder))
    open_stored = partial(checkpoint_weights, checkpoint, config.decoder.weight_prefix)
    return open_stored() if config.quantizer_version is None else QuantizingWeights(config, checkpoint, open_stored)


def checkpoint_weights(checkpoint: Checkpoint, prefix: str) -> Weights:
    """Return the reader of a checkpoint whose tensors have this `weight_prefix`."""
    return checkpoint.gguf or SafetensorsWeights(checkpoint, prefix)
