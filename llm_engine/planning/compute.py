"""Choose how a model is computed: the device, the number formats and the attention backend."""

import re
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Literal

import msgspec

from llm_engine.backends.cpu.host import host_arithmetic
from llm_engine.config import Backend, EngineOptions
from llm_engine.layers.graph import Decoder
from llm_engine.model_facts import ModelFacts
from llm_engine.planning.gpu_sizing import gpus_needed
from llm_engine.planning.machine import Gpu
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import DType

_TORCH_PATH_VERSION = 1  # raise it whenever a change to the torch models or backends changes their KV
_TRITON_KERNEL_VERSION = 2  # likewise for the Triton kernels, which the reference backend does not use
_AMPERE = 8


@dataclass(frozen=True)
class ComputeConfig:
    """The fields of an `EngineConfig` that decide its arithmetic, with notes on them for the user."""

    device: Literal["cpu", "cuda"]
    backend: Backend
    dtype: DType
    weight_dtype: DType
    block_size: int
    arithmetic: str
    notes: tuple[str, ...]


def choose_compute(options: EngineOptions, facts: ModelFacts, gpus: list[Gpu], workers: int) -> ComputeConfig:
    """Follow the options where they are set, and otherwise take the fastest that this machine has."""
    notes: list[str] = []
    device = _device(options, len(gpus), workers, notes)
    dtype = facts.stored_dtype if options.dtype == "auto" else options.dtype
    if facts.is_encoder and device == "cpu" and options.dtype == "auto":
        dtype = "float32"  # Most processors have no quick 16-bit products.
    backend = "reference" if facts.is_encoder else _backend(options, facts, dtype, device, gpus, notes)
    # The tuned kernels widen weights as they read them, so float32 arithmetic needs no wider copy.
    widens = backend == "cpu" and facts.decoder is not None and dtype == "float32"
    weight_dtype = facts.stored_dtype if widens and not facts.needs_float32 else dtype
    if weight_dtype not in (facts.stored_dtype, "float32") and not facts.weight_formats:
        notes.append(f"The checkpoint's {facts.stored_dtype} weights are rounded to {dtype}, as --dtype asks.")
    if backend == "cpu":
        arithmetic = host_arithmetic(dtype, weight_dtype, bool(facts.weight_formats), options.instruction_set)
    else:
        processor = "+".join(sorted({gpu.name for gpu in gpus})) if device == "cuda" else "cpu"
        arithmetic = f"{backend}/{processor}/torch-{version('torch')}/{_TORCH_PATH_VERSION}"
    if backend in ("triton", "flash"):
        arithmetic += f"/triton-{_installed('triton')}/{_TRITON_KERNEL_VERSION}"
        if max(options.prefill_tp, options.decode_tp) > 1 and not options.enforce_eager:
            notes.append("Workers with tensor parallelism run without CUDA graphs, as with --enforce-eager.")
    block_size = 256 if backend == "flash" else 16  # flash-attn takes no smaller page
    return ComputeConfig(device, backend, dtype, weight_dtype, block_size, arithmetic, tuple(notes))


def _device(options: EngineOptions, gpus: int, workers: int, notes: list[str]) -> Literal["cpu", "cuda"]:
    needed = gpus_needed(options, workers)
    if options.device == "cuda" and gpus < needed:
        wanted = "a GPU" if needed == 1 else f"a GPU for each rank of tensor parallelism ({needed})"
        remedy = "use fewer workers" if gpus else "install an NVIDIA driver and a CUDA build of torch"
        raise StartError(f"--device cuda needs {wanted}, but torch finds {gpus}; {remedy}, or pass --device cpu")
    if options.device == "cuda" or (options.device == "auto" and gpus >= needed and options.attention_backend != "cpu"):
        notes.append("CUDA support is experimental.")
        return "cuda"
    if 0 < gpus < needed:
        notes.append(
            f"Running on the CPU and leaving {gpus} GPU(s) idle: with --tp, all {needed} ranks need their own."
        )
    return "cpu"


def _backend(
    options: EngineOptions, facts: ModelFacts, dtype: DType, device: str, gpus: list[Gpu], notes: list[str]
) -> Backend:
    asked = options.attention_backend
    if asked is not None and asked != "reference" and (asked == "cpu") != (device == "cpu"):
        raise StartError(f"the attention backend {asked} does not run on the device {device}; choose another")
    if device == "cpu":
        return asked or "cpu"
    # The flash backend leaves decode steps and all but attention to the Triton kernels.
    obstacles = {"triton": _triton_obstacle(options, facts, gpus)}
    obstacles["flash"] = obstacles["triton"] or _flash_obstacle(facts, dtype)
    if asked is not None:
        if obstacles.get(asked):
            raise StartError(f"the attention backend {asked} cannot be used: {obstacles[asked]}")
        return asked
    if obstacles["triton"]:
        notes.append(f"The model runs in plain torch, with the slow `reference` backend: {obstacles['triton']}.")
        return "reference"
    # Through Transformers, flash-attn would decode too, and a window keeps it off its fast path for that.
    slow_decode = facts.decoder is None and any(kv.window for kv in facts.layout.kv.values())
    return "triton" if obstacles["flash"] or slow_decode else "flash"


def _triton_obstacle(options: EngineOptions, facts: ModelFacts, gpus: list[Gpu]) -> str | None:
    """Say why the Triton kernels cannot be used, or return None if they can."""
    if options.kv_cache_dtype == "int8":
        return "the GPU kernels cannot read the pages of --kv-cache-dtype int8"
    if facts.decoder and (feature := _unsupported_feature(facts.decoder)):
        return f"the GPU kernels do not cover {feature}"
    if (head_dim := facts.layout.page.head_dim) > 256:
        return f"the GPU kernels take head sizes up to 256, not {head_dim}"
    if any(gpu.generation < _AMPERE for gpu in gpus):
        return "the GPU kernels need an Ampere GPU or a later one"
    if _installed("triton") is None:
        return "Triton is not installed, although a CUDA build of torch for Linux brings it"
    return None


def _unsupported_feature(decoder: Decoder) -> str | None:
    """Name something in the decoder that the GPU kernels do not cover, if there is anything."""
    for operation in (*decoder.preludes, *decoder.operations):
        if operation.cuda_options is None:
            return operation.title
        for field in msgspec.structs.fields(operation):
            is_set = not field.required and getattr(operation, field.name) != field.default
            if is_set and field.name not in operation.cuda_options:
                return f"{operation.title} with {field.name.replace('_', ' ')}"
    if any(len(sublayer.branches) > 1 or sublayer.factor for sublayer in decoder.sublayers):
        return "sublayers that stand side by side or scale the residual stream"
    return None


def _flash_obstacle(facts: ModelFacts, dtype: DType) -> str | None:
    """Say why flash-attn cannot be used, or return None if it can."""
    if dtype == "float32":
        return "flash-attn needs --dtype bfloat16 or float16"
    if (head_dim := facts.layout.page.head_dim) % 8:
        return f"flash-attn takes head sizes that are multiples of 8, not {head_dim}"
    # Later generations install a module of the same name, with another interface.
    if (found := _installed("flash-attn")) is None:
        return "flash-attn 2 is not installed; install clusterctl[flash]"
    if not (2, 8) <= tuple(map(int, re.findall(r"\d+", found)[:2])) < (3, 0):
        return f"flash-attn {found} is installed, but 2.8 or a later 2.x is needed; install clusterctl[flash]"
    return None


def _installed(distribution: str) -> str | None:
    """Return the version of a package without importing it, or None if it is not installed."""
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None
