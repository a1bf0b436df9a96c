"""Parse the value of `--store`. No message quotes that value, since it may hold a password."""

import re
from dataclasses import dataclass
from urllib.parse import SplitResult, parse_qsl, unquote, urlencode, urlsplit

from kv_store.spec import DEFAULT_NAMESPACE, DEFAULT_TIMEOUT_S, DEFAULT_TTL_S, kind_of, parse_seconds
from llm_engine.spec.sizes import parse_size

BARE_NAMES = ("auto", "vineyard", "valkey")
_MAX_TTL_S = 10 * 365 * 24 * 3600
_KINDS_WITH_LOGIN = ("valkey", "vineyard")
_SECRET_OPTIONS = ("password", "sentinel_password", "ssl_password")
_LOGIN_OPTION = re.compile(r"(^|&)\w*(username|password)=[^&]*")


@dataclass(frozen=True, repr=False)
class StoreChoice:
    target: str  # a bare name, or a URL without its passwords and the options below.
    username: str | None
    password: str | None
    size_bytes: int | None
    namespace: str
    ttl_s: float
    timeout_s: float
    secret_options: tuple[tuple[str, str], ...]


def parse_store(text: str) -> StoreChoice:
    """Take the passwords and the options that every store has out of `text`. Raise ValueError, with the remedy."""
    url = _split(text)
    pairs = parse_qsl(url.query, keep_blank_values=True)
    options = dict(pairs)
    if len(options) < len(pairs):
        raise ValueError("an option is given twice; keep one")
    size = options.pop("size", None)
    namespace = options.pop("namespace", DEFAULT_NAMESPACE)
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", namespace):
        raise ValueError("a namespace is 1 to 64 letters, digits, - and _")
    ttl_s = parse_seconds("ttl", options.pop("ttl", DEFAULT_TTL_S), _MAX_TTL_S)
    timeout = "socket_timeout" if "socket_timeout" in options and kind_of(url.scheme) == "valkey" else "timeout"
    timeout_s = parse_seconds(timeout, options.pop(timeout, DEFAULT_TIMEOUT_S))
    if "timeout" in options:
        raise ValueError("timeout and socket_timeout are the same option; keep one")
    if options and not url.scheme:
        raise ValueError(f"it has no option {min(options)!r}; its options are size, namespace, ttl, timeout")

    # The options of a connector from another package are its own, whatever they are called.
    built_in = kind_of(url.scheme) in _KINDS_WITH_LOGIN
    secrets = {name: options.pop(name) for name in _SECRET_OPTIONS if built_in and name in options}
    query_password = secrets.pop("password", None)
    hosts = url.netloc.rpartition("@")[2]
    netloc = f"{url.username}@{hosts}" if url.username else hosts
    query = f"?{urlencode(options, safe='/')}" if options else ""
    return StoreChoice(
        target=f"{url.scheme}://{netloc}{url.path}{query}" if url.scheme else url.path,
        username=url.username or (options.get("username") if built_in else None),
        password=unquote(url.password or "") or query_password or None,
        size_bytes=None if size is None else parse_size(size),
        namespace=namespace,
        ttl_s=ttl_s,
        timeout_s=timeout_s,
        secret_options=tuple(secrets.items()),
    )


def _split(text: str) -> SplitResult:
    """Split the URL, and refuse one in which part of a password could be taken for something that is shown."""
    try:
        url = urlsplit(text.strip())
        for host in url.netloc.rpartition("@")[2].split(","):
            urlsplit(f"//{host}").port  # noqa: B018 - Reading the port checks it.
    except ValueError:
        raise ValueError("its host or port is not valid; in a password, write / ? # [ ] in %-encoding") from None
    is_url = "://" in text or text.strip().startswith("unix:/")
    if not (is_url if url.scheme else url.path in BARE_NAMES):
        raise ValueError(f"it must be {', '.join(BARE_NAMES)} or a URL, such as valkey://HOST:6379 or file:///folder")
    if "#" in text or (url.netloc and url.scheme != "file" and "@" in url.path + _LOGIN_OPTION.sub("", url.query)):
        raise ValueError("write # as %23, and in a password write / as %2F and ? as %3F")
    if kind_of(url.scheme) in _KINDS_WITH_LOGIN and re.search(r"password=[^&]*&[^&=]+(&|$)", url.query):
        raise ValueError("in a password, write & as %26")
    return url
