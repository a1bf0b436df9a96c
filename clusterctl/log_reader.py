"""Merges the processes' log files by time, and keeps up with them as they grow and are rotated."""

import heapq
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

TIME = re.compile(rb'(?:\{"time": ")?(\d{4}-\d\d-\d\dT[\d:.]+Z)')


class LogReader:
    def __init__(self, folder: Path, source: str | None = None, request: str | None = None) -> None:
        self._folder, self._source = folder, source
        # An id counts only where it is whole: "r-1" is not in "r-12".
        wanted = request and re.escape(json.dumps(request)[1:-1]).encode()
        self._request = re.compile(rb"(?<![A-Za-z0-9])%b(?![A-Za-z0-9])" % wanted) if wanted else None
        self._files: dict[int, BinaryIO] = {}  # by inode, which a file keeps when it is rotated

    def sources(self) -> list[str]:
        return sorted(path.stem for path in self._folder.glob("*.log"))

    def new_records(self) -> Iterator[bytes]:
        """What was written since the last call. A record is a line, with the traceback under it."""
        present = set()
        for path in sorted(self._folder.glob("*.log*"), reverse=True):
            if self._source in (None, path.name.split(".")[0]):
                with suppress(FileNotFoundError):
                    if (inode := path.stat().st_ino) not in self._files:
                        self._files[inode] = path.open("rb")
                    present.add(inode)
        for _, record in heapq.merge(*map(_records, self._files.values()), key=lambda timed: timed[0]):
            if not self._request or self._request.search(record):
                yield record
        for inode in self._files.keys() - present:
            self._files.pop(inode).close()


def _records(file: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    time, lines = b"~", list[bytes]()  # a file without times sorts last
    while line := file.readline():
        if not line.endswith(b"\n"):
            file.seek(-len(line), os.SEEK_CUR)  # still being written
            break
        if stamp := TIME.match(line):
            if lines:
                yield (min(time, stamp[1]), b"".join(lines))
            time, lines = stamp[1], []
        lines.append(line)
    if lines:
        yield time, b"".join(lines)
