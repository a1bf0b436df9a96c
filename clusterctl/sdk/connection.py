"""Open a client's gRPC channel to a cluster, and explain a failed call."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import grpc
from clusterctl_api.v1 import trailers

from clusterctl.errors import UsageError
from clusterctl.launch.state import Endpoint, locate
from llm_engine.spec.errors import ErrorCode, RequestError
from llm_engine.text.limits import MAX_IMAGE_BODY_BYTES

# For failures that gRPC itself reports, which carry no code of ours.
_TRANSPORT_FAILURES: dict[grpc.StatusCode, tuple[ErrorCode, str]] = {
    grpc.StatusCode.CANCELLED: ("cancelled", "was cancelled"),
    grpc.StatusCode.DEADLINE_EXCEEDED: ("deadline_exceeded", "did not finish in time; allow a longer timeout"),
    grpc.StatusCode.RESOURCE_EXHAUSTED: ("request_too_large", f"is over {MAX_IMAGE_BODY_BYTES:,} bytes; shorten it"),
}

# gRPC gives these failures one status, UNAVAILABLE, and only its words tell them from a connection that broke.
_UNREACHED = ("failed to connect", "dns resolution failed", "errors resolving")
_STOPPED = ("cancelling all calls", "server shutdown")


class Connection:
    """The address, key and TLS settings from which channels to one cluster are opened."""

    def __init__(self, endpoint: Endpoint, headers: Mapping[str, str] | None = None) -> None:
        key = (endpoint.admin_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UsageError("the key holds characters that no key has; keys are printable ASCII")
        self.address = endpoint.grpc
        authorization = [("authorization", f"Bearer {key}")] if key else []
        self.metadata = (*authorization, *(_metadata_entry(*header) for header in (headers or {}).items()))
        is_local = _is_local(_host(endpoint.grpc)) or endpoint.http is not None  # only a local one has a known URL
        self._options: list[tuple[str, Any]] = [
            ("grpc.max_receive_message_length", -1),  # a long prompt's logprobs come in one message
            ("grpc.max_reconnect_backoff_ms", 1000),  # a frontend that died is back within seconds
            ("grpc.enable_http_proxy", int(not is_local)),
        ]
        self.broken_at = -inf  # when a call last lost its connection, on the monotonic clock
        self._credentials = None
        if endpoint.tls_cert:
            pem, names = _read_certificate(endpoint.tls_cert)
            self._credentials = grpc.ssl_channel_credentials(pem)
            # A server's certificate holds the name that others know it by, and seldom its address on this machine.
            if is_local and names:
                self._options.append(("grpc.ssl_target_name_override", names[0].replace("*", "any")))

    @classmethod
    def find(
        cls,
        name: str,
        address: str | None,
        key: str | None,
        tls_cert: str | Path | None,
        headers: Mapping[str, str] | None = None,
    ) -> Self:
        """Look for a cluster as the commands do. A key or certificate that is given wins over the one found."""
        found = locate(name, address)
        found = replace(found, admin_key=key or found.admin_key, tls_cert=str(tls_cert or found.tls_cert or ""))
        return cls(found, headers)

    def open(self) -> grpc.Channel:
        if self._credentials:
            return grpc.secure_channel(f"dns:///{self.address}", self._credentials, self._options)
        return grpc.insecure_channel(f"dns:///{self.address}", self._options)

    def open_async(self) -> grpc.aio.Channel:
        if self._credentials:
            return grpc.aio.secure_channel(f"dns:///{self.address}", self._credentials, self._options)
        return grpc.aio.insecure_channel(f"dns:///{self.address}", self._options)

    def is_unreached(self, failure: Any) -> bool:
        """Tell whether a call failed because no connection could be made."""
        return _transport_details(failure).startswith(_UNREACHED)

    def has_broken(self, failure: Any) -> bool:
        """Tell whether a call lost its connection with no word from the cluster, as it does when a frontend dies."""
        details = _transport_details(failure)
        return bool(details) and not any(words in details for words in _UNREACHED + _STOPPED)

    def explain(self, failure: Any) -> RequestError:
        """Turn the `grpc.RpcError` of a call on one of this connection's channels into our own error."""
        trailing = {name: value for name, value in failure.trailing_metadata() or ()}  # noqa: C416 (no mapping)
        if code := trailing.get(trailers.ERROR_CODE):
            wait_s = float(trailing[trailers.RETRY_AFTER]) if trailers.RETRY_AFTER in trailing else None
            return RequestError(code, failure.details(), trailing.get(trailers.ERROR_PARAM), wait_s)
        if known := _TRANSPORT_FAILURES.get(failure.code()):
            return RequestError(known[0], f"the request to {self.address} {known[1]}")
        return RequestError(
            "unavailable",
            f"no answer from a cluster at {self.address} ({failure.details()}); check that it runs, that this is "
            f"its gRPC port, and that it {'uses this certificate' if self._credentials else 'does not use TLS'}",
        )


def _metadata_entry(name: str, value: object) -> tuple[str, str]:
    name, text = name.lower(), str(value)
    if not (re.fullmatch(r"[a-z0-9_.-]+", name) and text.isascii() and text.isprintable()):
        raise UsageError(
            f"gRPC cannot send the header {name!r}; give it a plain name, and printable ASCII as its value"
        )
    return name, text


def _transport_details(failure: Any) -> str:
    """Return gRPC's own account of an unavailable cluster, in lower case, or "" for any other failure."""
    ours = any(name == trailers.ERROR_CODE for name, _ in failure.trailing_metadata() or ())
    return "" if ours or failure.code() != grpc.StatusCode.UNAVAILABLE else (failure.details() or "").lower()


def _host(address: str) -> str:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname
    except ValueError:
        pass
    raise UsageError(f"{address!r} is not a gRPC address; write HOST:PORT, such as 127.0.0.1:50051")


def _is_local(host: str) -> bool:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return ip.is_loopback or ip.is_unspecified


def _read_certificate(path: str) -> tuple[bytes, list[str]]:
    """Return a PEM file, and the hosts that its first certificate is for. An authority's is for none."""
    from cryptography import x509

    try:
        pem = Path(path).read_bytes()
        extensions = x509.load_pem_x509_certificate(pem).extensions
    except OSError as error:
        raise UsageError(f"cannot read the certificate {path}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"{path} holds no certificate; give a PEM file with BEGIN CERTIFICATE in it") from error
    return pem, [
        str(name.value)
        for extension in extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
        if isinstance(name, x509.DNSName)
    ]
