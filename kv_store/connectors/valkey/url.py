"""A Valkey URL, with the schemes and option names of valkey-py.

valkey-py's `parse_url` takes no Sentinel, Cluster or list of hosts, and reads the path `/1/2` as database 12.
"""

import re
import ssl
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple
from urllib.parse import unquote, urlsplit

from kv_store.spec import StoreSpec, parse_seconds

Mode = Literal["standalone", "sentinel", "cluster"]

_MODES: dict[str, Mode] = {"": "standalone", "unix": "standalone", "sentinel": "sentinel", "cluster": "cluster"}
_DEFAULT_PORTS = {"standalone": 6379, "sentinel": 26379, "cluster": 6379}
_OPTIONS = ("db", "username", "password", "client_name", "socket_timeout", "socket_connect_timeout", "socket_keepalive")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
_TLS_PATHS = ("ca", "ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*_TLS_PATHS, "ssl_ca_data", "ssl_password", "ssl_cert_reqs", "ssl_check_hostname", "ssl_ciphers")
# These say how another program wants its replies and retries. They are accepted so that it can share its URL.
_IGNORED_OPTIONS = (
    "decode_responses",
    "encoding",
    "encoding_errors",
    "health_check_interval",
    "max_connections",
    "protocol",
    "retry_on_timeout",
)
_VERIFY_MODES = {"none": ssl.CERT_NONE, "optional": ssl.CERT_OPTIONAL, "required": ssl.CERT_REQUIRED}
_TRUE = ("1", "t", "true", "y", "yes", "on", "enabled")
_FALSE = ("0", "f", "false", "n", "no", "off", "disabled")


class Address(NamedTuple):
    host: str  # the path of a Unix socket, if there is no port
    port: int | None


@dataclass(frozen=True)
class Login:
    username: str | None = None
    password: str | None = field(default=None, repr=False)


class TLSSettings:
    """The settings of the TLS context that all connections share. Their files are read on first use."""

    def __init__(self, options: dict[str, str]) -> None:
        for name in _TLS_PATHS:
            if not options.get(name, "/").startswith("/"):
                raise ValueError(f"{name} needs an absolute path")
        if "ca" in options and "ssl_ca_certs" in options:
            raise ValueError("ca and ssl_ca_certs are the same option; keep one")
        if "ssl_keyfile" in options and "ssl_certfile" not in options:
            raise ValueError("ssl_keyfile needs ssl_certfile beside it")
        verify = options.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
        if verify not in _VERIFY_MODES:
            raise ValueError("ssl_cert_reqs is required, optional or none")
        self._options = options
        self._verify_mode = _VERIFY_MODES[verify]
        self._check_hostname = _flag(options, "ssl_check_hostname", default=True) and verify != "none"

    @cached_property
    def context(self) -> ssl.SSLContext:
        """Build the context. Raise ValueError, with the name of what cannot be loaded."""
        option = self._options.get
        ca_file = option("ca") or option("ssl_ca_certs")
        certificate, key = option("ssl_certfile"), option("ssl_keyfile")
        try:
            step = f"read certificates from {ca_file or option('ssl_ca_path') or 'ssl_ca_data'}"
            context = ssl.create_default_context(
                cafile=ca_file, capath=option("ssl_ca_path"), cadata=option("ssl_ca_data")
            )
            if certificate:
                step = f"load the client certificate {certificate} with the key in {key or certificate}"
                # With no password at all, OpenSSL would ask for one on the terminal.
                context.load_cert_chain(certificate, key, option("ssl_password", ""))
            if ciphers := option("ssl_ciphers"):
                step = "use ssl_ciphers"
                context.set_ciphers(ciphers)
        except OSError as error:
            raise ValueError(f"cannot {step}: {error.strerror or error}") from None
        context.check_hostname, context.verify_mode = self._check_hostname, self._verify_mode
        return context


class ValkeyUrl:
    """The servers to ask first (the seeds), and how to connect to any server. A bad URL raises ValueError."""

    def __init__(self, spec: StoreSpec) -> None:
        url = urlsplit(spec.url)
        base, _, variant = url.scheme.partition("+")
        if variant not in _MODES:
            raise ValueError(f"{base} can be followed by +sentinel, +cluster or +unix, but not by +{variant}")
        self.mode = _MODES[variant]
        uses_tls = base in ("valkeys", "rediss")
        known: tuple[str, ...] = (*_OPTIONS, *_TLS_OPTIONS) if uses_tls else _OPTIONS
        if self.mode == "sentinel":
            known += _SENTINEL_OPTIONS
        options = {name: value for name, value in spec.options(*known, *_IGNORED_OPTIONS).items() if value}

        hosts = url.netloc.rpartition("@")[2]
        path = unquote(url.path)
        self.service = path_db = ""
        if "unix" in (base, variant) or (not hosts and path and not variant and not uses_tls):
            if hosts or not path.startswith("/") or uses_tls or self.mode != "standalone":
                raise ValueError("a Unix socket needs its absolute path, and takes no TLS: write unix:///path/to.sock")
            self.seeds = [Address(path, None)]
        else:
            self.seeds = [_address(host, _DEFAULT_PORTS[self.mode]) for host in hosts.split(",") if host]
            self.service, path_db = self._read_path(url.scheme, path)
        if not re.fullmatch(r"[0-9]{1,9}", db := options.get("db") or path_db or "0"):
            raise ValueError("db is the number of a database")
        self.db = int(db)

        self.login = Login(unquote(url.username or "") or options.get("username"), spec.password)
        self.sentinel_login = Login(options.get("sentinel_username"), options.get("sentinel_password"))
        self.tls = TLSSettings(options) if uses_tls else None
        self.client_name = options.get("client_name")
        self.keepalive = _flag(options, "socket_keepalive", default=False)
        self.timeout_s = self.connect_timeout_s = spec.timeout_s
        if "socket_connect_timeout" in options:
            self.connect_timeout_s = parse_seconds("socket_connect_timeout", options["socket_connect_timeout"])

    @property
    def location(self) -> tuple[object, ...]:
        """A value that is equal for all URLs of one database, however they are spelled."""
        return frozenset(self.seeds), self.service, self.db

    def _read_path(self, scheme: str, path: str) -> tuple[str, str]:
        """Return the Sentinel service and the database number that the path holds."""
        if self.mode == "sentinel":
            if not (self.seeds and (match := re.fullmatch(r"/([^/]+)/?([0-9]*)/?", path))):
                raise ValueError(f"write {scheme}://HOST:PORT,HOST:PORT/SERVICE, with the name that the sentinels use")
            return match[1], match[2]
        if not (self.seeds and (match := re.fullmatch(r"/?([0-9]*)/?", path))):
            raise ValueError(f"write {scheme}://HOST:PORT, with /NUMBER after it to choose a database")
        if len(self.seeds) > 1 and self.mode == "standalone":
            raise ValueError(f"several hosts need {scheme}+sentinel:// or {scheme}+cluster://")
        return "", match[1]


def _address(text: str, default_port: int) -> Address:
    url = urlsplit(f"//{text.strip()}")
    return Address(url.hostname or "localhost", url.port or default_port)


def _flag(options: dict[str, str], name: str, default: bool) -> bool:
    if name not in options:
        return default
    if (value := options[name].lower()) not in _TRUE + _FALSE:
        raise ValueError(f"{name} is true or false")
    return value in _TRUE
