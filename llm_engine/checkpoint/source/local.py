"""Tell a path from a hub id, and say what is wrong with a path that holds no model."""

import os
import re
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from posixpath import basename, dirname

from llm_engine.checkpoint.gguf.files import gguf_files, gguf_models
from llm_engine.checkpoint.weight_files import has_weight_files, mistral_format_error
from llm_engine.spec.errors import StartError

_MAX_LISTED = 8
_CONFIGS = ("config.json", "adapter_config.json")


def find_local(model: str, revision: str | None) -> Path | None:
    """Return the folder or the first GGUF file that `model` names, or None if it may be a hub id."""
    path = Path(os.path.expanduser(model))
    if model and (os.path.isdir(path) or os.path.isfile(path)):
        kind = "folder" if path.is_dir() else "file"
        if revision is not None:
            raise StartError(f"--revision applies to a hub model, but {model} is a {kind}; leave it out")
        return _in_folder(model, path.resolve()) if path.is_dir() else _first_gguf_file(path)
    if not means_path(model, Path.cwd()):
        return None
    kind = "file" if model.lower().endswith(".gguf") else "folder"
    if similar := get_close_matches(path.name, _entries(path.parent), n=1):
        raise StartError(f"there is no {kind} {model}; did you mean {path.parent / similar[0]}?")
    raise StartError(f"there is no {kind} {model}; give a checkpoint's folder, a GGUF file, a hub id or REPO:TYPE")


def means_path(model: str, working_folder: Path) -> bool:
    """Return whether a name that is not on the disk was meant as a path, and so is not worth a try at the hub."""
    repository, colon, _ = model.partition(":")
    if model.startswith(("/", ".", "~")) or (not colon and model.lower().endswith(".gguf")):
        return True
    owner, slash, name = repository.partition("/")
    if not slash or not os.path.isdir(working_folder / owner):
        return False
    if "/" in name or name.startswith("checkpoint-"):
        return True
    return any(_is_typo(name, entry) for entry in _entries(working_folder / owner))


def no_config_error(model: str, files: Collection[str]) -> StartError:
    """Return the error for a folder or a repository without a config.json. `files` are those at any depth."""
    if "params.json" in files and any(name.startswith("consolidated") for name in files):
        return mistral_format_error(model)
    subfolders = {dirname(name) for name in files if dirname(name) and basename(name) in _CONFIGS}
    if not subfolders:
        return StartError(f"{model} has no config.json; give a checkpoint in Transformers format, or a GGUF file")
    latest = sorted(subfolders, key=lambda name: (_numbers(name), name))[-_MAX_LISTED:]
    listed = ", ".join(["...", *latest] if len(subfolders) > len(latest) else latest)
    return StartError(f"{model} has no config.json, but holds checkpoints; give the folder of one: {listed}")


def _in_folder(model: str, folder: Path) -> Path:
    """Return the folder, or else its one GGUF model if it has no other weights."""
    names = _entries(folder)
    models = [] if has_weight_files(names) else gguf_models(names)
    if len(models) > 1:
        raise StartError(f"{model} holds several GGUF models; give the path of one: {', '.join(models)}")
    if models:
        return _first_gguf_file(folder / models[0])
    if not any(name in names for name in _CONFIGS):
        # The second pattern finds the snapshots in a model's folder of the hub's cache.
        configs = [path for pattern in ("*/*config.json", "snapshots/*/config.json") for path in folder.glob(pattern)]
        raise no_config_error(model, [*names, *(path.relative_to(folder).as_posix() for path in configs)])
    return folder


def _first_gguf_file(path: Path) -> Path:
    # The parts of a split model, and a projector, are found by name, which a link into the hub's cache would lose.
    keeps_name = len(gguf_files(path)) > 1 or any("mmproj" in name.lower() for name in _entries(path.parent))
    path = path.parent.resolve() / path.name if keeps_name else path.resolve()
    first = gguf_files(path)[0]
    if not first.is_file():
        raise StartError(f"{path} is incomplete: {first.name} is missing; download it into the same folder")
    return first


def _is_typo(typed: str, name: str) -> bool:
    """Return whether a letter is missing, added or misplaced.

    Downloads are often kept as OWNER/NAME, so another letter or number means another model, as in 1b-it and 4b-pt.
    """
    short, long = sorted((typed.lower(), name.lower()), key=len)
    if len(short) == len(long):
        is_close = sorted(short) == sorted(long)
    else:
        is_close = any(long[:index] + long[index + 1 :] == short for index in range(len(long)))
    return is_close and _numbers(typed) == _numbers(name)


def _entries(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (OSError, ValueError):
        return []


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]
