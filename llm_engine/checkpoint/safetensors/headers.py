"""Read the headers of a checkpoint's files, and find the quantised matrices among their tensors."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np

from llm_engine.checkpoint.safetensors.fused_experts import ExpertView, split_fused_experts
from llm_engine.checkpoint.safetensors.schemes import Contradiction, Load, Scheme
from llm_engine.checkpoint.safetensors.tensor_files import TensorFiles
from llm_engine.checkpoint.tensors import TensorHeader
from llm_engine.spec.errors import StartError


@dataclass(frozen=True)
class QuantizedModule:
    """A module's tensors, its `parts`, together store the matrix that `header` describes."""

    scheme: Scheme
    header: TensorHeader
    parts: dict[str, TensorHeader]  # by the last part of their names


def read_headers(
    name: str, files: TensorFiles, schemes: list[Scheme], model_type: object = None
) -> tuple[dict[str, TensorHeader], dict[str, QuantizedModule], dict[str, ExpertView]]:
    """Return the tensors as if none were quantised or fused, then the quantised modules, and the views of experts."""
    slices = {tensor: files.get_slice(tensor) for tensor in files.names}
    tensors = {tensor: TensorHeader(each.get_dtype(), tuple(each.get_shape())) for tensor, each in slices.items()}

    def load(module: str, part: str) -> np.ndarray:
        return files.get_tensor(f"{module}.{part}")

    views = split_fused_experts(tensors, model_type)
    modules: dict[str, dict[str, TensorHeader]] = defaultdict(dict)
    for tensor, header in tensors.items():
        module, _, part = tensor.rpartition(".")
        modules[module][part] = header
    quantized = {
        module: _fit(name, module, parts, fitting, partial(load, module))
        for module, parts in modules.items()
        if (fitting := [scheme for scheme in schemes if scheme.stores(parts)])
    }
    if schemes and not quantized:
        raise StartError(f"{name} has a quantization_config, but no tensors stored as it says; {_REMEDY}")
    for module, each in quantized.items():
        for part in each.parts.keys() - {"bias"}:
            del tensors[f"{module}.{part}"]
        tensors[f"{module}.weight"] = each.header
    return tensors, quantized, views


def contradiction(name: str, module: str, problem: Contradiction) -> StartError:
    """Return the error for a module that is damaged, or at odds with the config."""
    return StartError(f"{name} is damaged or does not match its quantization_config: in {module}, {problem}; {_REMEDY}")


_REMEDY = "download it again, with the config.json that belongs to it"


def _fit(name: str, module: str, parts: dict[str, TensorHeader], schemes: list[Scheme], load: Load) -> QuantizedModule:
    """Take the first scheme that the module's tensors fit. A config may have several, for different modules."""
    problems = []
    for scheme in schemes:
        try:
            return QuantizedModule(scheme, scheme.describe(parts, load), parts)
        except Contradiction as problem:
            problems.append(problem)
    raise contradiction(name, module, problems[0])
