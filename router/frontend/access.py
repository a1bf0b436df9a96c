"""The API keys and admin keys, which the HTTP and gRPC servers both check here."""

import hmac
import logging
import re
from collections.abc import Callable, Collection, Sequence
from functools import cache
from hashlib import scrypt, sha256
from pathlib import Path
from typing import NamedTuple

from llm_engine.spec.errors import RequestError, StartError
from router.frontend.watched_files import WatchedFiles

logger = logging.getLogger("clusterctl.router")
_NAMED_KEY = re.compile(r"([A-Za-z0-9_.@-]{1,64}):\s+(.*)")


class Caller(NamedTuple):
    """The holder of a key: the key's digest, and the name that the key's file gives it."""

    digest: bytes = b""
    name: str | None = None
    is_admin: bool = False

    @property
    def tenant(self) -> str:
        """The owner of the caller's cache and responses: the key's name, or else the key. Empty without API keys."""
        return self.name or (_unnamed_tenant(self.digest) if self.digest else "")

    @property
    def visible_tenant(self) -> str | None:
        """The one tenant whose figures the caller may see, or None for those of all."""
        return None if self.is_admin else self.tenant


class _KeyRing:
    """The keys of one kind: those that were given, and those that their file has now."""

    def __init__(self, keys: Sequence[str], file: str | None, tenants: Callable[[], Collection[str]]) -> None:
        given = [Caller(_digest(key)) for key in keys]
        self._tenants: set[str] = set()  # those that have settings, and a key in the file

        def read() -> list[Caller]:
            names = read_keys(Path(str(file)))
            for name in sorted(self._tenants.difference(names.values())):
                logger.warning("%s no longer has a key named %r, so that entry of `tenants` is unused", file, name)
            self._tenants = {name for name in names.values() if name and name in tenants()}
            return [Caller(_digest(key), name) for key, name in names.items()] + given

        self.configured = bool(keys or file)
        self._callers = WatchedFiles([file] if file else [], read, given)
        self._callers.current()

    def find(self, authorization: str | None) -> Caller | None:
        """Return whose key the header holds. The time that this takes does not depend on which it is."""
        scheme, _, key = (authorization or "").strip().partition(" ")
        offered = _digest(key.strip())
        found = [caller for caller in self._callers.current() if hmac.compare_digest(offered, caller.digest)]
        return found[0] if found and scheme.lower() == "bearer" else None


class Access:
    """The cluster's keys. Each check takes values of the `authorization` header, and raises RequestError."""

    def __init__(
        self,
        api_keys: Sequence[str],
        admin_keys: Sequence[str],
        api_key_file: str | None = None,
        admin_key_file: str | None = None,
        tenants: Callable[[], Collection[str]] = tuple,
    ) -> None:
        """`tenants` lists the names that have settings. A key file that loses one is still used, with a warning."""
        self._api = _KeyRing(api_keys, api_key_file, tenants)
        self._admin = _KeyRing(admin_keys, admin_key_file, tenants)

    def check(self, *authorizations: str | None) -> Caller:
        """Require an API key or an admin key in one of the values, unless the cluster has no API keys."""
        if not self._api.configured:
            return Caller()
        for authorization in authorizations:
            admin = self._admin.find(authorization)
            if caller := self._api.find(authorization) or admin:
                return caller._replace(is_admin=admin is not None)
        raise RequestError("invalid_api_key", "the API key is missing or wrong; send `Authorization: Bearer KEY`")

    def check_holder(self, authorization: str | None) -> Caller:
        """Require a key of either kind. On a cluster without API keys, that can only be an admin key."""
        if self._api.configured:
            return self.check(authorization)
        self.check_admin(authorization)
        return Caller(is_admin=True)

    def check_admin(self, authorization: str | None) -> None:
        """Require an admin key, even if the cluster has no API keys."""
        if not self._admin.find(authorization):
            self.check(authorization)
            raise RequestError("permission_denied", "this call needs the admin key; set $CLUSTERCTL_ADMIN_KEY")


def read_keys(path: Path) -> dict[str, str | None]:
    """Map each key of a file to its name. A line is `KEY`, `NAME: KEY`, blank, or a comment. No error quotes a key."""
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except OSError as error:
        raise StartError(f"cannot read the key file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartError(f"the key file {path} is not UTF-8; save it as UTF-8") from None
    keys: dict[str, str | None] = {}
    for number, line in enumerate(lines, 1):
        if line and not line.startswith("#"):
            name, key = named.groups() if (named := _NAMED_KEY.fullmatch(line)) else (None, line)
            keys[checked_key(key, f"line {number} of {path}")] = name
    return keys


def checked_key(key: str, source: str) -> str:
    """Return the key, or refuse it if a client could not put it in a header."""
    if not key or not all("!" <= char <= "~" for char in key):
        raise StartError(f"{source} is not a key: a key is printable ASCII without spaces")
    return key


def _digest(key: str) -> bytes:
    # Digests have one length, so comparing them does not give away a key's.
    return sha256(key.encode(errors="replace")).digest()


@cache  # Only keys that have passed a check come here.
def _unnamed_tenant(key_digest: bytes) -> str:
    """Return a key's tenant. It gets stored, so a slow hash makes guesses at the key costly. No name has a colon."""
    return "key:" + scrypt(key_digest, salt=b"clusterctl tenant 1", n=2**12, r=8, p=1, dklen=16).hex()
