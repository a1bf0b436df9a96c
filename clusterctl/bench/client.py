"""Stream one request from an OpenAI-compatible server, and note when its tokens came.

The client often shares cores with the server, so a token costs one clock reading and one typed JSON decode.
"""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any, Literal

import aiohttp
import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256

from clusterctl.bench.workloads import BenchRequest
from clusterctl.errors import UsageError

PromptForm = Literal["ids", "text", "chat"]

_FIRST_ID = 100  # prompts use 256 ids from here: past the usual special tokens, and inside any vocabulary
_COMMON_WORDS = "the of and to in is that it for on with as was are you this be at have from or one had by not what all"
_WORDS = _COMMON_WORDS.split()  # one token each in most vocabularies
_MAX_ERROR_BYTES = 4096


@dataclass(frozen=True)
class Server:
    """How to reach the server that is measured."""

    url: str  # what stands before /v1
    model: str | None = None  # None: the first that it lists
    api_key: str | None = field(default=None, repr=False)
    tls_cert: str | None = None  # a PEM file to trust
    pins_cert: bool = False  # The file is the server's own certificate, so its names need not match the URL.
    cluster: str | None = None  # what the report says of it, if it is one of ours


@dataclass(frozen=True)
class ClientOptions:
    """How each request is sent."""

    prompt_form: PromptForm = "ids"
    ignore_eos: bool = True
    timeout_s: float = 600.0


@dataclass
class TimedReply:
    """How one request went. Times are `perf_counter` readings, and counts are the server's if it has any."""

    sent_s: float
    prompt_tokens: int
    token_times_s: list[float] = field(default_factory=list)
    output_tokens: int = 0
    cached_tokens: int | None = None
    ended_s: float = 0.0
    late_s: float = 0.0  # how long after its time it was sent
    error: str | None = None


class _Delta(msgspec.Struct):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct):
    """The fields of a server-sent event that we use."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


class _Failure(Exception):
    """The server's answer was an error, or was not whole."""


class LoadClient:
    """A client that sends a workload's requests to one server."""

    def __init__(self, http: aiohttp.ClientSession, url: str, model: str, options: ClientOptions) -> None:
        self._http, self._options, self.model = http, options, model
        self._url = url + ("/v1/chat/completions" if options.prompt_form == "chat" else "/v1/completions")

    async def send(self, request: BenchRequest, salt: str) -> TimedReply:
        """Send a request and read its stream. A failure is not raised: it is the reply's `error`."""
        body = msgspec.json.encode(self._body(request, salt))
        reply = TimedReply(perf_counter(), request.prompt_tokens)
        try:
            async with self._http.post(self._url, data=body, allow_redirects=False) as response:
                await _check_status(response)
                await _read_stream(response, reply)
        except TimeoutError:
            reply.error = f"no whole answer in {self._options.timeout_s:g} s"
        except _FAILURES as error:
            reply.error = _cause(error)
        reply.ended_s = perf_counter()
        return reply

    def _body(self, request: BenchRequest, salt: str) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model, "max_tokens": request.output_tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if request.text:  # The prompts repeat, so a salt of its own hides each request from the others.
            own_salt = request.symbols(salt)[:16].hex()
            return body | {"messages": [{"role": "user", "content": request.text}], "cache_salt": own_salt}
        if self._options.ignore_eos:
            body["ignore_eos"] = True
        symbols = request.symbols(salt)
        if self._options.prompt_form == "ids":
            return body | {"prompt": [_FIRST_ID + symbol for symbol in symbols]}
        text = " ".join([_WORDS[symbol % len(_WORDS)] for symbol in symbols])
        if self._options.prompt_form == "text":
            return body | {"prompt": text}
        return body | {"messages": [{"role": "user", "content": text}]}


_FAILURES = (_Failure, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError, RecursionError)


@asynccontextmanager
async def connect(server: Server, options: ClientOptions) -> AsyncIterator[LoadClient]:
    """Open a client of the server, and ask it for its model if none is named."""
    async with open_session(server, options.timeout_s) as http:
        yield LoadClient(http, server.url, server.model or await _first_model(http, server.url), options)


def open_session(server: Server, timeout_s: float | None) -> aiohttp.ClientSession:
    """Return a session that sends JSON with the server's key, and trusts its certificate."""
    headers = {"Content-Type": "application/json"}
    if server.api_key:
        headers["Authorization"] = f"Bearer {server.api_key}"
    # A connection for each request: a pool would queue requests, and reusing one that the server is closing fails.
    connector = aiohttp.TCPConnector(limit=0, force_close=True, ssl=_trust(server))
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=timeout_s), headers=headers)


def _trust(server: Server) -> ssl.SSLContext | aiohttp.Fingerprint | bool:
    if not server.tls_cert:
        return True
    try:
        if server.pins_cert:
            own = x509.load_pem_x509_certificate(Path(server.tls_cert).read_bytes())
            return aiohttp.Fingerprint(own.fingerprint(SHA256()))
        return ssl.create_default_context(cafile=server.tls_cert)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"cannot use {server.tls_cert} as a PEM certificate: {getattr(error, 'strerror', error)}"
        ) from None


async def _first_model(http: aiohttp.ClientSession, url: str) -> str:
    try:
        async with http.get(f"{url}/v1/models", allow_redirects=False) as response:
            await _check_status(response)
            return str(msgspec.json.decode(await response.read())["data"][0]["id"])
    except (LookupError, TypeError, msgspec.DecodeError):
        raise UsageError(f"{url}/v1/models lists no model; name one with --model") from None
    except _FAILURES as error:
        raise UsageError(f"cannot read {url}/v1/models ({_cause(error)}); check the URL and the key") from None


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        body = await response.content.read(_MAX_ERROR_BYTES)
        try:
            error = _decode_event(body).error
        except (ValueError, RecursionError):
            error = None
        raise _Failure(f"HTTP {response.status}: {_message(error or body.decode(errors='replace') or response.reason)}")


async def _read_stream(response: aiohttp.ClientResponse, reply: TimedReply) -> None:
    """Fill in the reply's token times and counts from the response's events."""
    times_s = reply.token_times_s
    usage = _Usage()
    finished_s = None
    async for line in response.content:
        if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
            continue
        now_s, event = perf_counter(), _decode_event(data)
        if event.error:
            raise _Failure(f"error in the stream: {_message(event.error)}")
        usage = event.usage or usage
        for choice in event.choices or ():
            delta = choice.delta
            text, role = (delta.content or delta.reasoning, delta.role) if delta else (choice.text, None)
            # Part of a character is a token without text. A chat's opening and a bare ending are not tokens.
            if text or not (role or choice.finish_reason):
                times_s.append(now_s)
            if choice.finish_reason:
                finished_s = now_s
    if finished_s is None:
        raise _Failure("the stream ended without a finish_reason")
    reply.output_tokens = usage.completion_tokens or len(times_s)
    if not times_s or (len(times_s) < reply.output_tokens and times_s[-1] != finished_s):
        times_s.append(finished_s)  # the ending was a token after all
    reply.prompt_tokens = usage.prompt_tokens or reply.prompt_tokens
    reply.cached_tokens = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None


def _message(error: Any) -> Any:
    return error.get("message", error) if isinstance(error, dict) else error


def _cause(error: BaseException) -> str:
    return printable(str(error) if isinstance(error, _Failure) else f"{type(error).__name__}: {error}")


def printable(text: str) -> str:
    """Return a server's words as one short line that is safe for a terminal."""
    return " ".join("".join(char if char.isprintable() else " " for char in text[:240]).split())
