"""The scanner finds stop strings and markers in a text that arrives in pieces."""

from collections.abc import Sequence
from typing import NamedTuple


class Scan(NamedTuple):
    """A scan divides the text so far around its first match, if it has one."""

    before: str  # text that is now known to be no part of a match
    match: str | None = None
    after: str = ""


class StringScanner:
    """A scanner keeps back what may yet become a match.

    The first string to be completed wins, however the text is cut.
    """

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._openings = {string[0] for string in strings}
        self._held = ""

    def scan(self, piece: str) -> Scan:
        """Take the next piece of the text."""
        if not self._held and self._openings.isdisjoint(piece):
            return Scan(piece)
        text, self._held = self._held + piece, ""
        spans = [(start + len(string), start) for string in self._strings if (start := text.find(string)) >= 0]
        if spans:
            end, start = min(spans)
            return Scan(text[:start], text[start:end], text[end:])
        for start, char in enumerate(text):
            if char in self._openings and any(string.startswith(text[start:]) for string in self._strings):
                self._held = text[start:]
                return Scan(text[:start])
        return Scan(text)

    def flush(self) -> str:
        """Return what was kept back, because the text has ended."""
        held, self._held = self._held, ""
        return held
