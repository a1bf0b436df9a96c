"""Find a checkpoint or a tokenizer, and download what the disk and the hub's cache lack."""

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from llm_engine.checkpoint.files import Checkpoint, check_not_adapter, read_config
from llm_engine.checkpoint.gguf.files import gguf_files, gguf_models, matching_models, type_choices
from llm_engine.checkpoint.gguf.weights import GGUFWeights
from llm_engine.checkpoint.pooling_config import DENSE_WEIGHTS, SETTINGS_FILES, read_modules
from llm_engine.checkpoint.safetensors.quantization_config import MODELOPT_FILE, read_schemes
from llm_engine.checkpoint.source.hub import SizeCheck, cached_snapshot, download_files, explained, repository_files
from llm_engine.checkpoint.source.local import find_local, no_config_error
from llm_engine.checkpoint.weight_files import entry_file, has_weight_files, listed_files, weight_files
from llm_engine.config import EngineOptions
from llm_engine.disk_cache import cached_value
from llm_engine.spec.errors import StartError

ConfigCheck = Callable[[Checkpoint], None]
Progress = Callable[[str], None]

_VOCABULARIES = [
    "tokenizer.json",
    "tokenizer.[0-9]*.json",
    "*.model",
    "tokenizer.model.v*",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
]
_SMALL_FILES = [
    *_VOCABULARIES,
    "config.json",
    MODELOPT_FILE,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "processor_config.json",
    "chat_template.*",
    "additional_chat_templates/*",
]


def fetch_checkpoint(
    model: str,
    revision: str | None,
    progress: Progress,
    check_size: SizeCheck = lambda size_bytes, settings: None,
    check_config: ConfigCheck = lambda checkpoint: None,
    needs_tokenizer: bool = True,
) -> Path:
    """Return the folder of `model`, or its first GGUF file. The hub is asked only if the cache lacks something.

    Before weights are downloaded, two checks may refuse them. `check_config` is given the checkpoint without its
    tensors. `check_size` is told the least memory that they can take as stored, and the content of config.json.
    If it `needs_tokenizer`, a GGUF file is also refused for one that cannot be rebuilt.
    """
    if path := find_local(model, revision):
        return path
    repository, colon, wanted = model.partition(":")
    snapshot = cached_snapshot(repository, revision, [] if colon else _SMALL_FILES)
    if snapshot and (path := _gguf_if_complete(snapshot, wanted) if colon else _folder_if_complete(model, snapshot)):
        return path
    if snapshot and not colon and (snapshot / "adapter_model.safetensors").exists():
        check_not_adapter(model, os.listdir(snapshot))
    progress(f"Downloading {model}")
    with explained(repository, revision, "--model"):
        if not colon:
            return _download(model, revision, check_size, check_config)
        from llm_engine.checkpoint.source.gguf_download import download_gguf

        return download_gguf(repository, wanted, revision, check_size, needs_tokenizer)


def check_local_model(options: EngineOptions) -> None:
    """Refuse a path that holds no model to serve. This is quick: it reads no weights, and asks no hub."""
    path = find_local(options.model, options.revision)
    if path and path.is_file():
        GGUFWeights(path)
    elif path and (path / "config.json").exists():  # Any other folder is an adapter.
        read_config(options.model, path)
        weight_files(options.model, path)
        if options.tokenizer is None:
            check_has_tokenizer(options.model, path)


def check_has_tokenizer(model: str, folder: Path) -> None:
    if not has_vocabulary(folder):
        raise StartError(f"{model} has no tokenizer files; give --tokenizer the hub id or the folder of its base model")


def fetch_tokenizer(tokenizer: str, revision: str | None, progress: Progress) -> Path:
    """Return the folder of the tokenizer that `--tokenizer` names. No weights are downloaded."""
    if tokenizer and os.path.isdir(path := os.path.expanduser(tokenizer)):
        folder: Path | None = Path(path)
    elif tokenizer.startswith(("/", ".", "~")) or os.path.exists(tokenizer):
        raise StartError(f"--tokenizer: there is no folder {tokenizer}; give one with tokenizer.json, or a hub id")
    elif not ((folder := cached_snapshot(tokenizer, revision, _SMALL_FILES)) and has_vocabulary(folder)):
        progress(f"Downloading the tokenizer of {tokenizer}")
        with explained(tokenizer, revision, "--tokenizer"):
            names = small_files(repository_files(tokenizer, revision))
            folder = download_files(tokenizer, revision, names) if names else None
    if not (folder and has_vocabulary(folder)):
        raise StartError(f"--tokenizer: {tokenizer} has no tokenizer files; give a model that has a tokenizer.json")
    return folder.resolve()


