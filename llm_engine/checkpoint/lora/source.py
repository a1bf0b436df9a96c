"""Find an adapter's files: in a folder, in the hub's cache, or by downloading them."""

import os
from pathlib import Path

from llm_engine.checkpoint.source.find import Progress, small_files
from llm_engine.checkpoint.source.hub import cached_snapshot, download_files, explained, repository_files
from llm_engine.spec.errors import StartError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"


def fetch_adapter(source: str, revision: str | None, progress: Progress) -> Path:
    """Return the folder of a PEFT adapter. The hub is asked only if the cache lacks something."""
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        _check_files(source, {each.relative_to(path).as_posix() for each in [*path.glob("*"), *path.glob("*/*")]})
        return path.resolve()
    if os.path.exists(path):
        raise StartError(f"{source} is a file; give the folder that holds the adapter's {CONFIG_FILE}")
    if source.startswith(("/", ".", "~")) or source.count("/") != 1:
        raise StartError(f"there is no folder {source}; give an adapter's folder, or a hub id such as owner/name")
    cached = cached_snapshot(source, revision, [])
    if cached and (cached / CONFIG_FILE).exists() and (cached / WEIGHTS_FILE).exists():
        return cached
    progress(f"Downloading {source}")
    with explained(source, revision, "the adapter's path"):
        files = repository_files(source, revision)
        _check_files(source, set(files))
        # The weights come last, so that a snapshot which has them is complete.
        folder = download_files(source, revision, [CONFIG_FILE, *small_files(files)])
        return download_files(source, folder.name, [WEIGHTS_FILE])


def _check_files(source: str, names: set[str]) -> None:
    if CONFIG_FILE not in names:
        inner = sorted(name.rpartition("/")[0] for name in names if name.endswith(f"/{CONFIG_FILE}"))
        remedy = f"give one of its folders: {', '.join(inner)}" if inner else "give an adapter that PEFT saved"
        raise StartError(f"{source} has no {CONFIG_FILE}; {remedy}")
    if WEIGHTS_FILE not in names:
        raise StartError(
            f"{source} has no {WEIGHTS_FILE} (pickle files are not read); save it again with PEFT's save_pretrained"
        )
