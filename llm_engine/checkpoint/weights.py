"""Open the reader of a checkpoint's weights."""

from functools import partial
from pathlib import Path

from llm_engine.checkpoint.files import Checkpoint, open_checkpoint
from llm_engine.checkpoint.latent_heads import HeadWeights, find_head_views
from llm_engine.checkpoint.quantization.quantize import QuantizingWeights
from llm_engine.checkpoint.reader import Weights
from llm_engine.checkpoint.safetensors.weights import SafetensorsWeights
from llm_engine.config import EngineConfig


def open_weights(config: EngineConfig) -> Weights:
    """Open the weights of a model that our own decoder runs."""
    checkpoint = open_checkpoint(config.model, Path(config.folder))
    open_stored = partial(checkpoint_weights, checkpoint, config.graph.weight_prefix)
    return open_stored() if config.quantizer_version is None else QuantizingWeights(config, checkpoint, open_stored)


def checkpoint_weights(checkpoint: Checkpoint, prefix: str) -> Weights:
    """Return the reader of a checkpoint whose tensors have this `weight_prefix`."""
    stored = checkpoint.gguf or SafetensorsWeights(checkpoint, prefix)
    views = find_head_views(checkpoint.settings, checkpoint.tensors)
    return HeadWeights(stored, views, checkpoint.tensors, prefix) if views else stored
