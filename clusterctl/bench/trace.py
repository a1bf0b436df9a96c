"""Read a Mooncake trace, which is JSON lines in which each of `hash_ids` stands for 512 prompt tokens."""

import math
from itertools import islice
from pathlib import Path
from typing import Annotated

import msgspec

from clusterctl.bench.workloads import BenchRequest, Part
from clusterctl.errors import UsageError

TRACE_BLOCK_TOKENS = 512


class _Line(msgspec.Struct):
    """The fields that a line of the trace must have."""

    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e20)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=10**9)]
    hash_ids: Annotated[list[int], msgspec.Meta(min_length=1)]


def read_trace(path: Path, block_tokens: int, count: int | None = None) -> list[BenchRequest]:
    """Return the first `count` requests, by arrival. An id becomes `block_tokens` tokens, and outputs shrink alike."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = ((number, text) for number, text in enumerate(file, 1) if text.strip())
            requests = [_request(path, number, text, block_tokens) for number, text in islice(lines, count)]
    except OSError as error:
        raise UsageError(f"cannot read the trace {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"the trace {path} is not UTF-8 text; unpack it, or save it as UTF-8") from None
    if not requests:
        raise UsageError(f"the trace {path} has no requests")
    return sorted(requests, key=lambda request: request.arrival)


def _request(path: Path, number: int, text: str, block_tokens: int) -> BenchRequest:
    try:
        line = msgspec.json.decode(text.strip(), type=_Line, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(
            f"{path}, line {number}: {error}; "
            "each line must be a JSON object with timestamp, output_length and hash_ids"
        ) from None
    output_tokens = max(1, math.ceil(line.output_length * block_tokens / TRACE_BLOCK_TOKENS))
    return BenchRequest(
        tuple(Part(f"block {block}", block_tokens) for block in line.hash_ids), output_tokens, line.timestamp
    )
