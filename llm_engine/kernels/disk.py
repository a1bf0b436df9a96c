"""Files that are costly to make, made once for all the processes of a host."""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from llm_engine.spec.errors import StartError
from llm_engine.spec.folders import cache_folder


def cached_file(name: str, write: Callable[[BinaryIO], object]) -> Path:
    """The file `name` in the cache folder. If it is missing, one process writes it while the others wait."""
    path = cache_folder() / name
    try:
        if not path.exists():
            _create(path, write)
    except OSError as error:
        raise StartError(f"cannot write {path}: {error}; make room, or set CLUSTERCTL_CACHE elsewhere") from error
    return path


def _create(path: Path, write: Callable[[BinaryIO], object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is fixed so that what a killed process left behind is reused, and does not pile up.
    partial = path.with_suffix(".partial")
    with partial.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if path.exists():
            partial.unlink(missing_ok=True)
            return
        file.truncate(0)
        file.seek(0)
        try:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        except BaseException:
            os.ftruncate(file.fileno(), 0)
            raise
        partial.replace(path)
