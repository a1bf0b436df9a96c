"""The id that the router gives a call, and the forms in which users meet it."""

import re
import secrets

CALL_ID = re.compile(r"[0-9a-f]{24}")
SHORT_ID = re.compile(r"[0-9a-f]{8,23}")  # the start of one, as the console shows it
_IN_AN_ANSWER = re.compile(rf"(?:chatcmpl-|cmpl-|msg_|resp_)({CALL_ID.pattern})[0-9a-f]*")
_OF_A_PROMPT = re.compile(r"([0-9a-f]{8,24})-\d+")


def new_id() -> str:
    return secrets.token_hex(12)


def bare_id(shown: str) -> str:
    """Return the id that an answer's own id holds. Any other text stays as it is."""
    found = _IN_AN_ANSWER.fullmatch(shown)
    return found[1] if found else shown


def call_id_of(shown: str) -> str:
    """Return the id of the whole call, given that of an answer or of one prompt. Any other text stays as it is."""
    found = _OF_A_PROMPT.fullmatch(shown)
    return found[1] if found else bare_id(shown)
