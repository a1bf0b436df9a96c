"""Scanners find stop strings and markup in a text that arrives in pieces. Markup in quoted code is only text."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import regex

# A fence opens at the start of a line or, as models also write it, at the end of one.
_FENCE = re.compile(r"[\s>]*(`{3,}(?=[^`]*$)|~{3}(?=[\w+-]*\s*$))|[^`]*(`{3,})[\w+-]*\s*\n", re.ASCII)
_BACKTICKS = re.compile("`+")


class Scan(NamedTuple):
    """The text so far, divided around its first match, if it has one."""

    before: str  # text that is now known to be no part of a match
    match: str | None = None
    after: str = ""


class StringScanner:
    """Finds the first of some strings to end, however the text is cut, and holds back what may yet become one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._first_chars = {string[0] for string in strings}
        self._held = ""

    def scan(self, piece: str) -> Scan:
        """Take the next piece of the text."""
        if not self._held and self._first_chars.isdisjoint(piece):
            return Scan(piece)
        text, self._held = self._held + piece, ""
        spans = [(start + len(string), start) for string in self._strings if (start := text.find(string)) >= 0]
        if spans:
            end, start = min(spans)
            return Scan(text[:start], text[start:end], text[end:])
        for start, char in enumerate(text):
            if char in self._first_chars and any(string.startswith(text[start:]) for string in self._strings):
                self._held = text[start:]
                return Scan(text[:start])
        return Scan(text)

    def flush(self) -> str:
        """Return what was kept back, because the text has ended."""
        held, self._held = self._held, ""
        return held


class QuotedCode:
    """Tracks Markdown's code fences and code spans through a text. A span ends with its line at the latest."""

    def __init__(self) -> None:
        self._fence = ""  # the run of backticks or tildes that opened the fence which this line began in
        self._line = ""

    def add(self, text: str) -> None:
        *line_ends, rest = text.split("\n")
        for line_end in line_ends:
            self._fence = self._fence_after(f"{self._line}{line_end}\n")
            self._line = ""
        self._line += rest

    @property
    def is_open(self) -> bool:
        """Tell whether the next character is code."""
        if self._fence_after(self._line):
            return True
        runs = _BACKTICKS.findall(self._line)
        if self._fence.startswith("`"):  # The first run has closed that fence.
            runs = runs[1:]
        span = ""  # the run of backticks that opened the current span
        for run in runs:
            span = "" if run == span else span or run
        return bool(span)

    def _fence_after(self, line: str) -> str:
        if self._fence:
            closes = re.match(rf"[\s>]*{self._fence}{self._fence[0]}*+(?!\w)", line, re.ASCII)
            return "" if closes else self._fence
        opens = _FENCE.match(line)
        return opens[1] or opens[2] if opens else ""


class OpeningScanner:
    """Finds the first match of a regex outside quoted code, and holds back what may yet become one.

    The regex may look behind by one character, and the text begins as if after a line break. `at_start` is a second
    regex, which may match only there.
    """

    def __init__(self, pattern: str, at_start: str = "", skips_code: bool = True) -> None:
        self._pattern = regex.compile(pattern or "(?!)")
        self._at_start = regex.compile(at_start) if at_start else None
        self._code = QuotedCode() if skips_code else None
        self._previous_char, self._held = "\n", ""

    def scan(self, piece: str) -> Scan:
        """Take the next piece of the text."""
        text, self._held = self._held + piece, ""
        if self._at_start and (found := self._at_start.match(text, partial=True)):
            if not found.partial:
                return Scan("", found[0], text[found.end() :])
            self._held = text
            return Scan("")
        self._at_start = None
        text, passed = self._previous_char + text, 1  # That character is there only for the regex to look behind at.
        for found in self._pattern.finditer(text, partial=True):
            if not found.start():
                continue
            self._advance(text[passed : found.start()])
            passed = found.start()
            if found[0] and not (self._code and self._code.is_open):
                if not found.partial:
                    return Scan(text[1:passed], found[0], text[found.end() :])
                self._held = text[passed:]
                return Scan(text[1:passed])
        self._advance(text[passed:])
        return Scan(text[1:])

    def flush(self) -> str:
        """Return what was kept back, because the text has ended."""
        held, self._held = self._held, ""
        return held

    def _advance(self, text: str) -> None:
        self._previous_char = text[-1:] or self._previous_char
        if self._code:
            self._code.add(text)
