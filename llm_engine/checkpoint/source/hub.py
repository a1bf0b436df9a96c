"""The model hub: its repositories, its cache and its errors. Its client is slow to import."""

import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from llm_engine.spec.errors import StartError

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


def snapshot_commit(path: Path) -> str | None:
    """Return the commit that a path in the hub's cache belongs to, even on another host."""
    return next((folder.name for folder in (path, *path.parents) if folder.parent.name == "snapshots"), None)


def cached_snapshot(repository: str, revision: str | None, required: list[str]) -> Path | None:
    """Return the revision's folder in the hub's cache, if it has one. Every fetch begins here, so this tidies up."""
    from huggingface_hub import snapshot_download

    try:
        _remove_abandoned_parts(repository)
        return Path(snapshot_download(repository, revision=revision, allow_patterns=required, local_files_only=True))
    except (OSError, ValueError):
        return None


def _remove_abandoned_parts(repository: str) -> None:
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


@contextmanager
def explained(model: str, revision: str | None, flag: str) -> Iterator[None]:
    """Turn any error of the hub's client into a `StartError` that says what to do."""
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
    remedy = "check its name, the network, the disk and HF_HUB_OFFLINE"
    return f"cannot download {model} ({detail}), and there is no such folder; {remedy}"
