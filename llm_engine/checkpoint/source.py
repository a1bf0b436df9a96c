"""Finds a checkpoint's files: in a folder, in the hub's cache, or by downloading them."""

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llm_engine.checkpoint.files import check_supported, read_json, weight_files
from llm_engine.spec.errors import StartError

SizeCheck = Callable[[int, dict[str, Any]], None]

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
    model: str,
    revision: str | None,
    progress: Callable[[str], None],
    check_size: SizeCheck = lambda size_bytes, settings: None,
) -> Path:
    """Return the folder of `model`. The hub is asked only if the cache lacks something.

    Before weights are downloaded, `check_size` may refuse them. It is told the least memory that they can take as
    they are stored, and the content of config.json.
    """
    folder = Path(model).expanduser()
    if model and folder.is_dir():
        if revision is not None:
            raise StartError(f"--revision applies to a hub model, but {model} is a folder; leave it out")
        return folder.resolve()
    if folder.is_file():
        raise StartError(f"{model} is a file; give the folder that holds config.json and the safetensors files")
    if model.startswith(("/", ".", "~")):
        raise StartError(f"there is no folder {model}; give a checkpoint's folder or a hub id")
    return _cached(model, revision) or _download(model, revision, progress, check_size)


def _cached(model: str, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=_SMALL_FILES, local_files_only=True))
        complete = all(path.exists() for path in [folder / "config.json", *weight_files(folder)])
    except (OSError, ValueError, KeyError):
        return None
    return folder if complete and any((folder / name).exists() for name in _VOCABULARIES) else None


def _download(model: str, revision: str | None, progress: Callable[[str], None], check_size: SizeCheck) -> Path:
    from huggingface_hub import snapshot_download

    progress(f"Downloading {model}")
    try:
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=_SMALL_FILES))
        _check_before_weights(model, folder, check_size)
        names = [str(path.relative_to(folder)) for path in weight_files(folder)]
        snapshot_download(model, revision=folder.name, allow_patterns=names)  # a snapshot is named for its commit
    except StartError:
        raise
    except Exception as error:  # the hub's client lets the errors of its transports through
        raise StartError(_explain(error, model, revision)) from error
    return folder


def _check_before_weights(model: str, folder: Path, check_size: SizeCheck) -> None:
    """Refuse what plainly cannot run before gigabytes are spent on it."""
    settings, index = read_json(folder / "config.json"), folder / "model.safetensors.index.json"
    check_supported(model, settings)
    if index.exists():
        stored_bytes = int(read_json(index).get("metadata", {}).get("total_size", 0))
        can_halve = "float32" in (settings.get("dtype"), settings.get("torch_dtype"))
        check_size(stored_bytes // 2 if can_halve else stored_bytes, settings)


def _explain(error: Exception, model: str, revision: str | None) -> str:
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
                return f"{model!r} is neither a folder nor a hub id such as owner/name; check --model"
    detail = textwrap.shorten(str(error.__cause__ or error), 200, placeholder=" ...")
    return f"cannot download {model} ({detail}); check its name, the network, the disk and HF_HUB_OFFLINE"
