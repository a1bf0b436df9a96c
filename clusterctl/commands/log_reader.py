"""Merge the processes' log files by time, and keep up with them as they grow and are rotated."""

import heapq
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from llm_engine.spec.request_ids import SHORT_ID, bare_id

TIME = re.compile(rb'(?:\{"time": ")?(\d{4}-\d\d-\d\dT[\d:.]+Z)')


class LogReader:
    """A reader of a log folder, or of only what one source wrote or what concerns one request."""

    def __init__(self, folder: Path, source: str | None = None, request: str | None = None) -> None:
        self._folder, self._source = folder, source
        self._request = request and bare_id(request)
        self._files: dict[int, BinaryIO] = {}  # by inode, which a file keeps when it is rotated

    def sources(self) -> list[str]:
        return sorted(path.stem for path in self._folder.glob("*.log"))

    def new_records(self) -> Iterator[bytes]:
        """Yield what was written since the last call. A record is a line, with the traceback under it."""
        present = set()
        for path in sorted(self._folder.glob("*.log*"), reverse=True):
            if self._source in (None, path.name.split(".")[0]):
                with suppress(FileNotFoundError):
                    if (inode := path.stat().st_ino) not in self._files:
                        self._files[inode] = path.open("rb")
                    present.add(inode)
        merged = heapq.merge(*map(_records, self._files.values()), key=lambda timed: timed[0])
        records = (record for _, record in merged)
        yield from _about(self._request, list(records)) if self._request else records
        for inode in self._files.keys() - present:
            self._files.pop(inode).close()


def _about(request: str, records: list[bytes]) -> Iterator[bytes]:
    """Keep a request's records. `request` may be the client's own label, which only the router's line holds."""
    wanted = re.escape(json.dumps(request)[1:-1]).encode()
    labelled = re.compile(rb'"id": "([\w-]+)", "label": "%b"' % wanted)
    ids = {found[1] for record in records if (found := labelled.search(record))}
    if SHORT_ID.fullmatch(request):
        ids.add(wanted + b"[0-9a-f]{%d}" % (24 - len(request)))
    # An id counts only where it is whole: "r-1" is not in "r-12".
    pattern = re.compile(rb"(?<![A-Za-z0-9])(%b)(?![A-Za-z0-9])" % b"|".join([wanted, *ids]))
    return filter(pattern.search, records)


def _records(file: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """Yield each whole record that the file has gained, with its time."""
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
