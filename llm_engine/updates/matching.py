"""Match new tensors to a model's weights, and refuse any that do not fit."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from llm_engine.spec.errors import WeightsError


class Target(NamedTuple):
    """One of a model's weights, which a new tensor may replace."""

    key: str  # by which `write_weights` takes it; tied weights have the same
    shape: tuple[int, ...]
    dtype: torch.dtype  # whose range its values must lie in
    is_buffer: bool = False  # It may hold infinities.
    is_required: bool = True  # in a checkpoint


class UnusedNames:
    """The tensors of a model that are never read, such as a vision tower's, or the head of an embedding model."""

    def __init__(self, stored: Iterable[str], used: Iterable[str]) -> None:
        self._names = {"lm_head.weight", *stored}
        # A whole module counts, since it may have other names in memory than in the files.
        self._modules = set(map(_top_module, self._names)) - set(map(_top_module, used))

    def __contains__(self, name: str) -> bool:
        """Answer for a name that is not among those that are used."""
        return name in self._names or _top_module(name) in self._modules


class WeightNames(Protocol):
    """The names by which one model's weights may be given."""

    targets: dict[str, Target]
    unused: UnusedNames

    def rename(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, str, Tensor]]:
        """Yield (its name as given, its name among the targets, a tensor), fused or split as the targets are."""


def match_weights(names: WeightNames, tensors: Mapping[str, Tensor], is_checkpoint: bool) -> dict[str, Tensor]:
    """Return the tensors by their targets' keys. A checkpoint must have every weight, and may have other tensors."""
    matched: dict[str, Tensor] = {}
    given_as: dict[str, str] = {}
    for given, name, tensor in names.rename(tensors):
        if not (target := names.targets.get(name)):
            if not (is_checkpoint or name in names.unused):
                raise WeightsError(f"the model has no weight {given}{_advice(name, names)}")
            continue
        _check_form(given, tensor, target)
        if target.key not in matched:
            _check_values(given, tensor, target)
            matched[target.key], given_as[target.key] = tensor, given
        elif not _equal(tensor, matched[target.key]):
            raise WeightsError(
                f"{given_as[target.key]} and {given} are tied, or one weight, in this model, but their new values "
                "differ; give only one of them"
            )
    if is_checkpoint:
        for name, target in names.targets.items():
            if target.key not in matched and target.is_required:
                raise WeightsError(f"the folder has no tensor {name}; give only some weights as named tensors")
    if not matched:
        raise WeightsError("none of the weights that the model uses was given")
    return matched


def _top_module(name: str) -> str:
    return name.partition(".")[0]


def _advice(name: str, names: WeightNames) -> str:
    if "lora_" in name or ".base_layer." in name or name.startswith("base_model."):
        return "; merge the adapter into the model first, as PEFT's merge_and_unload does"
    close = get_close_matches(name, names.targets, n=1, cutoff=0.8)
    return f"; the nearest is {close[0]}" if close else ""


def _check_form(name: str, tensor: Tensor, target: Target) -> None:
    if tensor.shape != target.shape:
        raise WeightsError(f"{name} has the shape {list(tensor.shape)}, but the model's has {list(target.shape)}")
    if target.dtype.is_floating_point and not tensor.is_floating_point():
        raise WeightsError(f"{name} has the dtype {tensor.dtype}; give floating-point numbers")


def _check_values(name: str, tensor: Tensor, target: Target) -> None:
    if target.is_buffer or not tensor.numel():
        return
    least, greatest = torch.aminmax(tensor)
    limit = torch.finfo(target.dtype).max
    if not -limit <= least.item() <= greatest.item() <= limit:
        raise WeightsError(f"{name} holds NaN, infinity, or a value that is too large for {target.dtype}")


def _equal(first: Tensor, second: Tensor) -> bool:
    if first.dtype != second.dtype or first.device != second.device:
        return torch.equal(first.to(second), second)
    if first.data_ptr() == second.data_ptr() and first.stride() == second.stride():
        return True
    try:
        words = [each.view(torch.int64) for each in (first, second)]  # These are compared several times faster.
    except RuntimeError:  # Their rows are not whole words.
        words = [first, second]
    return torch.equal(*words)
