"""The output file is a batch's only lasting state: a line is done once its whole result is there."""

import fcntl
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from clusterctl.batch.lines import Line
from clusterctl.errors import UsageError

_OUR_ID = re.compile(r"batch_req_\d+_([0-9a-f]{16})")


class Response(msgspec.Struct):
    """A response is the cluster's answer to one line."""

    status_code: int
    request_id: str
    body: Any


class Failure(msgspec.Struct):
    """A failure says why a line has no answer."""

    code: str
    message: str


class Recorded(NamedTuple):
    """This record describes a result that an earlier run wrote."""

    number: int  # its line in the output file
    custom_id: str | None
    digest: str | None  # that of the line which it answers; None if another program wrote it
    failed: bool


class _Result(msgspec.Struct):
    """A result line is read back into these fields alone."""

    custom_id: str | None
    response: dict[str, msgspec.Raw] | None
    id: str | None = None
    error: Any = None


class ResultFile:
    """This class reads what earlier runs have written, and appends each new result as one line."""

    def __init__(self, path: Path, file: FileIO) -> None:
        self.path, self._file = path, file

    def resume(self) -> Iterator[Recorded]:
        """Yield every whole result. Once all have been taken, remove a last line that was only half written."""
        whole_bytes, text = 0, b"\n"
        with self.path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if not text.endswith(b"\n") and _is_cut_off(text):
                    self._file.truncate(whole_bytes)
                    return
                whole_bytes += len(text)
                if text.strip():
                    yield self._recorded(number, text)
        if not text.endswith(b"\n"):
            self._append(b"\n")

    def write(self, line: Line, response: Response | None, failure: Failure | None) -> None:
        """Append a line's result. Its id holds the line's number, and the digest by which a later run knows it."""
        result_id = f"batch_req_{line.number}_{line.digest}"
        result = {"id": result_id, "custom_id": line.custom_id, "response": response, "error": failure}
        # Some readers of JSONL end a line at these characters too.
        encoded = msgspec.json.encode(result)
        for separator in "\x85\u2028\u2029":
            encoded = encoded.replace(separator.encode(), b"\\u%04x" % ord(separator))
        self._append(encoded + b"\n")

    def _append(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror}") from None

    def _recorded(self, number: int, text: bytes) -> Recorded:
        try:
            result = msgspec.json.decode(text.decode("utf-8-sig"), type=_Result)
        except (ValueError, RecursionError):
            raise UsageError(
                f"line {number} of {self.path} is not a batch result; remove that line, or choose another --output"
            ) from None
        ours = _OUR_ID.fullmatch(result.id or "")
        return Recorded(number, result.custom_id, ours[1] if ours else None, result.error is not None)


@contextmanager
def open_results(path: Path) -> Iterator[ResultFile]:
    """Open the output file for appending, and lock it against other runs."""
    try:
        if str(path) == "-" or (path.exists() and not path.is_file()):
            raise UsageError(f"--output must name a regular file, from which a later run can go on; {path} is none")
        file = FileIO(path, "a+")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another `batch` is writing {path}; wait for it, or choose another --output") from None
        yield ResultFile(path, file)


def _is_cut_off(text: bytes) -> bool:
    """Tell whether this is the start of a result. After a power failure, a file may also end in zeros."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text.startswith((b"{", b"\0"))
    return False
