"""Claim the cluster's ports before anything slow starts, and read and write network addresses."""

import errno
import socket
import sys
from ipaddress import ip_address

from llm_engine.spec.errors import StartError


class PortClaims:
    """The cluster's ports, each bound but not listening.

    Linux lets the real server listen on such a port, and never hands it out as a free one. So none of Ray's many
    connections can take it, neither during the start nor while a frontend is being replaced.
    """

    def __init__(self) -> None:
        self._held: dict[int, tuple[str, socket.socket]] = {}
        self._names: list[socket.socket] = []

    def claim(self, host: str, port: int, flag: str) -> int:
        """Hold the port, or any free one for 0, and return its number. An error names `flag`."""
        if port in self._held:
            raise StartError(f"{self._held[port][0]} and {flag} are both {port}; change one")
        holder = _bind(host, port, flag)
        address, port = holder.getsockname()[:2]
        self._held[port] = flag, holder
        if sys.platform != "linux":
            holder.close()
            return port
        # A shared port could be shared with another cluster too. A name that only one can hold prevents that.
        self._names.append(name := socket.socket(socket.AF_UNIX))
        try:
            name.bind(f"\0clusterctl {join(address, port)}")
        except OSError as error:
            raise _in_use(port, flag) from error
        return port


def check_free(host: str, port: int, flag: str) -> None:
    """Raise StartError if a server has begun to listen on a port since it was claimed."""
    _bind(host, port, flag).close()


def _bind(host: str, port: int, flag: str) -> socket.socket:
    family, address = _resolve(host)[0]
    holder = socket.socket(family)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        holder.bind((address, port))
    except OSError as error:
        holder.close()
        if error.errno == errno.EADDRINUSE:
            raise _in_use(port, flag) from error
        raise StartError(f"cannot listen on {join(host, port)}: {error.strerror}; check --host and {flag}") from error
    return holder


def _in_use(port: int, flag: str) -> StartError:
    return StartError(f"port {port} is in use; choose another with {flag} (0 picks a free one)")


def is_loopback(host: str) -> bool:
    return all(ip_address(address).is_loopback for _, address in _resolve(host))


def reachable_address(host: str, port: int) -> str:
    """Return the address at which a client on this machine reaches a server that listens on `host`."""
    return join({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _resolve(host: str) -> list[tuple[socket.AddressFamily, str]]:
    try:
        return [(family, str(at[0])) for family, *_, at in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError) as error:
        raise StartError(f"--host {host!r} is no address or known name; give one of this machine's") from error
