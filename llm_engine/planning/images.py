"""The planner's part for images: whether a model takes them, in what arithmetic, and what that costs."""

import json
from dataclasses import replace
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from llm_engine.backends.cpu.host import KERNEL_VERSION, host_features, instructions_for, is_intel
from llm_engine.checkpoint.files import Checkpoint
from llm_engine.checkpoint.gguf.files import cache_key
from llm_engine.checkpoint.source.find import Progress
from llm_engine.config import EngineConfig, EngineOptions
from llm_engine.disk_cache import cached_value, source_digest
from llm_engine.model_facts import ModelFacts
from llm_engine.planning.compute import ComputeConfig
from llm_engine.planning.download import download_vision_files
from llm_engine.planning.sizing import MIB, MemoryNeeds
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import DTYPE_BYTES
from llm_engine.spec.images import Vision
from llm_engine.spec.sizes import format_size
from llm_engine.text.tokenizer import folder_tokenizer
from llm_engine.vision.gguf.files import TextHalf, local_projectors, read_text_half
from llm_engine.vision.processor_files import PROCESSOR_FILE, processor_settings

MAX_IMAGE_TOKENS = 4096
"""Qwen's processors allow 16,384, for which the tower's attention alone would take 16 times as long."""
TOWER_VERSION = 1
"""Raise this whenever a change to `llm_engine.vision` changes any bit of an embedding."""
_LIBRARIES = ("numpy", "pillow", "torch", "transformers")
_LIBRARY_BYTES = 350 * MIB  # for torch and Transformers, which a worker on the tuned path imports only for images
_VECTOR_FEATURES = ("avx", "amx", "fma", "sse4a", "neon", "sve", "bf16")  # oneDNN and MKL choose kernels by these.


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[dict[str, Any]]


_Positive = Annotated[float, msgspec.Meta(gt=0)]
_RGB = msgspec.Meta(min_length=3, max_length=3)
_Size = int | list[int] | dict[str, int | None] | None


class _ProcessorFile(msgspec.Struct):
    """Transformers checks none of these when it reads them. A wrong one fails each image, or is taken for another."""

    image_mean: float | Annotated[list[float], _RGB] | None = None
    image_std: _Positive | Annotated[list[_Positive], _RGB] | None = None
    rescale_factor: _Positive | None = None
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)] | None = None  # Pillow's filters
    do_normalize: bool | None = None
    do_rescale: bool | None = None
    do_resize: bool | None = None
    do_image_splitting: bool | None = None
    size: _Size = None
    max_image_size: _Size = None
    patch_size: _Size = None
    temporal_patch_size: int | None = None
    merge_size: int | None = None
    pooling_kernel_size: int | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    max_soft_tokens: int | None = None


