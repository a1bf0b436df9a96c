"""The planner's part for images: whether a model takes them, in what arithmetic, and what that costs."""

import json
from dataclasses import replace
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import msgspec
import xxhash

from llm_engine.backends.cpu.host import host_features, instructions_for
from llm_engine.checkpoint.files import Checkpoint
from llm_engine.checkpoint.json_files import optional_json
from llm_engine.config import EngineOptions
from llm_engine.disk_cache import cached_value, source_digest
from llm_engine.model_facts import ModelFacts
from llm_engine.planning.compute import ComputeConfig
from llm_engine.planning.sizing import MIB, MemoryNeeds
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import DTYPE_BYTES
from llm_engine.spec.images import Vision
from llm_engine.text.tokenizer import folder_tokenizer

MAX_IMAGE_TOKENS = 4096
"""Qwen's processors allow 16,384, for which the tower's attention alone would take 16 times as long."""
TOWER_VERSION = 1
"""Raise this whenever a change to `llm_engine.vision` changes any bit of an embedding."""
_LIBRARIES = ("numpy", "pillow", "torch", "transformers")
_LIBRARY_BYTES = 350 * MIB  # for torch and Transformers, which a worker on the tuned path imports only for images
_VECTOR_FEATURES = ("avx", "amx", "fma", "sse4a", "neon", "sve", "bf16")  # oneDNN and MKL choose kernels by these.


def read_vision(
    checkpoint: Checkpoint, facts: ModelFacts, options: EngineOptions, tokenizer: Path | None
) -> tuple[Vision | None, list[str]]:
    """Return how the model takes images, if it does, and notes for the user. `fit_vision` completes it."""
    if not options.max_images or checkpoint.pooling or not checkpoint.settings.get("vision_config"):
        return None, []
    if facts.decoder is None:
        return None, [text_only_note("the path through Transformers takes none")]
    max_tokens = min(MAX_IMAGE_TOKENS, (options.max_model_len or facts.context_tokens) // 2)
    vision = _described(checkpoint, max_tokens, tokenizer or checkpoint.folder)
    if isinstance(vision, str):
        return None, [text_only_note(vision)]
    if options.token_budget and options.token_budget <= image_token_budget(vision):
        raise StartError(
            f"--token-budget {options.token_budget} is too small for {options.model}, which computes the "
            f"{vision.max_tokens} tokens of an image in one step; raise it above that, or pass --max-images 0"
        )
    shrinks = vision.settings["shrinks"]
    return vision, [f"An image that would take more than {max_tokens:,} tokens is scaled down."] if shrinks else []


def text_only_note(cause: str) -> str:
    return f"This model is served without images: {cause}."


def image_token_budget(vision: Vision | None) -> int:
    """Return the tokens that a step must keep for an image, which cannot be cut if it sees all of itself."""
    return vision.max_tokens if vision and vision.bidirectional != "never" else 0


def fit_vision(vision: Vision, checkpoint: Checkpoint, compute: ComputeConfig) -> Vision:
    """Choose the dtypes, and give the fingerprint. The dtype of the embeddings does not depend on the host."""
    dtype: Literal["float32", "bfloat16"] = "bfloat16" if compute.dtype == "bfloat16" else "float32"
    if compute.device == "cuda":
        has_quick_bfloat16, processor = True, []
    else:
        has_quick_bfloat16 = compute.backend == "cpu" and instructions_for(compute.arithmetic).dot
        processor = sorted(name for name in host_features() if name.startswith(_VECTOR_FEATURES))
    tower_dtype = dtype if has_quick_bfloat16 else "float32"
    gpus = compute.arithmetic if compute.device == "cuda" else None
    versions = [TOWER_VERSION, *map(version, _LIBRARIES)]
    parts = [checkpoint.weights_id, vision.settings, dtype, tower_dtype, processor, gpus, versions]
    return replace(
        vision,
        dtype=dtype,
        tower_dtype=tower_dtype,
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


def _described(checkpoint: Checkpoint, max_tokens: int, tokenizer_folder: Path) -> Vision | str:
    """Return the tower's description, or why there is none. It is remembered, since it takes torch and Transformers."""
    try:
        if not (processor := _processor_settings(checkpoint.folder)):
            return "it has no preprocessor_config.json"
        tokenizer = folder_tokenizer(checkpoint.name, tokenizer_folder).json
    except StartError as error:
        return str(error)

    def compute() -> Vision | str:
        from llm_engine.vision.describe import describe_vision
        from llm_engine.vision.families.family import CannotSee

        token_ids = {token["content"]: token["id"] for token in msgspec.json.decode(tokenizer)["added_tokens"]}
        try:
            return describe_vision(checkpoint, processor, max_tokens, token_ids)
        except CannotSee as cause:
            return str(cause)
        except Exception as error:  # Transformers rejects a config with errors of many types.
            detail = " ".join(str(error).split())[:200]
            return f"Transformers cannot build its vision tower or image processor ({type(error).__name__}: {detail})"

    readers = source_digest("vision/*.py", "vision/families/*.py"), version("transformers")
    key = [
        checkpoint.weights_id,
        checkpoint.settings,
        processor,
        max_tokens,
        xxhash.xxh3_128_hexdigest(tokenizer.encode()),
    ]
    return cached_value("models", [key, readers], Vision | str, compute)  # type: ignore[arg-type]


def _processor_settings(folder: Path) -> dict[str, Any]:
    """Return the image processor's settings. Transformers 5 saves them within those of the whole processor."""
    nested = optional_json(folder / "processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else optional_json(folder / "preprocessor_config.json")
