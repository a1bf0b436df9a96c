"""This module finds a checkpoint's files: on the disk, in the hub's cache, or by downloading them."""

import os
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from llm_engine.checkpoint.files import check_not_adapter, check_supported, read_json, weight_files
from llm_engine.checkpoint.gguf.names import gguf_files, gguf_models, matching_models, type_choices
from llm_engine.checkpoint.hub import download_files, repository_files
from llm_engine.spec.errors import StartError

SizeCheck = Callable[[int, dict[str, Any]], None]
Progress = Callable[[str], None]

_VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json"]
_SMALL_FILES = [
    *_VOCABULARIES,
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
]


def fetch_checkpoint(
    model: str, revision: str | None, progress: Progress, check_size: SizeCheck = lambda size_bytes, settings: None
) -> Path:
    """Return the folder of `model`, or its first GGUF file. The hub is asked only if the cache lacks something.

    Before weights are downloaded, `check_size` may refuse them. It is told the least memory that they can take as
    they are stored, and the content of config.json.
    """
    path = Path(os.path.expanduser(model))
    if model and (os.path.isdir(path) or os.path.isfile(path)):
        kind = "folder" if path.is_dir() else "file"
        if revision is not None:
            raise StartError(f"--revision applies to a hub model, but {model} is a {kind}; leave it out")
        return _in_folder(model, path.resolve()) if path.is_dir() else _first_gguf_file(path)
    repository, colon, wanted = model.partition(":")
    if model.startswith(("/", ".", "~")) or (not colon and model.lower().endswith(".gguf")):
        kind = "file" if model.lower().endswith(".gguf") else "folder"
        raise StartError(f"there is no {kind} {model}; give a checkpoint's folder, a GGUF file, a hub id or REPO:TYPE")
    snapshot = cached_snapshot(repository, revision, [] if colon else _SMALL_FILES)
    if found := snapshot and (_complete_gguf(snapshot, wanted) if colon else _complete_checkpoint(snapshot)):
        return found
    if snapshot and not colon and (snapshot / "adapter_model.safetensors").exists():
        check_not_adapter(model, os.listdir(snapshot))
    progress(f"Downloading {model}")
    with explained(repository, revision, "--model"):
        if not colon:
            return _download(model, revision, check_size)
        from llm_engine.checkpoint.gguf.hub import download_gguf

        return download_gguf(repository, wanted, revision, check_size)


def fetch_tokenizer(tokenizer: str, revision: str | None, progress: Progress) -> Path:
    """Return the folder of the tokenizer that `--tokenizer` names. No weights are downloaded."""
    folder: Path | None = Path(os.path.expanduser(tokenizer))
    if not (tokenizer and folder and os.path.isdir(folder)):
        if tokenizer.startswith(("/", ".", "~")) or os.path.exists(tokenizer):
            raise StartError(f"--tokenizer: there is no folder {tokenizer}; give one with tokenizer.json, or a hub id")
        if (cached := cached_snapshot(tokenizer, revision, _SMALL_FILES)) and has_vocabulary(cached):
            folder = cached
        else:
            progress(f"Downloading the tokenizer of {tokenizer}")
            with explained(tokenizer, revision, "--tokenizer"):
                names = small_files(repository_files(tokenizer, revision))
                folder = download_files(tokenizer, revision, names) if names else None
    if not (folder and has_vocabulary(folder)):
        raise StartError(f"--tokenizer: {tokenizer} has no tokenizer files; give a model that has a tokenizer.json")
    return folder.resolve()


def snapshot_commit(path: Path) -> str | None:
    """Return the commit that a path in the hub's cache belongs to, even on another host."""
    return next((each.name for each in (path, *path.parents) if each.parent.name == "snapshots"), None)


def _in_folder(model: str, folder: Path) -> Path:
    """Return the folder, or else its one GGUF model if it has no safetensors files."""
    models = [] if any(folder.glob("*.safetensors")) else gguf_models(each.name for each in folder.glob("*"))
    if len(models) > 1:
        raise StartError(f"{model} holds several GGUF models; give the path of one: {', '.join(models)}")
    return _first_gguf_file(folder / models[0]) if models else folder


