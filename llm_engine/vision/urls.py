"""The URLs of images. A data URL holds its file, and any other is fetched only from a host that has been allowed."""

import asyncio
import binascii
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes

from yarl import URL

from llm_engine.spec.errors import RequestError, StartError
from llm_engine.vision.files import check_file_size

if TYPE_CHECKING:
    from aiohttp import ClientResponse

FETCH_TIMEOUT_S = 30.0  # for all the images of a request
MAX_REDIRECTS = 5
MAX_URL_CHARS = 8192
REDIRECTS = (301, 302, 303, 307, 308)
HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/gif, */*;q=0.1", "User-Agent": "clusterctl"}

_DATA_URL_START = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d+)?")


def is_data_url(url: str) -> bool:
    return bool(_DATA_URL_START.match(url))


def read_data_url(url: str) -> bytes:
    """Return the file in a data URL, whatever media type it states. Its base64 may be wrapped, URL-safe or unpadded."""
    if not (start := _DATA_URL_START.match(url)):
        raise _refusal("the image is not a data URL; send data:image/png;base64,... with the file's bytes")
    payload = unquote_to_bytes(url[start.end() :].encode(errors="replace"))
    if not start[1].strip().lower().endswith("base64"):
        return payload
    digits = payload.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    check_file_size(len(digits) * 3 // 4)
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise _refusal("the image's data is not valid base64; encode the whole file") from None


class AllowedHosts:
    """The values of `--allowed-media-domains`. Each is a host, which may be limited to one port."""

    def __init__(self, hosts: Iterable[str] = ()) -> None:
        """Raise StartError if one is not a host."""
        self._allowed = {_host_and_port(host) for host in hosts}

    def check(self, url: str, base: URL | None = None) -> URL:
        """Return a URL as the HTTP client takes it, or refuse it. That of a redirect is relative to its `base`."""
        subject = "the image's URL redirects to one that" if base else "the image's URL"
        try:
            parsed = base.join(URL(url)) if base else URL(url.strip())
        except ValueError:
            raise _refusal(f"{subject} is not valid; correct it") from None
        if parsed.scheme not in ("http", "https") or not parsed.raw_host:
            remedy = "send the file as data:image/png;base64,... or, in Python, as a pathlib.Path"
            raise _refusal(f"{subject} is not an http or https URL; {remedy}")
        if len(url) > MAX_URL_CHARS:
            raise _refusal(f"{subject} has more than {MAX_URL_CHARS:,} characters; shorten it")
        if not self._allowed & {(parsed.raw_host, None), (parsed.raw_host, parsed.port)}:
            remedy = "send the image as a data URL, or allow the host"
            host = parsed.host_port_subcomponent
            raise _refusal(f"{subject} is on {host!r:.100}, which is not in --allowed-media-domains; {remedy}")
        return parsed


def _host_and_port(text: str) -> tuple[str | None, int | None]:
    bracketed = f"[{text}]" if text.count(":") > 1 and "[" not in text else text
    try:
        if _HOST_AND_PORT.fullmatch(bracketed):
            url = URL(f"//{bracketed}")
            return url.raw_host, url.explicit_port
    except ValueError:
        pass
    remedy = "give one host each time, such as images.example.com, with no scheme, path or wildcard"
    raise StartError(f"--allowed-media-domains cannot be {text!r}; {remedy}")


async def fetch(url: str, hosts: AllowedHosts, deadline: float, on_bytes: Callable[[int], None]) -> bytes:
    """Return the file at a URL by a `deadline` of the loop's clock, or raise RequestError.

    `on_bytes` is told the size of each piece that arrives, and may refuse it.
    """
    import aiohttp  # It is slow to import, and most frontends never fetch.

    target = hosts.check(url)
    # A session of its own shares no connection with another tenant's fetch.
    session = aiohttp.ClientSession(headers=HEADERS, cookie_jar=aiohttp.DummyCookieJar(), trust_env=False)
    try:
        async with session, asyncio.timeout_at(deadline):
            for _ in range(MAX_REDIRECTS + 1):
                async with session.get(target, allow_redirects=False) as response:
                    if response.status not in REDIRECTS or "Location" not in response.headers:
                        return await _read(response, on_bytes)
                    target = hosts.check(response.headers["Location"], target)
    except TimeoutError:
        raise _failure(f"the request's images did not arrive within {FETCH_TIMEOUT_S:.0f} s") from None
    except aiohttp.ClientSSLError:
        raise _failure("its host's TLS certificate or handshake is not valid") from None
    except aiohttp.ClientConnectorError:
        raise _failure("its host cannot be reached") from None
    except (aiohttp.ClientError, OSError, ValueError):
        raise _failure("its host's answer is cut off or not valid") from None
    raise _failure(f"it redirects more than {MAX_REDIRECTS} times")


async def _read(response: "ClientResponse", on_bytes: Callable[[int], None]) -> bytes:
    if response.status != 200:
        raise _failure(f"its host answered with status {response.status}")
    check_file_size(response.content_length or 0)
    file = bytearray()
    async for piece in response.content.iter_chunked(2**16):  # The pieces have been decompressed.
        check_file_size(len(file) + len(piece))
        on_bytes(len(piece))
        file += piece
    return bytes(file)


def _failure(cause: str) -> RequestError:
    return _refusal(f"the image cannot be fetched, since {cause}; check the URL, or send the image as a data URL")


def _refusal(message: str) -> RequestError:
    return RequestError("invalid_request", message)
