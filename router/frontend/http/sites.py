"""Decide which web pages may call the cluster, and by which host names.

A browser sends a page's plain POST to any address without asking first, so CORS headers alone would hide the answer but
still run the model. And a page that points its own name at 127.0.0.1 (DNS rebinding) shows only in the `Host` header.
"""

import re
from collections.abc import Sequence
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from llm_engine.spec.errors import RequestError, StartError
from llm_engine.weights_id import WEIGHTS_HEADER
from router.frontend.settings import FrontendSettings

ANY = "*"
NAME = r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]"
HOST = re.compile(rf"({NAME})(?::\d{{1,5}})?")
# A desktop app's pages may have no host (`file://`), or a random one (`vscode-webview://*`).
ORIGIN = re.compile(rf"\*|[a-z][a-z0-9+.-]*://{HOST.pattern}|(?!https?:)[a-z][a-z0-9+.-]*://\*?")
DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
# No site can own these. Containers on a desktop reach its loopback by the last two.
LOCAL_NAME = re.compile(r"(.+\.)?localhost|host\.docker\.internal|host\.containers\.internal")


def parse_origins(given: Sequence[str]) -> tuple[str, ...]:
    """Return origins as browsers write them, or raise StartError. Each value may list several, with commas."""
    origins = [re.sub(r"(?<!/)/$", "", origin) for origin in _split_commas(given)]
    for origin in origins:
        if not ORIGIN.fullmatch(origin):
            raise StartError(f"--allowed-origins cannot be {origin!r}; give one such as http://localhost:3000, or *")
    return tuple(map(_without_default_port, origins))


def parse_hosts(given: Sequence[str]) -> tuple[str, ...]:
    """Return host names without their ports, or raise StartError. Each value may list several, with commas."""
    names = []
    for host in _split_commas(given):
        is_bare_ipv6 = host.count(":") > 1 and "[" not in host
        name = ANY if host == ANY else _host_name(f"[{host}]" if is_bare_ipv6 else host)
        if not name:
            raise StartError(f"--allowed-hosts cannot be {host!r}; give a name such as llm.example.com, or *")
        names.append(name)
    return tuple(names)


class Sites:
    """The allowed origins and host names."""

    def __init__(self, settings: FrontendSettings) -> None:
        self._origins = settings.allowed_origins
        self._origin_pattern = re.compile("|".join(re.escape(each).replace(r"\*", ".*") for each in self._origins))
        # Without TLS of its own, the cluster may still be behind a proxy that has it.
        self._own_schemes = ("https",) if settings.tls_cert else ("http", "https")
        self._hosts = {settings.host.lower(), *settings.allowed_hosts}
        self._takes_any_host = bool(settings.api_keys or settings.api_key_file) or ANY in self._hosts

    def check(self, headers: Headers) -> None:
        """Raise RequestError for a foreign `Host` or `Origin`. Only a client that is no browser leaves them out."""
        host, origin = headers.get("host", ""), headers.get("origin")
        if host and not self._allows_host(host):
            message = f"the Host {host!r:.200} is not local, and the cluster has no keys; give it to --allowed-hosts"
            raise RequestError("permission_denied", message)
        if origin and not self._allows_origin(origin.lower(), host.lower()):
            # Any site can make its requests come from `null`, so nothing less than `*` allows that.
            remedy = "only --allowed-origins '*' allows it" if origin == "null" else "give it to --allowed-origins"
            raise RequestError("permission_denied", f"the Origin {origin!r:.200} may not call the cluster; {remedy}")

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        """Wrap an application, so that the pages of the allowed origins can read its answers."""
        if not self._origins:
            return app
        return CORSMiddleware(
            app,
            self._origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            allow_origin_regex=self._origin_pattern.pattern,
            expose_headers=("x-request-id", "request-id", "retry-after", WEIGHTS_HEADER),
        )

    def _allows_host(self, host: str) -> bool:
        if self._takes_any_host:
            return True
        name = _host_name(host.lower())
        return name in self._hosts or _is_local(name)

    def _allows_origin(self, origin: str, host: str) -> bool:
        own = [_without_default_port(f"{scheme}://{host}") for scheme in self._own_schemes]
        return origin in own or bool(self._origin_pattern.fullmatch(origin))


def _split_commas(given: Sequence[str]) -> list[str]:
    return [each.strip().lower() for value in given for each in value.split(",")]


def _without_default_port(origin: str) -> str:
    return DEFAULT_PORT.sub(r"\1\2", origin)


def _host_name(host: str) -> str:
    """Return the name or the address in `NAME[:PORT]`, or "" if it is malformed."""
    found = HOST.fullmatch(host)
    return found[1].strip("[]").removesuffix(".") if found else ""


def _is_local(name: str) -> bool:
    try:
        address = ip_address(name)
    except ValueError:
        return bool(LOCAL_NAME.fullmatch(name))
    return address.is_loopback or address.is_unspecified
