"""This module finds where markup begins in a model's text. Markup that stands in quoted code is only text."""

import re

import regex

from llm_engine.text.stops import Scan

# A fence opens at the start of a line or, as models also write it, at the end of one.
_FENCE = re.compile(r"[\s>]*(`{3,}(?=[^`]*$)|~{3}(?=[\w+-]*\s*$))|[^`]*(`{3,})[\w+-]*\s*\n", re.ASCII)
_RUN = re.compile("`+")


class QuotedCode:
    """This follows Markdown's code fences and code spans through a text. A span ends with its line at the latest."""

    def __init__(self) -> None:
        self._fence = ""  # the run of backticks or tildes that opened the fence which this line began in
        self._line = ""

    def add(self, text: str) -> None:
        *ends, rest = text.split("\n")
        for end in ends:
            self._fence, self._line = self._fence_after(f"{self._line}{end}\n"), ""
        self._line += rest

    @property
    def is_open(self) -> bool:
        """Tell whether the next character is code."""
        if self._fence_after(self._line):
            return True
        span = ""
        for run in _RUN.findall(self._line)[self._fence.count("`", 0, 1) :]:
            span = "" if run == span else span or run
        return bool(span)

    def _fence_after(self, line: str) -> str:
        if self._fence:
            closes = re.match(rf"[\s>]*{self._fence}{self._fence[0]}*+(?!\w)", line, re.ASCII)
            return "" if closes else self._fence
        opens = _FENCE.match(line)
        return opens[1] or opens[2] if opens else ""


class OpeningScanner:
    """A scanner finds the first match of a regex outside quoted code, and keeps back what may yet become one.

    The regex may look behind by one character, and the text begins as if after a line break. `at_start` is a second
    regex, which may match only there.
    """

    def __init__(self, pattern: str, at_start: str = "", skips_code: bool = True) -> None:
        self._pattern = regex.compile(pattern or "(?!)")
        self._at_start = regex.compile(at_start) if at_start else None
        self._code = QuotedCode() if skips_code else None
        self._last_passed, self._held = "\n", ""

    def scan(self, piece: str) -> Scan:
        """Take the next piece of the text."""
        text, self._held = self._held + piece, ""
        if self._at_start and (found := self._at_start.match(text, partial=True)):
            if not found.partial:
                return Scan("", found[0], text[found.end() :])
            self._held = text
            return Scan("")
        self._at_start = None
        text, passed = self._last_passed + text, 1
        for found in self._pattern.finditer(text, partial=True):
            if not found.start():
                continue
            self._pass(text[passed : found.start()])
            passed = found.start()
            if found[0] and not (self._code and self._code.is_open):
                if not found.partial:
                    return Scan(text[1:passed], found[0], text[found.end() :])
                self._held = text[passed:]
                return Scan(text[1:passed])
        self._pass(text[passed:])
        return Scan(text[1:])

    def flush(self) -> str:
        """Return what was kept back, because the text has ended."""
        held, self._held = self._held, ""
        return held

    def _pass(self, text: str) -> None:
        self._last_passed = text[-1:] or self._last_passed
        if self._code:
            self._code.add(text)
