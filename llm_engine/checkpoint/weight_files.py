"""Choose the files that hold a checkpoint's weights, as Transformers' `from_pretrained` chooses them."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from llm_engine.checkpoint.json_files import read_json
from llm_engine.spec.errors import StartError

# The first of these that exists is used, and any other is ignored.
ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def has_weight_files(names: Iterable[str]) -> bool:
    """Return whether any of these files holds weights in a format of Transformers."""
    return any(name.endswith(".safetensors") or name in ENTRY_FILES for name in names)


def entry_file(name: str, settings: dict[str, Any], exists: Callable[[str], bool]) -> str:
    """Return the one file of weights, or the index of several. Raise `StartError` if there is none."""
    configured = settings.get("transformers_weights")
    if configured is not None and not (isinstance(configured, str) and _is_inside(configured) and exists(configured)):
        raise StartError(f"config.json of {name} has the transformers_weights {configured!r}, but it has no such file")
    if entry := configured or next(filter(exists, ENTRY_FILES), None):
        return entry
    if exists("consolidated.safetensors") or exists("consolidated.safetensors.index.json"):
        raise mistral_format_error(name)
    raise StartError(
        f"{name} has no safetensors or PyTorch weights, such as {ENTRY_FILES[0]}; "
        "download them, or save the model with Transformers' save_pretrained"
    )


def listed_files(name: str, folder: Path, entry: str) -> list[str]:
    """Return the files that an entry file stands for, whether or not they exist."""
    if not entry.endswith(".index.json"):
        return [entry]
    try:
        if files := sorted(map(os.fspath, set(json.loads((folder / entry).read_bytes())["weight_map"].values()))):
            return files
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    raise StartError(f"{entry} of {name} is damaged; download it again")


def weight_files(name: str, folder: Path) -> list[Path]:
    """List the files that hold the weights in a folder. Raise `StartError` if one is missing."""
    entry = entry_file(name, read_json(folder / "config.json"), lambda file: (folder / file).is_file())
    files = [folder / file for file in listed_files(name, folder, entry)]
    if missing := [path.name for path in files if not path.exists()]:
        raise StartError(f"{name} is incomplete: {missing[0]} is missing; download it again")
    return files


def mistral_format_error(name: str) -> StartError:
    return StartError(
        f"{name} has its weights only in Mistral's own format (params.json and consolidated.safetensors), which is "
        "not read; use a copy in Transformers format, with config.json and model.safetensors"
    )


def _is_inside(file: str) -> bool:
    return not os.path.isabs(file) and os.path.normpath(file).split(os.sep)[0] != ".."
