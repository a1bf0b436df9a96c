"""The reasoning parser separates a thinking model's reasoning from its answer, as the text streams."""

from llm_engine.frontend.stops import StringScanner

OPEN, CLOSE = "<think>", "</think>"


class ReasoningParser:
    """This parser expects reasoning first or not at all. It drops the white space after each marker."""

    def __init__(self, opened: bool) -> None:
        self._start: str | None = None if opened else ""  # the text so far, while it may yet be the opening marker
        self._thinking = self._trim = opened
        self._close = StringScanner([CLOSE])

    def parse(self, text: str, last: bool) -> tuple[str, str]:
        """Return the reasoning and the answer that `text` adds. `last` marks the end of the sample."""
        if self._start is not None:
            text, self._start = self._start + text, None
            start = text.lstrip()
            if start.startswith(OPEN):
                text, self._thinking, self._trim = start.removeprefix(OPEN), True, True
            elif OPEN.startswith(start) and not last:
                self._start = text
                return "", ""
        reasoning = ""
        if self._thinking:
            reasoning, closed, text = self._close.scan(self._trimmed(text))
            if closed:
                self._thinking, self._trim = False, True
            elif last:
                reasoning += self._close.flush()
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._trim:
            text = text.lstrip()
            self._trim = not text
        return text