def _first_gguf_file(path: Path) -> Path:
    # The parts of a split model are found by their names, which following a link into the hub's cache would lose.
    path = path.parent.resolve() / path.name if len(gguf_files(path)) > 1 else path.resolve()
    first = gguf_files(path)[0]
    if not first.is_file():
        raise StartError(f"{path} is incomplete: {first.name} is missing; download it into the same folder")
    return first


def cached_snapshot(repository: str, revision: str | None, required: list[str]) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=required, local_files_only=True))
    except (OSError, ValueError):
        return None


def _complete_checkpoint(folder: Path) -> Path | None:
    try:
        complete = all(path.exists() for path in [folder / "config.json", *weight_files(folder)])
    except (OSError, ValueError, KeyError):
        return None
    return folder if complete and has_vocabulary(folder) else None


def _complete_gguf(folder: Path, wanted: str) -> Path | None:
    found = matching_models(gguf_models(str(path.relative_to(folder)) for path in folder.rglob("*")), wanted)
    return folder / found[0] if len(found) == 1 and all(map(Path.exists, gguf_files(folder / found[0]))) else None


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARIES)


def _download(model: str, revision: str | None, check_size: SizeCheck) -> Path:
    files = repository_files(model, revision)
    check_not_adapter(model, files)
    if not any(name.endswith(".safetensors") for name in files) and (models := gguf_models(files)):
        raise StartError(f"{model} holds GGUF files; {type_choices(model, models)}")
    if "config.json" not in files:
        raise StartError(f"{model} has no config.json; give a checkpoint in Transformers format, or REPO:TYPE for GGUF")
    folder = download_files(model, revision, small_files(files))
    _check_before_weights(model, folder, check_size)
    if names := [name for path in weight_files(folder) if (name := str(path.relative_to(folder))) in files]:
        download_files(model, folder.name, names)
    return folder


def small_files(names: Iterable[str]) -> list[str]:
    return [name for name in names if any(fnmatch(name, pattern) for pattern in _SMALL_FILES)]


def _check_before_weights(model: str, folder: Path, check_size: SizeCheck) -> None:
    """Refuse what plainly cannot run before gigabytes are spent on it."""
    settings, index = read_json(folder / "config.json"), folder / "model.safetensors.index.json"
    check_supported(model, settings)
    if index.exists():
        stored_bytes = int(read_json(index).get("metadata", {}).get("total_size", 0))
        can_halve = "float32" in (settings.get("dtype"), settings.get("torch_dtype"))
        check_size(stored_bytes // 2 if can_halve else stored_bytes, settings)


@contextmanager
def explained(model: str, revision: str | None, flag: str) -> Iterator[None]:
    try:
        yield
    except StartError:
        raise
    except Exception as error:  # the hub's client lets the errors of its transports through
        raise StartError(_explain(error, model, revision, flag)) from error


def _explain(error: Exception, model: str, revision: str | None, flag: str) -> str:
    from huggingface_hub import errors

    for cause in (error, error.__cause__):
        match cause:
            case errors.GatedRepoError():
                return f"{model} is gated; accept its terms on its hub page, then run `hf auth login` or set HF_TOKEN"
            case errors.RevisionNotFoundError():
                return f"{model} has no revision {revision!r}; check --revision"
            case errors.RepositoryNotFoundError():
                return f"{model} is neither a folder nor a hub model; check the name, or set HF_TOKEN if it is private"
            case errors.HFValidationError():
                return f"{model!r} is neither a folder nor a hub id such as owner/name; check {flag}"
    detail = textwrap.shorten(str(error.__cause__ or error), 200, placeholder=" ...")
    return f"cannot download {model} ({detail}); check its name, the network, the disk and HF_HUB_OFFLINE"
