"""This module checks the API keys and the admin keys of both fronts."""

import hmac
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from llm_engine.spec.errors import RequestError, StartError


class Access:
    """This class holds the keys. Each check takes the value of the `authorization` header, and raises RequestError."""

    def __init__(self, api_keys: Sequence[str], admin_keys: Sequence[str]) -> None:
        self._api = [_digest(key) for key in api_keys]
        self._admin = [_digest(key) for key in admin_keys]

    def check(self, authorization: str | None) -> None:
        """Require an API key or an admin key. A cluster without API keys is open."""
        if self._api and not _matches(authorization, self._api + self._admin):
            raise RequestError("invalid_api_key", "the API key is missing or wrong; send `Authorization: Bearer KEY`")

    def identify(self, authorizations: Sequence[str | None]) -> bytes:
        """Require one of the values to pass `check`, and return its key's digest. An open cluster has one caller."""
        for authorization in authorizations if self._api else ():
            if _matches(authorization, self._api + self._admin):
                return _offered(authorization)[1]
        self.check(None)
        return b""

    def check_admin(self, authorization: str | None) -> None:
        """Require an admin key, even if the cluster has no API keys."""
        if not _matches(authorization, self._admin):
            self.check(authorization)
            raise RequestError("permission_denied", "this call needs the admin key; set $CLUSTERCTL_ADMIN_KEY")


def read_keys(path: Path) -> tuple[str, ...]:
    """Read a file of one key a line, skipping blank lines and lines that begin with #. No error quotes a key."""
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except OSError as error:
        raise StartError(f"cannot read the key file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartError(f"the key file {path} is not UTF-8; save it as UTF-8") from None
    keys = tuple(
        checked_key(line, f"line {number} of {path}")
        for number, line in enumerate(lines, 1)
        if line and not line.startswith("#")
    )
    if not keys:
        raise StartError(f"the key file {path} holds no key; write one key a line")
    return keys


def checked_key(key: str, source: str) -> str:
    """Return the key, or refuse it if a client could not put it in a header."""
    if not key or not all("!" <= char <= "~" for char in key):
        raise StartError(f"{source} is not a key: a key is printable ASCII without spaces")
    return key


def _digest(key: str) -> bytes:
    # Digests have one length, so comparing them does not give away a key's.
    return sha256(key.encode(errors="replace")).digest()


def _matches(authorization: str | None, digests: Sequence[bytes]) -> bool:
    """Tell whether the header holds one of the keys. The time that this takes does not depend on which."""
    scheme, offered = _offered(authorization)
    return sum(hmac.compare_digest(offered, digest) for digest in digests) > 0 and scheme.lower() == "bearer"


def _offered(authorization: str | None) -> tuple[str, bytes]:
    """Return a header's scheme, and the digest of its key."""
    scheme, _, key = (authorization or "").strip().partition(" ")
    return scheme, _digest(key.strip())
