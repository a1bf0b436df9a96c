"""The planner resolves what the user asked for into one config, which every worker and its replacements then obey."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from llm_engine.cache.layout import KVCacheDType, KVLayout
from llm_engine.checkpoint.files import Checkpoint, IsAdapterError
from llm_engine.checkpoint.generation_config import (
    decoding_notes,
    end_token_ids,
    sampling_defaults,
    stop_strings,
    token_rules,
)
from llm_engine.checkpoint.quantization.quantize import QUANTIZER_VERSION
from llm_engine.checkpoint.source.find import fetch_tokenizer
from llm_engine.config import Backend, EngineConfig, EngineOptions, InstructionSet, Quantization
from llm_engine.fingerprint import fingerprint
from llm_engine.model_facts import ModelFacts
from llm_engine.planning import machine
from llm_engine.planning.adapters import base_options, check_adapters, import_adapter, name_base
from llm_engine.planning.compute import choose_compute
from llm_engine.planning.download import check_options_suit, find_checkpoint
from llm_engine.planning.encoders import encoder_options
from llm_engine.planning.facts import model_facts
from llm_engine.planning.gpu_sizing import MeasureWorker, gpu_pool_budget, share_gpus
from llm_engine.planning.host_memory import NO_OTHER_PARTS, HostMemory, OtherParts, memory_limit_bytes
from llm_engine.planning.images import fit_vision, image_token_budget, read_vision, text_only_note, with_tower
from llm_engine.planning.quantization import rank_weight_bytes, with_quantization
from llm_engine.planning.sizing import MemoryNeeds, WeightsDoNotFitError, cpu_process_bytes, pool_blocks, sequence_limit
from llm_engine.planning.speculation import draft_bytes, plan_draft_model, with_speculation
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import DTYPE_BYTES
from llm_engine.spec.images import Vision
from llm_engine.spec.sizes import format_size

_TOKEN_BUDGETS = {"cpu": 256, "cuda": 2048}
_MAX_NUM_SEQS = 256
_SMALLER_WEIGHTS: tuple[dict[str, Any], ...] = (  # the most exact first
    {"dtype": "bfloat16"},
    {"quantization": "int8"},
    {"quantization": "int4"},
)


def plan_engine(
    options: EngineOptions,
    workers: int = 1,
    progress: Callable[[str], None] = lambda message: None,
    measure: MeasureWorker | None = None,
    others: OtherParts = NO_OTHER_PARTS,
) -> EngineConfig:
    """Download and check the model, and size it for `workers` workers or ranks on this host. Raises `StartError`.

    On a GPU, `measure` finds the memory that a step needs. Without it, that is estimated.
    """
    _check_options(options)
    sources = check_adapters(options, progress)
    draft = plan_draft_model(options, lambda own: plan_engine(own, progress=progress))
    others = others._replace(size_bytes=others.size_bytes + draft_bytes(draft, workers))
    try:
        config = _plan_model(options, workers, progress, measure, others)
    except IsAdapterError:
        base = base_options(options, progress)
        try:
            config = _plan_model(base, workers, progress, measure, others)
        except StartError as error:
            raise StartError(f"{options.model} is an adapter for {base.model}: {error}; {name_base(options)}") from None
        own = import_adapter(config, options.model, options.model, progress, options.revision)
        config = replace(config, default_adapter=own)
    config = config if config.is_encoder else with_speculation(config, options, draft)
    return replace(config, adapters=tuple(import_adapter(config, *each, progress) for each in sources.items()))


def _plan_model(
    options: EngineOptions,
    workers: int,
    progress: Callable[[str], None],
    measure: MeasureWorker | None,
    others: OtherParts,
) -> EngineConfig:
    """Plan for a whole model, without its adapters."""
    limit_bytes = memory_limit_bytes(options.memory)
    if max(options.prefill_tp, options.decode_tp) > workers:
        raise StartError("tensor parallelism needs a process for each rank; start a cluster with --tp")
    tokenizer = None if options.tokenizer is None else fetch_tokenizer(options.tokenizer, None, progress)
    checkpoint = find_checkpoint(options, progress)
    facts = model_facts(checkpoint)
    if facts.is_encoder:
        options, notes = encoder_options(options, facts)
        facts, measure = replace(facts, notes=tuple(notes)), None
    check_options_suit(options, facts)
    facts = facts.for_context(options.max_model_len)
    if checkpoint.pooling and checkpoint.pooling.max_tokens and not options.max_model_len:
        facts = replace(facts, context_tokens=min(facts.context_tokens, checkpoint.pooling.max_tokens))
    gpus = [] if options.device == "cpu" else [gpu for gpu in machine.find_gpus() if gpu.id not in others.busy_gpus]
    free_bytes = machine.free_memory_bytes() if others.free_bytes is None else others.free_bytes
    memory = HostMemory(free_bytes, machine.total_memory_bytes(), limit_bytes, others)
    vision, vision_notes = read_vision(checkpoint, facts, options, tokenizer, progress)
    plan_with = partial(_plan, workers, memory, gpus, checkpoint, facts)

    def plan(options: EngineOptions, measured_bytes: list[int] | None = None) -> EngineConfig:
        notes = vision_notes
        if vision:
            with suppress(StartError):  # If the cause is not memory, the plan without images raises it again.
                return _noted(plan_with(vision, options, measured_bytes), notes)
            remedy = "give it more memory, or use fewer workers"
            notes = [text_only_note(f"its vision tower does not fit in memory beside it; {remedy}")]
        return _noted(plan_with(None, options, measured_bytes), notes)

    def plan_on_any_device() -> EngineConfig:
        try:
            config = plan(options, [0] * len(gpus) if measure else None)
            if config.device == "cuda" and measure:
                return plan(options, measure(replace(config, vision=None), gpus, progress))
            return config
        except WeightsDoNotFitError as error:
            if options.device != "auto" or not 0 < len(gpus) < workers:
                raise
            config = plan(replace(options, device="cpu"))
            return _noted(config, [f"Running on the CPU and leaving the GPUs idle: {error.problem}."])

    try:
        config = plan_on_any_device()
    except WeightsDoNotFitError as error:
        for change in ({}, *_SMALLER_WEIGHTS):
            try:
                size = format_size(plan(replace(options, **change)).weight_bytes)
            except StartError:
                continue
            if not change:  # These plans only estimate a step, and its measured size is what did not fit.
                break
            flag = " ".join(f"--{name} {value}" for name, value in change.items())
            raise StartError(f"{error.problem}; {flag} would make it fit, with weights of {size}") from None
        raise
    if tokenizer is None:
        return config
    end_ids = end_token_ids(checkpoint, facts.vocab_size, tokenizer)
    return replace(config, tokenizer=options.tokenizer, tokenizer_folder=str(tokenizer), eos_token_ids=end_ids)


def _plan(
    workers: int,
    memory: HostMemory,
    gpus: list[machine.Gpu],
    checkpoint: Checkpoint,
    stored: ModelFacts,
    vision: Vision | None,
    options: EngineOptions,
    measured_bytes: list[int] | None = None,
) -> EngineConfig:
    """Choose the formats and the arithmetic, and size the KV pool for the memory that the weights leave."""
    facts, quantization = with_quantization(options, stored)
    quantizer_version = None if facts.weight_formats == stored.weight_formats else QUANTIZER_VERSION
    degrees = options.prefill_tp, options.decode_tp
    compute = choose_compute(options, facts, gpus, workers)
    layout = KVLayout(facts.caches, compute.dtype, compute.block_size, int8=options.kv_cache_dtype == "int8")
    vision = vision and fit_vision(vision, compute)
    image_tokens = image_token_budget(vision)
    token_budget = options.token_budget or _TOKEN_BUDGETS[compute.device] + image_tokens
    rank_bytes = {n: rank_weight_bytes(options.model, facts, compute.weight_dtype, n) for n in {1, *degrees}}
    maps_weights = compute.backend == "cpu" and facts.decoder is not None
    path = "fallback" if facts.decoder is None else "tuned" if maps_weights else "torch"
    needs = MemoryNeeds(
        model=options.model,
        layout=layout.split(min(degrees)),
        weight_bytes=max(rank_bytes[min(degrees)]),
        shared_weight_bytes=sum(sum(rank_bytes[n]) for n in set(degrees)) if maps_weights else None,
        vocab_size=0 if facts.is_encoder else facts.vocab_size,  # for a step's logits
        sequence_tokens=options.max_model_len or facts.context_tokens,
        token_budget=token_budget,
        max_num_seqs=min(options.max_num_seqs or _MAX_NUM_SEQS, token_budget - image_tokens),  # each takes a token
        process_bytes=cpu_process_bytes(path, max(degrees), token_budget, facts.vocab_size),
    )
    if vision and compute.device == "cpu":
        needs = with_tower(needs, vision)
    ranks_per_gpu, share_weights, gpu_blocks = 1, False, {}
    notes = [*facts.notes, *compute.notes]
    if checkpoint.pooling and checkpoint.pooling.is_assumed:
        notes.append(f"{options.model} has no modules.json, so a vector is the mean of its tokens' hidden states.")
    if compute.device == "cuda":
        ranks_per_gpu, share_weights, gpu_notes = share_gpus(gpus, workers)
        if facts.is_encoder:  # Each of its workers has a copy of the weights.
            share_weights, gpu_notes = False, []
        notes += gpu_notes
        for index, gpu in enumerate(gpus):
            measured = measured_bytes[index] if measured_bytes else None
            tower_bytes = ranks_per_gpu * (vision.weight_bytes + vision.work_bytes) if vision else 0
            left = gpu._replace(free_bytes=gpu.free_bytes - tower_bytes)
            budget = gpu_pool_budget(needs, left, options, ranks_per_gpu, share_weights, measured)
            gpu_blocks[gpu.id] = pool_blocks(needs, budget, options.num_blocks)
        num_blocks = min(gpu_blocks.values())  # A request may come to any of them.
    else:
        num_blocks = pool_blocks(needs, memory.cpu_pool_budget(needs, workers), options.num_blocks)
    max_model_len = sequence_limit(needs, num_blocks, explicit=options.max_model_len is not None)
    pool_bytes = num_blocks * needs.layout.block_bytes if compute.device == "cpu" else None
    store_bytes, planned_bytes = memory.after_workers(needs, workers, pool_bytes)
    return EngineConfig(
        model=options.model,
        folder=str(checkpoint.folder),
        weights_id=checkpoint.weights_id,
        pooling=checkpoint.pooling,
        weight_dtype=compute.weight_dtype,
        decoder=facts.decoder,
        layout=layout,
        vocab_size=facts.vocab_size,
        eos_token_ids=end_token_ids(checkpoint, facts.vocab_size),
        device=compute.device,
        backend=compute.backend,
        arithmetic=compute.arithmetic,
        fingerprint=fingerprint(
            checkpoint, facts, layout, compute.weight_dtype, compute.arithmetic, degrees, quantizer_version
        ),
        max_model_len=max_model_len,
        token_budget=token_budget,
        max_num_seqs=needs.max_num_seqs,
        num_blocks=num_blocks,
        prefix_cache=options.prefix_cache,
        sampling_defaults=sampling_defaults(checkpoint),
        token_rules=token_rules(checkpoint, facts.vocab_size),
        stop_strings=stop_strings(checkpoint),
        notes=(*notes, *decoding_notes(checkpoint), *_notes(options, facts, needs, max_model_len, gpus)),
        ranks_per_gpu=ranks_per_gpu,
        share_weights=share_weights,
        prefill_tp=options.prefill_tp,
        decode_tp=options.decode_tp,
        weight_formats=facts.weight_formats,
        quantization=quantization,
        quantizer_version=quantizer_version,
        enforce_eager=options.enforce_eager,
        store_bytes=store_bytes,
        planned_bytes=planned_bytes,
        has_fixed_pool=compute.device == "cuda" or options.num_blocks is not None,
        gpu_blocks=gpu_blocks,
        weight_bytes=sum(rank_bytes[1]),
        vision=vision,
        max_images=options.max_images if vision else 0,
    )


def _noted(config: EngineConfig, notes: list[str]) -> EngineConfig:
    return replace(config, notes=(*config.notes, *notes))


def _check_options(options: EngineOptions) -> None:
    for name in ("max_model_len", "token_budget", "max_num_seqs", "num_blocks", "prefill_tp", "decode_tp"):
        value, least = getattr(options, name), 2 if name == "max_model_len" else 1
        if value is not None and (type(value) is not int or value < least):
            raise StartError(f"--{name.replace('_', '-')} must be a whole number of at least {least}, not {value!r}")
    if type(options.max_images) is not int or options.max_images < 0:
        raise StartError(f"--max-images must be a whole number of at least 0, not {options.max_images!r}")
    if not 0 < options.gpu_memory_utilization <= 1:
        raise StartError(f"--gpu-memory-utilization must be above 0 and at most 1: {options.gpu_memory_utilization}")
    for name, value, choices in (
        ("--device", options.device, ("auto", "cpu", "cuda")),
        ("--dtype", options.dtype, ("auto", *DTYPE_BYTES)),
        ("--kv-cache-dtype", options.kv_cache_dtype, get_args(KVCacheDType)),
        ("--quantization", options.quantization, get_args(Quantization)),
        ("--draft-quantization", options.draft_quantization, get_args(Quantization)),
        ("--instruction-set", options.instruction_set or "generic", get_args(InstructionSet)),
        ("the attention backend", options.attention_backend or "cpu", get_args(Backend)),
    ):
        if value not in choices:
            raise StartError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _notes(
    options: EngineOptions, facts: ModelFacts, needs: MemoryNeeds, max_model_len: int, gpus: list[machine.Gpu]
) -> list[str]:
    """List what the user should be told at start."""
    notes, layout = [], needs.layout
    if facts.decoder is None and not facts.is_encoder:
        notes.append(
            f"The tuned decoder does not cover {facts.fallback_reason}, so this model takes the slower path through "
            "Transformers, where answers on different routes agree only within rounding."
        )
    if layout.padded_layers:
        waste = layout.padded_layers / (len(layout.groups) * layout.group_size)
        notes.append(
            f"The layers do not divide evenly into groups of {layout.group_size}, so the KV cache is padded with "
            f"{layout.padded_layers} more, which wastes {waste:.0%} of it."
        )
    if max_model_len < needs.sequence_tokens:
        notes.append(
            f"Sequences are limited to {max_model_len:,} tokens, not the model's {needs.sequence_tokens:,}, "
            "since the KV pool holds no more; free memory, or raise --memory or --num-blocks."
        )
    if not gpus and machine.has_gpu_driver():
        cause = "--device cpu was given" if options.device == "cpu" else "torch cannot use them; install a CUDA build"
        notes.append(f"This machine's GPUs stay idle: {cause}.")
    return notes
