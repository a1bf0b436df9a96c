"""The output file is a batch's only lasting state: a line is done once its whole result is there."""

import fcntl
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from clusterctl.batch.lines import Line
from clusterctl.errors import UsageError

_OUR_ID = re.compile(r"batch_req_\d+_([0-9a-f]{16})")
_OUR_OPENING = re.compile(rb'\{"id":"batch_req_\d+_([0-9a-f]{16})","custom_id":')
_AN_OPENING = b'{"id":"batch_req_1_0000000000000000","custom_id":'


class LineResponse(msgspec.Struct, omit_defaults=True):
    """The cluster's answer to one line."""

    status_code: int
    request_id: str
    body: Any
    weights_id: str | None = None  # of the weights that answered


class LineFailure(msgspec.Struct):
    """Why a line has no answer."""

    code: str
    message: str


class Recorded(NamedTuple):
    """A result that an earlier run wrote."""

    number: int  # its line in the output file
    custom_id: str | None
    digest: str | None  # that of the line which it answers; None if another program wrote it
    failed: bool
    weights_id: str | None


class _Response(msgspec.Struct):
    """The one field of a response that is read back."""

    weights_id: str | None = None


class _Result(msgspec.Struct):
    """The fields of a result line that are read back."""

    custom_id: str | None
    response: _Response | None
    id: str | None = None
    error: Any = None


class ResultFile:
    """The output file, with what earlier runs have written. Each new result is appended as one line."""

    def __init__(self, path: Path, file: FileIO) -> None:
        self.path, self._file = path, file
        self._size_bytes = os.fstat(file.fileno()).st_size

    def resume(self, is_pending: Callable[[str], bool]) -> Iterator[Recorded]:
        """Yield every whole result. Once all have been taken, remove a last one that was only half written.

        `is_pending` tells whether the input has a line with some digest that lacks a result.
        """
        whole_bytes, text = 0, b"\n"
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            for number, text in enumerate(file, 1):
                if not text.endswith(b"\n") and _is_cut_off(text, is_pending, follows_results=whole_bytes > 0):
                    self.check_unchanged()
                    self._size_bytes = self._file.truncate(whole_bytes)
                    return
                whole_bytes += len(text)
                if text.strip():
                    yield self._recorded(number, text)
        if not text.endswith(b"\n"):
            self._append(b"\n")

    def write(self, line: Line, response: LineResponse | None, failure: LineFailure | None) -> None:
        """Append a line's result. Its id holds the line's number, and the digest by which a later run knows it."""
        result_id = f"batch_req_{line.number}_{line.digest}"
        result = {"id": result_id, "custom_id": line.custom_id, "response": response, "error": failure}
        # Some readers of JSONL end a line at these characters too.
        encoded = msgspec.json.encode(result)
        for separator in "\x85\u2028\u2029":
            encoded = encoded.replace(separator.encode(), b"\\u%04x" % ord(separator))
        self._append(encoded + b"\n")

    def check_unchanged(self) -> None:
        """Raise UsageError unless the path still names the open file, and nothing else has changed its length."""
        own = os.fstat(self._file.fileno())
        try:
            is_same = os.path.samestat(own, self.path.stat())
        except OSError:
            is_same = False
        if not is_same:
            raise UsageError(f"{self.path} was replaced, moved or removed during the run, and is left as it is now")
        if own.st_size != self._size_bytes:
            raise UsageError(f"another program changed {self.path} during the run, and it is left as it is now")

    def _append(self, data: bytes) -> None:
        self.check_unchanged()
        self._size_bytes += len(data)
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
                f"line {number} of {self.path} is not a batch result for this input; "
                "remove that line, or choose another --output"
            ) from None
        ours = _OUR_ID.fullmatch(result.id or "")
        weights_id = result.response.weights_id if result.response else None
        return Recorded(number, result.custom_id, ours[1] if ours else None, result.error is not None, weights_id)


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


def _is_cut_off(text: bytes, is_pending: Callable[[str], bool], follows_results: bool) -> bool:
    """Tell whether this is the start, and no more, of what `write` appends for a pending line."""
    start = text.rstrip(b"\0")  # After a power failure, a file may end in zeros.
    if not start:
        return follows_results
    if opening := _OUR_OPENING.match(start):
        return is_pending(opening[1].decode()) and not _is_json(text)
    # It ends within the opening, if the rest of some other opening completes it.
    return any(_OUR_OPENING.fullmatch(start + _AN_OPENING[cut:]) for cut in range(1, len(_AN_OPENING)))


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


class MixedWeightsError(UsageError):
    """A result comes from other weights than those before it. Running the same command again does not help."""


class OutputWeights:
    """The weights that gave an output's results: one set for each model's or adapter's name."""

    def __init__(self, output: Path) -> None:
        self._output = output
        self._by_model: dict[str, str] = {}  # a weights id for each `model` that the lines name

    def add(self, model: str, weights_id: str | None, subject: str) -> None:
        """Note the weights of a result, if it names them. Raise MixedWeightsError about `subject` if they differ."""
        if not weights_id:
            return
        earlier = self._by_model.setdefault(model, weights_id)
        if earlier != weights_id:
            whose = f" for the model {model!r:.200}" if model else ""
            raise MixedWeightsError(
                f"{subject} has other weights{whose} ({weights_id!r:.80}) than the earlier results in {self._output} "
                f"({earlier!r:.80}); go on with those weights, or choose another --output"
            )
