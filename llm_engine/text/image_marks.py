"""While a chat is rewritten and rendered, each of its images is a numbered mark in a turn's text.

The marks hold a secret, so that no text which a user types can be taken for one.
"""

import re
import secrets
from typing import Any

from llm_engine.spec.errors import RequestError

_SECRET = secrets.token_hex(16)
UNNUMBERED_MARK = f"IMAGE{_SECRET}MARK"  # A template writes this in place of its own placeholder.
MARK = re.compile(rf"IMAGE{_SECRET}N(\d{{1,9}})MARK")


def image_mark(number: int) -> str:
    return f"IMAGE{_SECRET}N{number}MARK"


def split_at_marks(text: str) -> tuple[list[str], list[int]]:
    """Return the texts before, between and after the marks, and the marks' numbers."""
    pieces = MARK.split(text)
    return pieces[::2], list(map(int, pieces[1::2]))


def content_parts(text: str) -> list[dict[str, Any]]:
    """Return a turn's content as the list of parts that the templates of models with vision read."""
    first, *others = MARK.split(text)[::2]
    parts = [{"type": "text", "text": first}] if first or not others else []
    for after_image in others:
        parts.append({"type": "image"})
        if after_image:
            parts.append({"type": "text", "text": after_image})
    return parts


def lost_image() -> RequestError:
    message = "the chat template leaves out or repeats an image; give another with --chat-template"
    return RequestError("invalid_request", message, "messages")
