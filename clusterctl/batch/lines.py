"""Read the lines of a batch's input file as requests. A line that is no valid request carries its own error."""

import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import xxhash

from clusterctl.errors import UsageError
from llm_engine.text.limits import MAX_IMAGE_BODY_BYTES
from llm_engine.text.surrogates import replace_lone_escapes

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank", "/v1/responses", "/v1/messages")
BATCH_PRIORITY = 100  # Interactive requests have 0, and a lower number goes first.
MAX_LINE_CHARS = 2 * MAX_IMAGE_BODY_BYTES
MAX_ID_CHARS = 4096

_PREFIX_FIELDS = ("model", "cache_salt", "tools", "system", "instructions", "messages", "input", "prompt", "query")
_PREFIX_BLOCK_BYTES = 128
_PREFIX_BYTES = 128 * 1024
_LEADING_ID = re.compile(r'\{\s*"custom_id"\s*:\s*("(?:[^"\\]|\\.)*")')
# The first line of an array of objects, of an object that is spread over lines, or of one that wraps an array.
_DOCUMENT_START = re.compile(r'\[\s*(\{|$)|\{\s*$|\{\s*"\w+"\s*:\s*\[\s*(\{\s*"custom_id"|\{?$)')


class Line(NamedTuple):
    """The request of one input line, or the error that says why there is none."""

    number: int
    custom_id: str | None
    digest: str  # It identifies what the line asks for, wherever the line stands in the file.
    url: str = ""
    model: str = ""  # as the body names it
    body: bytes = b""
    prefix_key: bytes = b""  # Lines that are sorted by it stand beside those that share the longest prefix.
    error: str | None = None


def read_lines(path: Path) -> Iterator[Line]:
    """Yield each line that is not blank, holding one at a time."""
    try:
        # A byte that is not UTF-8 becomes a lone surrogate, which fails its own line alone.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            texts = ((number, text) for number, text in enumerate(_bounded_lines(file), 1) if text.strip())
            for index, (number, text) in enumerate(texts):
                if index == 0:
                    _check_start(path, text.strip())
                yield parse_line(number, text)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def parse_line(number: int, text: str) -> Line:
    """Check one line, and make the body to send."""
    too_long = len(text) > MAX_LINE_CHARS
    text = text.strip().removeprefix("\ufeff")  # Joined files keep their marks.
    fields = None
    try:
        if too_long:
            raise ValueError(f"it has more than {MAX_LINE_CHARS:,} characters")
        fields = json.loads(text)
        url, body = _request(fields)
        digest = _digest(json.dumps([url, body], sort_keys=True))
        encoded = text.encode(errors="surrogatepass")
        if (repaired := replace_lone_escapes(encoded)) != encoded:
            repaired_body = json.loads(repaired)["body"]
            if repaired_body != body:  # Stored outputs know a line with half a surrogate pair by its text.
                body, digest = repaired_body, _digest(text)
        model = str(body.get("model") or "")
        return Line(number, fields["custom_id"], digest, url, model, _encode(url, body), _prefix_key(body))
    except json.JSONDecodeError as error:
        cause = f"it is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    except UnicodeError:
        cause = "it is not UTF-8 text; save the file as UTF-8"
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError as error:
        cause = str(error)
    return Line(number, _custom_id(fields, text), _digest(text), error=f"line {number}: {cause}")


def _check_start(path: Path, text: str) -> None:
    """Refuse a file whose first line shows that it is not JSONL in UTF-8."""
    if text.startswith(("\udcff\udcfe", "\udcfe\udcff")):
        raise UsageError(f"{path} is UTF-16 text; save it as UTF-8")
    if _DOCUMENT_START.match(text):
        raise UsageError(
            f"{path} is one JSON document, such as an array; write each request on a line of its own (JSONL), "
            "as `jq -c '.[]'` does for an array"
        )


def _bounded_lines(file: TextIO) -> Iterator[str]:
    """Yield each line, or only the start of one that is over the limit."""
    while text := file.readline(MAX_LINE_CHARS + 1):
        rest = text
        while rest and not rest.endswith("\n"):
            rest = file.readline(MAX_LINE_CHARS)
        yield text


def _request(fields: Any) -> tuple[str, dict[str, Any]]:
    """Return a line's URL and body, or raise ValueError."""
    if not isinstance(fields, dict):
        raise ValueError("it must be a JSON object with custom_id, method, url and body")
    if not _is_id(fields.get("custom_id")):
        raise ValueError(f"custom_id must be a string of 1 to {MAX_ID_CHARS:,} characters in UTF-8")
    if str(fields.get("method", "POST")).upper() != "POST":
        raise ValueError("method must be POST")
    if fields.get("url") not in URLS:
        raise ValueError(f"url must be one of {', '.join(URLS)}")
    if not isinstance(fields.get("body"), dict):
        raise ValueError("body must be a JSON object")
    return fields["url"], fields["body"]


def _encode(url: str, body: dict[str, Any]) -> bytes:
    """Return the body that asks for a whole answer, at the batch's priority unless the line sets its own."""
    body = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    if body.get("priority") is None:
        body["priority"] = BATCH_PRIORITY
    if url == "/v1/responses":
        body.setdefault("store", False)  # A batch would push everyone's stored responses out.
    encoded = json.dumps(body, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    if len(encoded) > MAX_IMAGE_BODY_BYTES:
        raise ValueError(f"its body is over the limit of {MAX_IMAGE_BODY_BYTES:,} bytes")
    return encoded


def _prefix_key(body: dict[str, Any]) -> bytes:
    """Return a checksum for each whole block of what becomes the prompt, in the order in which templates put it."""
    prompt = json.dumps([body[name] for name in _PREFIX_FIELDS if name in body], ensure_ascii=False).encode()
    ends = range(_PREFIX_BLOCK_BYTES, min(len(prompt), _PREFIX_BYTES) + 1, _PREFIX_BLOCK_BYTES)
    return b"".join(zlib.crc32(prompt[end - _PREFIX_BLOCK_BYTES : end]).to_bytes(4) for end in ends)


def _custom_id(fields: Any, text: str) -> str | None:
    """Return the id of a bad line, if it has one. A line that is cut off or too long may still begin with it."""
    found = fields.get("custom_id") if isinstance(fields, dict) else None
    if fields is None and (match := _LEADING_ID.match(text, endpos=2 * MAX_ID_CHARS)):
        with suppress(ValueError):
            found = json.loads(match[1])
    return found if _is_id(found) else None


def _is_id(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_ID_CHARS and not re.search("[\ud800-\udfff]", value)


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="surrogatepass"))
