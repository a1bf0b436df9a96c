"""The planner downloads a model's weights only if nothing in its small files shows that it cannot be served."""

from functools import partial
from posixpath import dirname
from typing import Any

from llm_engine.checkpoint.files import Checkpoint, open_checkpoint
from llm_engine.checkpoint.quantization.quantize import LEAST_BITS
from llm_engine.checkpoint.source.find import Progress, check_has_tokenizer, fetch_checkpoint
from llm_engine.checkpoint.source.hub import download_files, explained, repository_files, snapshot_commit
from llm_engine.checkpoint.source.local import find_local
from llm_engine.config import SPECULATION_MODES, EngineOptions, Quantization
from llm_engine.disk_cache import cached_value
from llm_engine.model_facts import ModelFacts
from llm_engine.parallel.sharding import check_degree
from llm_engine.planning import machine
from llm_engine.planning.adapters import takes_no_adapters
from llm_engine.planning.encoders import encoder_options
from llm_engine.planning.quantization import with_quantization
from llm_engine.planning.sizing import WeightsDoNotFitError, check_weights_fit
from llm_engine.planning.speculation import takes_no_draft_model
from llm_engine.spec.adapters import split_adapter
from llm_engine.spec.errors import StartError
from llm_engine.spec.sizes import format_size
from llm_engine.text.tokenizer import folder_tokenizer
from llm_engine.vision.gguf.files import local_projectors, ranked_projectors
from llm_engine.vision.processor_files import PROCESSOR_FILE, processor_settings

_DOWNLOAD_MARGIN = 1.15  # for the matrices that get more bits, the processes and a small KV pool


def find_checkpoint(options: EngineOptions, progress: Progress) -> Checkpoint:
    """Open the model's files, and download them first unless it plainly cannot run with these options."""
    model = options.model

    def check_size(weight_bytes: int, settings: dict[str, Any]) -> None:
        if not machine.has_gpu_driver():
            _check_download_fits(model, weight_bytes, settings, options.quantization)

    def check_config(checkpoint: Checkpoint) -> None:
        from llm_engine.planning.describe import describe  # It imports torch, which a warm start never does.

        facts = describe(checkpoint, has_weights=False)
        own = encoder_options(options, facts)[0] if facts.is_encoder else options
        check_options_suit(own, facts)
        with_quantization(own, facts)
        if options.lora and facts.decoder is None:
            raise takes_no_adapters(model, split_adapter(options.lora[0])[1])
        has_draft_model = own.speculate not in SPECULATION_MODES
        if has_draft_model and (facts.decoder is None or checkpoint.pooling or options.device == "cuda"):
            raise takes_no_draft_model(model)
        if options.tokenizer is None:
            check_has_tokenizer(model, checkpoint.folder)
            folder_tokenizer(model, checkpoint.folder, embeds=bool(checkpoint.pooling and not checkpoint.pooling.head))

    folder = fetch_checkpoint(model, options.revision, progress, check_size, check_config, options.tokenizer is None)
    progress(f"Reading {model}")
    return open_checkpoint(model, folder)


def download_vision_files(options: EngineOptions, checkpoint: Checkpoint, progress: Progress) -> None:
    """Download what a hub model needs only for images, if it has that: its processor's settings, or its projector."""
    path, repository = checkpoint.folder, options.model.partition(":")[0]
    is_present = local_projectors(path) if checkpoint.gguf else processor_settings(path)
    if is_present or find_local(options.model, options.revision) or not (commit := snapshot_commit(path)):
        return
    with explained(repository, commit, "--model"):
        # A commit's files never change, so the hub is asked once.
        listing = partial(repository_files, repository, commit)
        files = cached_value("listings", [repository, commit], dict[str, int], listing)
        if checkpoint.gguf:
            names = ranked_projectors(path.name, (name for name in files if dirname(name) in ("", path.parent.name)))
        else:
            names = [name for name in files if name == PROCESSOR_FILE]
        if names:
            progress(f"Downloading {names[0]}")
            download_files(repository, commit, names[:1])


def check_options_suit(options: EngineOptions, facts: ModelFacts) -> None:
    """Refuse a context or a tensor-parallel degree that the model cannot have."""
    facts = facts.for_context(options.max_model_len)
    if options.max_model_len and options.max_model_len > facts.context_tokens:
        raise StartError(
            f"--max-model-len {options.max_model_len} is more than the {facts.context_tokens:,} tokens that "
            f"{options.model} can take; lower it"
        )
    for degree in (options.prefill_tp, options.decode_tp):
        check_degree(options.model, facts, degree)


def _check_download_fits(model: str, weight_bytes: int, settings: dict[str, Any], asked: Quantization) -> None:
    """Refuse a model whose weights, of 16 bits unless they are quantised, would not fit even as `asked`."""
    free_bytes = machine.free_memory_bytes()
    recipes = {} if settings.get("quantization_config") else LEAST_BITS
    least_bytes: dict[str, int] = {recipe: int(weight_bytes * bits / 16) for recipe, bits in recipes.items()}
    try:
        check_weights_fit(model, least_bytes.get(asked, weight_bytes), free_bytes)
    except WeightsDoNotFitError as error:
        from llm_engine.families.table import FAMILIES  # it imports torch, which a warm start never does

        for recipe, size_bytes in least_bytes.items():
            if settings.get("model_type") in FAMILIES and size_bytes * _DOWNLOAD_MARGIN < free_bytes:
                remedy = f"--quantization {recipe} would make it fit, with weights of about {format_size(size_bytes)}"
                raise StartError(f"{error.problem}; {remedy}") from None
        raise