def read_vision(
    checkpoint: Checkpoint, facts: ModelFacts, options: EngineOptions, tokenizer: Path | None, progress: Progress
) -> tuple[Vision | None, list[str]]:
    """Return how the model takes images, if it does, and notes for the user. `fit_vision` completes it."""
    if not options.max_images or checkpoint.pooling:
        return None, []
    half = read_text_half(checkpoint.folder) if checkpoint.gguf else None
    if not (half or checkpoint.settings.get("vision_config")):
        return None, []
    if facts.decoder is None:
        return None, [text_only_note("the path through Transformers takes none")]
    max_tokens = min(MAX_IMAGE_TOKENS, (options.max_model_len or facts.context_tokens) // 2)
    try:
        download_vision_files(options, checkpoint, progress)
        vision = _described(checkpoint, half, max_tokens, tokenizer)
    except StartError as error:
        vision = str(error)
    if isinstance(vision, str):
        return None, [text_only_note(vision)]
    if options.token_budget and options.token_budget <= image_token_budget(vision):
        raise StartError(
            f"--token-budget {options.token_budget} is too small for {options.model}, which computes the "
            f"{vision.max_tokens} tokens of an image in one step; raise it above that, or pass --max-images 0"
        )
    shrinks = vision.settings["shrinks"]
    return vision, [f"An image that would take more than {max_tokens:,} tokens is scaled down."] if shrinks else []


def describe_images(config: EngineConfig) -> str:
    """Say what a model with vision takes, and in what arithmetic."""
    assert config.vision
    tower = f"the tower takes {format_size(config.vision.weight_bytes)} in {config.vision.tower_dtype}"
    return f"up to {config.max_images:,} a request, of up to {config.vision.max_tokens:,} tokens each; {tower}"


def text_only_note(cause: str) -> str:
    return f"This model is served without images: {cause}."


def image_token_budget(vision: Vision | None) -> int:
    """Return the tokens that a step must keep for an image, which cannot be cut if it sees all of itself."""
    return vision.max_tokens if vision and vision.bidirectional != "never" else 0


def fit_vision(vision: Vision, compute: ComputeConfig) -> Vision:
    """Choose the dtypes, and give the fingerprint. The dtype of the embeddings does not depend on the host."""
    dtype: Literal["float32", "bfloat16"] = "bfloat16" if compute.dtype == "bfloat16" else "float32"
    if compute.device == "cuda":
        has_quick_bfloat16, processor = True, compute.arithmetic
    else:
        has_quick_bfloat16 = compute.backend == "cpu" and _has_quick_bfloat16(compute.arithmetic)
        processor = "+".join(sorted(name for name in host_features() if name.startswith(_VECTOR_FEATURES)))
    tower_dtype = dtype if has_quick_bfloat16 else "float32"
    arithmetic = "/".join([tower_dtype, processor, *map(version, _LIBRARIES), f"{KERNEL_VERSION}.{TOWER_VERSION}"])
    terms = {name: vision.settings[name] for name in ("tower_id", "model", "processor")}
    parts = [terms, dtype, arithmetic]
    return replace(
        vision,
        dtype=dtype,
        tower_dtype=tower_dtype,
        arithmetic=arithmetic,
        fingerprint=sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest(),
        weight_bytes=vision.weight_bytes // DTYPE_BYTES["float32"] * DTYPE_BYTES[tower_dtype],
        work_bytes=vision.work_bytes + (_LIBRARY_BYTES if compute.backend == "cpu" else 0),
    )


def with_tower(needs: MemoryNeeds, vision: Vision) -> MemoryNeeds:
    """Add what a tower on the CPU takes. Any worker may have to encode an image."""
    needs = replace(needs, process_bytes=needs.process_bytes + vision.work_bytes)
    if needs.shared_weight_bytes is None:
        return replace(needs, weight_bytes=needs.weight_bytes + vision.weight_bytes)
    return replace(needs, shared_weight_bytes=needs.shared_weight_bytes + vision.weight_bytes)


def _has_quick_bfloat16(arithmetic: str) -> bool:
    """On Intel the decoder's kernels pass bfloat16 products over, but oneDNN has other instructions for them."""
    isa = instructions_for(arithmetic)
    return isa.dot or (is_intel() and "avx512f" in isa.features and "avx512bf16" in host_features())


def _described(checkpoint: Checkpoint, half: TextHalf | None, max_tokens: int, tokenizer: Path | None) -> Vision | str:
    """Return the tower's description, or why there is none. It is remembered, since it takes torch and Transformers."""
    projectors = local_projectors(checkpoint.folder) if half else []
    processor = {} if half else processor_settings(checkpoint.folder)
    if not (projectors or processor):
        return "no mmproj file lies beside it" if half else f"it has no {PROCESSOR_FILE}"
    try:
        msgspec.convert(processor, _ProcessorFile)
    except msgspec.ValidationError as error:
        return f"its image processor has a wrong setting ({error})"
    if half and not tokenizer:
        added_tokens = half.added_tokens
    else:
        resolved = folder_tokenizer(checkpoint.name, tokenizer or checkpoint.folder)
        listed = msgspec.json.decode(resolved.json, type=_TokenizerFile).added_tokens
        added_tokens = {token["content"]: token["id"] for token in listed}

    def compute() -> Vision | str:
        from llm_engine.vision.describe import Describer

        describer = Describer(checkpoint, added_tokens, max_tokens)
        return describer.of_projectors(projectors, half) if half else describer.of_folder(processor)

    files = [checkpoint.weights_id, checkpoint.settings, processor, *map(cache_key, projectors)]
    readers = [source_digest("vision/**/*.py"), version("transformers")]
    key = [files, added_tokens, max_tokens, readers]
    return cached_value("models", key, Vision | str, compute)  # type: ignore[arg-type]
