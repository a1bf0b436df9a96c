"""The model hub: its repositories, its cache and its errors. Its client is slow to import."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

SizeCheck = Callable[[int, dict[str, Any]], None]

PART_SUFFIX = ".incomplete"  # of a file that is being downloaded
_PARALLEL_DOWNLOADS = 8
_ABANDONED_AFTER_S = 60


def repository_files(repository: str, revision: str | None) -> dict[str, int]:
    """Return the size of each of a repository's files, by its path."""
    from huggingface_hub import HfApi, RepoFile

    entries = HfApi().list_repo_tree(repository, revision=revision, recursive=True)
    return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


def download_files(repository: str, revision: str | None, names: Sequence[str]) -> Path:
    """Download one or more files into the hub's cache, and return the folder of their snapshot.

    All come from the commit that serves the first. `snapshot_download` asks for the commit in another call, which a
    caching mirror may answer with one whose files it does not have.
    """
    from huggingface_hub import hf_hub_download

    first = Path(hf_hub_download(repository, names[0], revision=revision))
    snapshot = first.parents[len(Path(names[0]).parts) - 1]  # it is named for its commit
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(lambda name: hf_hub_download(repository, name, revision=snapshot.name), names[1:]))
    return snapshot


def remove_abandoned_parts(repository: str) -> None:
    """Delete the part files that killed downloads of a repository have left. The hub's client never resumes one.

    On some network file systems a lock does not reach other hosts, so a part must have stopped growing too.
    """
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name
    from huggingface_hub.utils import WeakFileLock

    cache = Path(constants.HF_HUB_CACHE)
    folder = repo_folder_name(repo_id=repository, repo_type="model")
    for part in (cache / folder / "blobs").glob(f"*.*{PART_SUFFIX}"):
        lock = cache / ".locks" / folder / f"{part.name.partition('.')[0]}.lock"
        with suppress(OSError), WeakFileLock(lock, timeout=0.1):  # Its timeout is an OSError.
            if time.time() - part.stat().st_mtime > _ABANDONED_AFTER_S:
                part.unlink()