def _folder_if_complete(model: str, folder: Path) -> Path | None:
    try:
        weight_files(model, folder)
    except StartError:
        return None
    if _lacks_modelopt_file(model, folder):
        return None
    if _may_lack_modules(model, folder):
        with suppress(StartError), explained(model, folder.name, "--model"):
            # A commit's files never change, so the hub is asked once.
            listing = partial(repository_files, model, folder.name)
            _download_modules(model, folder, cached_value("listings", [model, folder.name], dict[str, int], listing))
    return folder if has_vocabulary(folder) else None


def _lacks_modelopt_file(model: str, folder: Path) -> bool:
    """Return whether the weights have scales that no config explains. Transformers caches them without that file."""
    try:
        checkpoint = read_config(model, folder)
        if read_schemes(model, checkpoint.settings) or (folder / MODELOPT_FILE).exists():
            return False
        return any(name.endswith(".weight_scale") for name in checkpoint.open_files("numpy").names)
    except StartError:
        return False


def _may_lack_modules(model: str, folder: Path) -> bool:
    """Return whether this may be a model of sentence-transformers that Transformers has cached, without its modules."""
    try:
        checkpoint = read_config(model, folder)
        if checkpoint.pooling:
            return not (folder / "modules.json").exists()
        return "embed_tokens.weight" in checkpoint.open_files("numpy").names
    except StartError:
        return (folder / "modules.json").exists()


def _gguf_if_complete(folder: Path, wanted: str) -> Path | None:
    names = [str(path.relative_to(folder)) for path in folder.rglob("*")]
    models = matching_models(gguf_models(names, wanted), wanted)
    return folder / models[0] if len(models) == 1 and all(map(Path.exists, gguf_files(folder / models[0]))) else None


def has_vocabulary(folder: Path) -> bool:
    return any(path.exists() for pattern in _VOCABULARIES for path in folder.glob(pattern))


def small_files(names: Iterable[str]) -> list[str]:
    """Choose the files that describe a model and its tokenizer. Those of checkpoints in subfolders are left out."""
    return [
        name
        for name in names
        if any(fnmatch(name, pattern) and name.count("/") == pattern.count("/") for pattern in _SMALL_FILES)
    ]


def _download(model: str, revision: str | None, check_size: SizeCheck, check_config: ConfigCheck) -> Path:
    files = repository_files(model, revision)
    check_not_adapter(model, files)
    if not has_weight_files(files) and (models := gguf_models(files)):
        raise StartError(f"{model} holds GGUF files; {type_choices(model, models)}")
    if "config.json" not in files:
        raise no_config_error(model, files)
    folder = download_files(model, revision, small_files(files))
    _download_modules(model, folder, files)
    checkpoint = read_config(model, folder)
    entry = entry_file(model, checkpoint.settings, files.__contains__)
    if entry.endswith(".json"):
        download_files(model, folder.name, [entry])
    names = listed_files(model, folder, entry)
    if missing := [name for name in names if name not in files]:
        raise StartError(f"{model} is incomplete: it has no file {missing[0]}; use another model or --revision")
    check_config(checkpoint)
    is_float32 = "float32" in (checkpoint.settings.get("dtype"), checkpoint.settings.get("torch_dtype"))
    check_size(sum(files[name] for name in names) // (2 if is_float32 else 1), checkpoint.settings)
    download_files(model, folder.name, names)
    return folder


def _download_modules(model: str, folder: Path, files: Collection[str]) -> None:
    """Download the files of sentence-transformers, if the repository has them."""
    if "modules.json" not in files:
        return
    download_files(model, folder.name, [name for name in SETTINGS_FILES if name in files])
    for module in read_modules(folder)[1:]:
        weights = [path for name in DENSE_WEIGHTS if (path := f"{module.path}/{name}") in files]
        if names := [name for name in (f"{module.path}/config.json", *weights[:1]) if name in files]:
            download_files(model, folder.name, names)
