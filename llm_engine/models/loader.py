"""Builds the model that a config calls for, and imports only that one."""

from pathlib import Path

from llm_engine.cores import CoreShare
from llm_engine.models.base import Model
from llm_engine.models.checkpoint import Checkpoint, open_checkpoint
from llm_engine.models.facts import fingerprint, model_facts
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import StartError


def prepare_model(config: EngineConfig) -> None:
    """Do once, into the disk cache, the slow work that each worker of this host would otherwise repeat."""
    if config.backend == "cpu" and config.decoder is not None:
        from llm_engine.models.compiled import prepare

        prepare(config)


def load_model(config: EngineConfig, cores: CoreShare) -> Model:
    # A replacement worker may start days later, and other weights must not publish KV under the same keys.
    checkpoint = open_checkpoint(config.model, Path(config.folder))
    if checkpoint.weights_id != config.weights_id:
        raise StartError(f"the weights in {config.folder} have changed since the start; restart the cluster")
    if config.backend == "cpu" and config.decoder is not None:
        from llm_engine.models.compiled import CompiledDecoder

        return CompiledDecoder(config, cores)

    import torch

    from llm_engine.models.decoder import TorchDecoder

    try:
        if config.decoder is not None:
            return TorchDecoder(config, config.decoder, cores)
        from llm_engine.models.fallback import TransformersModel

        return TransformersModel(config, _fallback_heads(config, checkpoint), cores)
    except torch.OutOfMemoryError as error:
        raise StartError(
            f"{config.model} and its KV pool do not fit in the GPU's free memory; "
            "free the GPU, or lower --gpu-memory-utilization or --num-blocks"
        ) from error


def _fallback_heads(config: EngineConfig, checkpoint: Checkpoint) -> int:
    facts = model_facts(checkpoint)
    if (
        fingerprint(checkpoint, facts, config.layout.dtype, config.weight_dtype, config.arithmetic)
        != config.fingerprint
    ):
        raise StartError(
            "the model's config.json, Transformers or torch has changed since the start; restart the cluster"
        )
    return facts.attention.heads
