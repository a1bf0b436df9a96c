"""Build the model that a config calls for, and import only the code of that model."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from llm_engine.backends.base import AllReduce, Model
from llm_engine.checkpoint.files import Checkpoint, open_checkpoint
from llm_engine.checkpoint.lora.content import hold_adapter
from llm_engine.checkpoint.quantization.quantize import QuantizingWeights
from llm_engine.checkpoint.weights import open_weights
from llm_engine.config import EngineConfig
from llm_engine.disk_cache import cache_folder, cached_path
from llm_engine.disk_cache_pruning import START_S, prune, size_limit_bytes
from llm_engine.fingerprint import fingerprint
from llm_engine.parallel.cores import CoreShare, usable_cores
from llm_engine.parallel.sharding import shard_config
from llm_engine.planning.facts import model_facts
from llm_engine.spec.errors import StartError
from llm_engine.speculation.draft_model import DraftModel

if TYPE_CHECKING:
    from llm_engine.parallel.collective import Collective


def quantize_model(config: EngineConfig, progress: Callable[[str], None]) -> None:
    """Quantise the weights into the disk cache, if `--quantization` asks for that and no earlier start has done it."""
    if (weights := _quantizing_weights(config)) and not _is_packed(config):
        weights.fill_cache(usable_cores(), progress)


def prepare_model(config: EngineConfig, progress: Callable[[str], None] = lambda message: None) -> None:
    """Do once, into the disk cache, the slow work that each worker of this host would otherwise repeat."""
    # This work can outlast `START_S`, and the adapters that the planner has stored cannot be made again from here.
    with ExitStack() as held:
        for adapter in config.all_adapters:
            with suppress(FileNotFoundError):  # A worker's host may get it later.
                held.enter_context(hold_adapter(adapter.id))
        limit_bytes = size_limit_bytes()
        quantize_model(config, progress)
        progress("Preparing weights and kernels")
        if config.path == "tuned":
            from llm_engine.backends.cpu.decoder import prepare

            for shard in _shards(config):
                prepare(shard)
            if weights := _quantizing_weights(config):
                weights.empty_cache()  # The packed copy is all that workers read.
        if config.draft:
            prepare_model(config.draft, lambda message: progress(f"Draft model: {message}"))
        prune(limit_bytes, unused_for_s=START_S)


def _quantizing_weights(config: EngineConfig) -> QuantizingWeights | None:
    weights = None if config.quantizer_version is None else open_weights(config)
    return weights if isinstance(weights, QuantizingWeights) else None


def _shards(config: EngineConfig) -> list[EngineConfig]:
    degrees = {config.prefill_tp, config.decode_tp}
    return [shard_config(config, rank, degree) for degree in degrees for rank in range(degree)]


def _is_packed(config: EngineConfig) -> bool:
    """Tell whether the disk cache has the weights of every rank, as the tuned CPU path reads them."""
    if config.path != "tuned":
        return False
    from llm_engine.backends.cpu.host import instructions_for
    from llm_engine.backends.cpu.packing import packed_name

    isa = instructions_for(config.arithmetic)
    return all(cached_path(packed_name(isa, each)).exists() for each in _shards(config))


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
        from llm_engine.backends.cpu.decoder import CompiledDecoder

        return CompiledDecoder(config, cores, all_reduce)

    if config.device == "cuda":  # Triton's own choice is in the home folder, and a cluster's is removed by `down`.
        os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))

    import torch

    from llm_engine.backends.torch.decoder import TorchDecoder

    try:
        if config.decoder is not None and config.device == "cuda" and config.backend != "reference":
            from llm_engine.backends.cuda.decoder import FusedDecoder

            return FusedDecoder(config, cores, all_reduce)
        if config.decoder is not None:
            return TorchDecoder(config, cores, all_reduce)
        from llm_engine.backends.encoder import EncoderModel
        from llm_engine.backends.transformers import TransformersModel

        heads = _fallback_heads(config, checkpoint)
        return EncoderModel(config, checkpoint, cores) if config.is_encoder else TransformersModel(config, heads, cores)
    except torch.OutOfMemoryError as error:
        raise StartError(
            f"{config.model} and its KV pool do not fit in the GPU's free memory; "
            "free the GPU, or lower --gpu-memory-utilization or --num-blocks"
        ) from error


def load_draft_model(config: EngineConfig, cores: CoreShare) -> DraftModel | None:
    """Load the draft model that `--speculate` named, if it named one. The planner has put it on the tuned path."""
    if not config.draft:
        return None
    return DraftModel(config.draft, load_model(config.draft, cores), config.vocab_size)


def _fallback_heads(config: EngineConfig, checkpoint: Checkpoint) -> int:
    """Return the query heads of a model that runs through Transformers, after checking its fingerprint."""
    facts = model_facts(checkpoint)
    planned = config.own_fingerprint or config.fingerprint
    if fingerprint(checkpoint, facts, config.layout, config.weight_dtype, config.arithmetic) != planned:
        raise StartError(
            "the model's config.json, Transformers or torch has changed since the start; restart the cluster"
        )
    return facts.query_heads
