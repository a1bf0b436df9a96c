"""A client that cuts a text by UTF-16 units may leave half a surrogate pair, which becomes a replacement character."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_HIGH, _LOW = rb"[89ab][0-9a-f]{2}", rb"[c-f][0-9a-f]{2}"
_LONE_ESCAPE = re.compile(rb"\\u(?i:d%b(?!\\ud%b)|d(?<!\\ud%b\\ud)%b)" % (_HIGH, _LOW, _HIGH, _LOW))


def replace_lone_surrogates(text: str) -> str:
    """Return the text as valid Unicode."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def replace_lone_escapes(json: bytes) -> bytes:
    """Return JSON text in which no escape stands for half a pair."""
    if not _ESCAPE.search(json):
        return json
    # Once the escaped backslashes are spelled in another way, every backslash begins an escape.
    return _LONE_ESCAPE.sub(rb"\\ufffd", json.replace(rb"\\", rb"\u005c"))
