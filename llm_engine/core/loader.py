"""These functions build the model that a config calls for, and import only the code of that model."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, cast

from llm_engine.checkpoint.files import Checkpoint, open_checkpoint
from llm_engine.checkpoint.quantize import QuantizingWeights
from llm_engine.checkpoint.weights import open_weights
from llm_engine.models.base import AllReduce, Model
from llm_engine.parallel.cores import CoreShare, usable_cores
from llm_engine.parallel.sharding import shard_config
from llm_engine.planning.facts import fingerprint, model_facts
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import StartError
from llm_engine.speculation.draft_model import DraftModel, LogitsModel

if TYPE_CHECKING:
    from llm_engine.parallel.collective import Collective


def quantize_model(config: EngineConfig, progress: Callable[[str], None]) -> None:
    """Quantise the weights into the disk cache, if `--quantization` asks for that and no earlier start has done it."""
    if config.quantizer_version is not None and isinstance(weights := open_weights(config), QuantizingWeights):
        weights.fill_cache(usable_cores(), progress)


def prepare_model(config: EngineConfig, progress: Callable[[str], None] = lambda message: None) -> None:
    """Do once, into the disk cache, the slow work that each worker of this host would otherwise repeat."""
    quantize_model(config, progress)
    progress("Preparing weights and kernels")
    if config.path == "tuned":
        from llm_engine.models.compiled_decoder import prepare

        for degree in {config.prefill_tp, config.decode_tp}:
            for rank in range(degree):
                prepare(shard_config(config, rank, degree))
    if config.draft:
        prepare_model(config.draft, lambda message: progress(f"Draft model: {message}"))


def load_shard(config: EngineConfig, cores: CoreShare) -> tuple[Model, "Collective"]:
    """Load one rank's model, which can step once its collective has been joined."""
    from llm_engine.parallel.collective import Collective

    collective = Collective(config)
    return load_model(config, cores, collective.all_reduce), collective


def load_model(config: EngineConfig, cores: CoreShare, all_reduce: AllReduce | None = None) -> Model:
    """Load the compiled decoder, the torch decoder or Transformers' own model. Raise StartError if it has changed."""
    # A replacement worker may start days later, and other weights must not publish KV under the same keys.
    checkpoint = open_checkpoint(config.model, Path(config.folder))
    if checkpoint.weights_id != config.weights_id:
        raise StartError(f"the weights in {config.folder} have changed since the start; restart the cluster")
    if config.path == "tuned":
        from llm_engine.models.compiled_decoder import CompiledDecoder

        return CompiledDecoder(config, cores, all_reduce)

    import torch

    from llm_engine.models.torch_decoder import TorchDecoder

    try:
        if config.decoder is not None and config.device == "cuda" and config.backend != "reference":
            from llm_engine.models.fused_decoder import FusedDecoder

            return FusedDecoder(config, config.decoder, cores, all_reduce)
        if config.decoder is not None:
            return TorchDecoder(config, config.decoder, cores, all_reduce)
        from llm_engine.models.fallback import TransformersModel

        return TransformersModel(config, _fallback_heads(config, checkpoint), cores)
    except torch.OutOfMemoryError as error:
        raise StartError(
            f"{config.model} and its KV pool do not fit in the GPU's free memory; "
            "free the GPU, or lower --gpu-memory-utilization or --num-blocks"
        ) from error


def load_draft_model(config: EngineConfig, cores: CoreShare) -> DraftModel | None:
    """Load the draft model that `--speculate` named, if it named one. The planner has put it on the tuned path."""
    if not config.draft:
        return None
    return DraftModel(config.draft, cast(LogitsModel, load_model(config.draft, cores)), config.vocab_size)


def _fallback_heads(config: EngineConfig, checkpoint: Checkpoint) -> int:
    """Return the query heads of a model that runs through Transformers, after checking its fingerprint."""
    facts = model_facts(checkpoint)
    if fingerprint(checkpoint, facts, config.layout, config.weight_dtype, config.arithmetic) != config.fingerprint:
        raise StartError(
            "the model's config.json, Transformers or torch has changed since the start; restart the cluster"
        )
    return facts.attention.heads
