"""List the files of the disk cache, and remove the least recently used."""

import os
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from llm_engine.disk_cache import cache_folder, read_label, remove_unless_held
from llm_engine.spec.errors import StartError
from llm_engine.spec.sizes import parse_size

SIZE_VARIABLE = "CLUSTERCTL_CACHE_SIZE"
START_S = 900.0  # A file that was used this recently may belong to a start whose workers have yet to open it.
_DEFAULT_DISK_SHARE = 0.1
# The user may have chosen a folder that holds other things too. The first release put no version in its names.
_OWN_FILE = re.compile(
    r"[\w-]+/.*[0-9a-f]{32}.*\.(v\d+|partial)|(weights|kernels|hashes|models|tokenizers)/\w*[0-9a-f]{32}[\w.]*"
)


class CacheFile(NamedTuple):
    path: Path
    size_bytes: int
    used_at: float

    @property
    def topic(self) -> str:
        return self.path.parent.name

    @property
    def label(self) -> str:
        """Say what the file holds, if it was given a label."""
        return read_label(self.path)


def size_limit_bytes() -> int:
    """Return the size that the user has set for the cache, or else a tenth of its disk."""
    if text := os.environ.get(SIZE_VARIABLE):
        try:
            return parse_size(text)
        except ValueError as error:
            raise StartError(f"${SIZE_VARIABLE}: {error}") from None
    folder = cache_folder().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return int(shutil.disk_usage(nearest).total * _DEFAULT_DISK_SHARE)


def cache_files() -> list[CacheFile]:
    """List the cache's files, the least recently used first."""
    files = []
    for path in cache_folder().resolve().glob("*/*"):
        if _OWN_FILE.fullmatch(f"{path.parent.name}/{path.name}"):
            with suppress(FileNotFoundError):
                stat = path.stat()
                files.append(CacheFile(path, stat.st_size, max(stat.st_atime, stat.st_mtime)))
    return sorted(files, key=lambda file: file.used_at)


def paths_in_use() -> set[Path]:
    """Return the files that this user's processes have open, as they have each file that they map."""
    paths: set[Path] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            paths.update(Path(each.path) for each in process.open_files())
    return paths


def prune(to_bytes: int, unused_for_s: float = 0) -> list[CacheFile]:
    """Remove files that have been unused for that long, until at most `to_bytes` are left. Return those removed.

    A file that a process has open stays, since removing it would free nothing, and so does one that is held.
    """
    files, removed = cache_files(), []
    if (excess_bytes := total_bytes(files) - to_bytes) <= 0:
        return []
    in_use, latest = paths_in_use(), time.time() - unused_for_s
    for file in files:
        if excess_bytes > 0 and file.used_at <= latest and file.path not in in_use:
            with suppress(OSError):  # It is another user's, or another process has just removed it.
                if remove_unless_held(file.path):
                    excess_bytes -= file.size_bytes
                    removed.append(file)
    return removed


def total_bytes(files: Iterable[CacheFile]) -> int:
    return sum(file.size_bytes for file in files)
