"""How every client opens a gRPC channel to a cluster, and what it makes of a failed call."""

import ipaddress
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import grpc
from clusterctl_api.v1 import trailers

from clusterctl.errors import UsageError
from clusterctl.state import locate
from llm_engine.spec.errors import ErrorCode, RequestError

# For failures that gRPC itself reports, which carry no code of ours.
_TRANSPORT_CODES: dict[grpc.StatusCode, ErrorCode] = {
    grpc.StatusCode.CANCELLED: "cancelled",
    grpc.StatusCode.DEADLINE_EXCEEDED: "deadline_exceeded",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "request_too_large",
}


class Connection:
    def __init__(self, address: str, key: str | None = None, tls_cert: str | Path | None = None) -> None:
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UsageError("the key holds characters that no key has; keys are printable ASCII")
        self.address = address
        self.metadata = (("authorization", f"Bearer {key}"),) if key else ()
        self._credentials = grpc.ssl_channel_credentials(_read_pem(tls_cert)) if tls_cert else None
        self._options: list[tuple[str, Any]] = [
            ("grpc.max_receive_message_length", -1),  # a long prompt's logprobs come in one message
            ("grpc.max_reconnect_backoff_ms", 1000),  # a router that died is back within seconds
            ("grpc.enable_http_proxy", int(not _is_local(_host(address)))),
        ]

    @classmethod
    def find(cls, name: str, address: str | None, key: str | None, tls_cert: str | Path | None) -> Self:
        """Looks for a cluster as the commands do. A key or certificate that is given wins over the one found."""
        endpoint = locate(name, address)
        return cls(endpoint.grpc, key or endpoint.admin_key, tls_cert or endpoint.tls_cert)

    def open(self) -> grpc.Channel:
        if self._credentials:
            return grpc.secure_channel(f"dns:///{self.address}", self._credentials, self._options)
        return grpc.insecure_channel(f"dns:///{self.address}", self._options)

    def open_async(self) -> grpc.aio.Channel:
        if self._credentials:
            return grpc.aio.secure_channel(f"dns:///{self.address}", self._credentials, self._options)
        return grpc.aio.insecure_channel(f"dns:///{self.address}", self._options)

    def explain(self, failure: Any) -> RequestError:
        """`failure` is the `grpc.RpcError` of a call on one of this connection's channels."""
        trailing = {name: value for name, value in failure.trailing_metadata() or ()}  # noqa: C416 (no mapping)
        if code := trailing.get(trailers.ERROR_CODE):
            return RequestError(code, failure.details(), trailing.get(trailers.ERROR_PARAM))
        if code := _TRANSPORT_CODES.get(failure.code()):
            return RequestError(code, f"the call to {self.address} ended: {failure.details()}")
        return RequestError(
            "unavailable",
            f"no answer from a cluster at {self.address} ({failure.details()}); check that it runs, that this is "
            f"its gRPC port, and that it {'uses this certificate' if self._credentials else 'does not use TLS'}",
        )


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


def _read_pem(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the certificate {path}: {error.strerror}") from error
