"""This module chooses how a model is computed: the device, the number formats and the attention backend."""

from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from typing import Literal

from llm_engine.kernels.host import host_arithmetic
from llm_engine.planning.machine import Gpu
from llm_engine.spec.config import Backend, EngineOptions
from llm_engine.spec.errors import StartError
from llm_engine.spec.facts import ModelFacts
from llm_engine.spec.layout import DType

_TORCH_PATH_VERSION = 1  # raise it whenever a change to the torch models or backends changes their KV
_AMPERE = 8


@dataclass(frozen=True)
class ComputeConfig:
    """These are the fields of an `EngineConfig` that decide its arithmetic, with notes on them for the user."""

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
    backend = _backend(options, device, _flash_obstacle(options, facts, dtype, gpus), notes)
    # The tuned kernels widen weights as they read them, so float32 arithmetic needs no wider copy.
    widens = backend == "cpu" and facts.decoder is not None and dtype == "float32"
    weight_dtype = facts.stored_dtype if widens else dtype
    if weight_dtype not in (facts.stored_dtype, "float32") and not facts.weight_formats:
        notes.append(f"The checkpoint's {facts.stored_dtype} weights are rounded to {dtype}, as --dtype asks.")
    if backend == "cpu":
        arithmetic = host_arithmetic(dtype, weight_dtype, quantized=bool(facts.weight_formats))
    else:
        processor = "+".join(sorted({gpu.name for gpu in gpus})) if device == "cuda" else "cpu"
        arithmetic = f"{backend}/{processor}/torch-{version('torch')}/{_TORCH_PATH_VERSION}"
    block_size = 256 if backend == "flash" else 16  # flash-attn takes no smaller page
    return ComputeConfig(device, backend, dtype, weight_dtype, block_size, arithmetic, tuple(notes))


def _device(options: EngineOptions, gpus: int, workers: int, notes: list[str]) -> Literal["cpu", "cuda"]:
    if options.device == "cuda" and gpus < workers:
        remedy = "use fewer workers" if gpus else "install an NVIDIA driver and a CUDA build of torch"
        raise StartError(
            f"--device cuda needs a GPU for each worker ({workers}), but torch finds {gpus}; "
            f"{remedy}, or pass --device cpu"
        )
    if options.device == "cuda" or (
        options.device == "auto" and gpus >= workers and options.attention_backend != "cpu"
    ):
        notes.append("CUDA support is experimental.")
        if gpus > workers:
            notes.append(f"{gpus - workers} of {gpus} GPUs stay idle; raise --prefill, --decode or --tp to use them.")
        return "cuda"
    if 0 < gpus < workers:
        notes.append(f"Running on the CPU and leaving {gpus} GPU(s) idle: each of the {workers} workers needs its own.")
    return "cpu"


def _backend(options: EngineOptions, device: str, flash_obstacle: str | None, notes: list[str]) -> Backend:
    asked = options.attention_backend
    if asked is not None and asked != "reference" and (asked == "flash") != (device == "cuda"):
        raise StartError(f"the attention backend {asked} does not run on the device {device}; choose another")
    if asked == "flash" and flash_obstacle:
        raise StartError(f"the attention backend flash cannot be used: {flash_obstacle}")
    if asked is not None:
        return asked
    if device == "cpu":
        return "cpu"
    if flash_obstacle:
        notes.append(f"Attention uses the slow `reference` backend: {flash_obstacle}.")
        return "reference"
    return "flash"


def _flash_obstacle(options: EngineOptions, facts: ModelFacts, dtype: DType, gpus: list[Gpu]) -> str | None:
    """Say why flash-attn cannot be used, or return None if it can."""
    head_dim = facts.attention.head_dim
    if dtype == "float32":
        return "flash-attn needs --dtype bfloat16 or float16"
    if options.kv_cache_dtype == "int8":
        return "flash-attn cannot read the pages of --kv-cache-dtype int8"
    if head_dim % 8 or head_dim > 256:
        return f"flash-attn takes head sizes that are multiples of 8 up to 256, not {head_dim}"
    if any(gpu.generation < _AMPERE for gpu in gpus):
        return "flash-attn needs an Ampere GPU or a later one"
    if find_spec("flash_attn") is None:
        return "flash-attn is not installed; install clusterctl[flash]"
    return None
