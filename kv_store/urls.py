"""Reads what users write after `--store`. No message quotes it whole, since it may hold a password."""

import math
import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from pydantic import ByteSize, TypeAdapter, ValidationError

from kv_store.spec import DEFAULT_NAMESPACE, DEFAULT_TIMEOUT_S, DEFAULT_TTL_S
from llm_engine.spec.durations import parse_duration

BARE_NAMES = ("auto", "vineyard", "valkey")
_MAX_SIZE_BYTES = 1 << 50
_MAX_TTL_S = 10 * 365 * 24 * 3600
_MAX_TIMEOUT_S = 600


@dataclass(frozen=True, repr=False)
class StoreChoice:
    target: str  # a bare name, or a URL without its password and the options below
    password: str | None
    size_bytes: int | None
    namespace: str
    ttl_s: float
    timeout_s: float


def parse_size(text: str) -> int:
    """Such as 4GiB, 500MB or 1048576. Raises ValueError."""
    try:
        size_bytes = int(TypeAdapter(ByteSize).validate_python(text))
    except (ValidationError, OverflowError):
        size_bytes = 0
    if not 0 < size_bytes <= _MAX_SIZE_BYTES or not re.fullmatch(
        r"\s*[0-9]+(\.[0-9]+)? ?([kmgt]i?)?b?\s*", text, re.IGNORECASE
    ):
        raise ValueError(f"{text!r} is not a size; write one such as 4GiB or 500MB")
    return size_bytes


def parse_store(text: str) -> StoreChoice:
    """Raises ValueError, with the remedy."""
    try:
        url = urlsplit(text.strip())
        url.port  # noqa: B018 - reading it checks it
    except ValueError:
        raise ValueError("its host or port is not valid; in a password, write / ? # [ ] in %-encoding") from None
    if url.path not in BARE_NAMES if not url.scheme else "://" not in text:
        raise ValueError(f"it must be {', '.join(BARE_NAMES)} or a URL, such as valkey://HOST:6379 or file:///folder")
    if "#" in text or (url.netloc and url.scheme != "file" and "@" in url.path + url.query):
        raise ValueError("write # as %23, and in a password write / as %2F and ? as %3F")

    pairs = parse_qsl(url.query, keep_blank_values=True)
    options = dict(pairs)
    if len(options) < len(pairs):
        raise ValueError("an option is given twice; keep one")
    size = options.pop("size", None)
    namespace = options.pop("namespace", DEFAULT_NAMESPACE)
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", namespace):
        raise ValueError("a namespace is 1 to 64 letters, digits, - and _")
    ttl_s = _seconds("ttl", options.pop("ttl", DEFAULT_TTL_S), _MAX_TTL_S)
    timeout_s = _seconds("timeout", options.pop("timeout", DEFAULT_TIMEOUT_S), _MAX_TIMEOUT_S)
    if options and not url.scheme:
        raise ValueError(f"it has no option {min(options)!r}; its options are size, namespace, ttl, timeout")

    place = (f"{url.username}@" if url.username else "") + url.netloc.rpartition("@")[2]
    query = f"?{urlencode(options, safe='/')}" if options else ""
    return StoreChoice(
        target=f"{url.scheme}://{place}{url.path}{query}" if url.scheme else url.path,
        password=unquote(url.password) if url.password else None,
        size_bytes=None if size is None else parse_size(size),
        namespace=namespace,
        ttl_s=ttl_s,
        timeout_s=timeout_s,
    )


def _seconds(name: str, value: str | float, most: int) -> float:
    try:
        seconds = parse_duration(value)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= most:
        raise ValueError(f"{name} is a number of seconds or a time such as 5m, above 0 and at most {most:,} s")
    return seconds
