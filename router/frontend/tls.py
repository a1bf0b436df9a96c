"""The certificate of the HTTP and gRPC servers. Each new connection gets the newest valid one."""

import ssl
from pathlib import Path
from typing import NamedTuple

import grpc

from llm_engine.spec.errors import StartError
from router.frontend.watched_files import WatchedFiles


class Certificate(NamedTuple):
    """A certificate and its key, in the form that each server needs."""

    http: ssl.SSLContext
    grpc: grpc.ServerCertificateConfiguration


def watch_certificate(cert: str | None, key: str | None) -> WatchedFiles[Certificate] | None:
    """Return the server's certificate, or None without TLS. Raise StartError if the files cannot be used."""
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise StartError("TLS needs both --tls-cert and --tls-key")
    return WatchedFiles((cert, key), lambda: _read(cert, key), _read(cert, key))


def http_context(certificate: WatchedFiles[Certificate]) -> ssl.SSLContext:
    """Return a context that hands each handshake to the current certificate, whether or not it names a server."""
    context = certificate.current().http
    context.sni_callback = lambda connection, *_: setattr(connection, "context", certificate.current().http)
    return context


def grpc_credentials(certificate: WatchedFiles[Certificate]) -> grpc.ServerCredentials:
    return grpc.dynamic_ssl_server_credentials(certificate.current().grpc, lambda: certificate.current().grpc)


def _read(cert: str, key: str) -> Certificate:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, password="")  # with no password given, OpenSSL would prompt for one
        pair = Path(key).read_bytes(), Path(cert).read_bytes()
    except OSError as error:
        raise StartError(
            f"cannot use the certificate {cert} with the key {key} ({error.strerror}); "
            "give PEM files that belong together, the key without a password"
        ) from None
    return Certificate(context, grpc.ssl_server_certificate_configuration([pair]))
