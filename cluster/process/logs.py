"""Every log file is written in one format that `clusterctl logs` can merge by time."""

import faulthandler
import json
import logging
import os
import re
import sys
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path

FILE_BYTES = 32 << 20
REQUEST_LOGGER = "clusterctl.requests"
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def one_line(text: str) -> str:
    """Escape whatever could forge a line, steer a terminal or fail to be encoded."""
    return CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


class LineFormatter(logging.Formatter):
    """Format a record as one line with its time and source, or a request's record as one JSON object."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self._source = source

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        if record.name == REQUEST_LOGGER:
            return json.dumps({"time": time, "source": self._source} | json.loads(record.getMessage()))
        lines = [f"{time} {self._source} {record.levelname} {record.getMessage()}"]
        if record.exc_info:
            lines += ["  " + line for line in self.formatException(record.exc_info).splitlines()]
        return "\n".join(map(one_line, lines))


class SharedFileHandler(WatchedFileHandler):
    """A log file that several processes append to. Whichever fills it moves it aside, and the others notice."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
            if self.stream and self.stream.tell() > FILE_BYTES and os.path.getsize(self.baseFilename) > FILE_BYTES:
                os.replace(self.baseFilename, f"{self.baseFilename}.1")
        except OSError:
            self.handleError(record)


def append_log(path: Path, text: bytes) -> None:
    """Append what a process on another host has logged, within the same size limit as our own files."""
    if path.exists() and path.stat().st_size > FILE_BYTES:
        path.replace(path.with_suffix(".log.1"))
    with path.open("ab") as file:
        file.write(text)


def start_logging(folder: Path, source: str, also_to_stderr: bool = False) -> None:
    """Log to `source`.log, which other processes may share. The Ray dashboard shows what an actor writes to stderr."""
    path = folder / f"{source}.log"
    handlers: list[logging.Handler] = [SharedFileHandler(path, encoding="utf-8")]
    if also_to_stderr:
        handlers.append(logging.StreamHandler(sys.stderr))
    for handler in handlers:
        handler.setFormatter(LineFormatter(source))
    logging.basicConfig(level=logging.INFO, handlers=handlers, force=True)
    logging.captureWarnings(True)
    for chatty in ("httpx", "httpx2", "uvicorn"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    faulthandler.enable(path.open("a"))
