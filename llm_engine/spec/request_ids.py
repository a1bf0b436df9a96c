"""The id that the router gives a call, and the forms in which each API shows it."""

import re
import secrets

_IN_AN_ANSWER = re.compile(r"(?:chatcmpl-|cmpl-|msg_|resp_)([0-9a-f]{24})[0-9a-f]*")


def new_id() -> str:
    return secrets.token_hex(12)


def bare_id(shown: str) -> str:
    """Return the id that an answer's own id holds. Any other text stays as it is."""
    found = _IN_AN_ANSWER.fullmatch(shown)
    return found[1] if found else shown
