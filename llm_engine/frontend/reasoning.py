"""A reasoning parser separates a thinking model's reasoning from its answer, as the text streams."""

import re
from dataclasses import dataclass

from llm_engine.frontend.stops import StringScanner

MESSAGE, CALL = "<|message|>", "<|call|>"
_MESSAGE_ENDS = ("<|end|>", "<|return|>", CALL)


@dataclass(frozen=True)
class ReasoningFormat:
    """A format says what a model family writes around its reasoning, and before its answer."""

    opener: str
    closer: str
    answer_header: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        """These strings must reach the parser even if they are special tokens."""
        if self == CHANNELS:
            return ("<|start|>", "<|channel|>", "<|constrain|>", MESSAGE, *_MESSAGE_ENDS)
        return "<|channel>" if self == THOUGHT_CHANNEL else self.opener, self.closer


THINK_TAGS = ReasoningFormat("<think>", "</think>")
CHANNELS = ReasoningFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>")
THOUGHT_CHANNEL = ReasoningFormat("<|channel>thought", "<channel|>")  # Gemma 4's
REASONING_FORMATS = (CHANNELS, THOUGHT_CHANNEL, THINK_TAGS, ReasoningFormat("[THINK]", "[/THINK]"))


def detect_format(template: str) -> ReasoningFormat | None:
    """Return the format whose markers a chat template writes, if there is one."""
    return next((form for form in REASONING_FORMATS if form.opener in template or form.closer in template), None)


@dataclass(frozen=True)
class Reasoning:
    """This says that an answer may begin with reasoning."""

    format: ReasoningFormat
    opened: bool  # The prompt ends within the reasoning.
    exact: bool = False  # The answer has a grammar, so only line breaks may be trimmed from its start.

    def parser(self) -> "TagParser | ChannelParser":
        return ChannelParser() if self.format == CHANNELS else TagParser(self)


def expected_reasoning(form: ReasoningFormat | None, prompt: str, begun: str, exact: bool) -> Reasoning | None:
    """Return the reasoning that may follow a prompt. `begun` is the text of a final message that the model goes on."""
    if form is None:
        return None
    if form == CHANNELS:
        return None if begun or prompt.endswith(form.answer_header) else Reasoning(form, False)
    opened = prompt.rstrip().endswith(form.opener) or (form.opener in begun and form.closer not in begun)
    closed = bool(begun) or prompt.rstrip().endswith(form.closer)
    return Reasoning(form, opened, exact) if opened or not closed else None


class TagParser:
    """This parser expects reasoning first or not at all. It drops the white space after each marker."""

    def __init__(self, reasoning: Reasoning) -> None:
        self._opener, self._exact = reasoning.format.opener, reasoning.exact
        # This is the text so far, while it may yet be the opener.
        self._start: str | None = None if reasoning.opened else ""
        self.thinking = self._trim = reasoning.opened
        self._close = StringScanner([reasoning.format.closer])

    def parse(self, text: str, last: bool) -> tuple[str, str]:
        """Return the reasoning and the answer that `text` adds. `last` marks the end of the sample."""
        if self._start is not None:
            text, self._start = self._start + text, None
            start = text.lstrip()
            if start.startswith(self._opener):
                text, self.thinking, self._trim = start.removeprefix(self._opener), True, True
            elif self._opener.startswith(start) and not last:
                self._start = text
                return "", ""
        reasoning = ""
        if self.thinking:
            reasoning, closed, text = self._close.scan(self._trimmed(text))
            if closed:
                self.thinking, self._trim = False, True
            elif last:
                reasoning += self._close.flush()
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._trim:
            text = text.lstrip("\n" if self._exact and not self.thinking else None)
            self._trim = not text
        return text


class ChannelParser:
    """This parser reads gpt-oss's messages, each a header and a body. The `analysis` channel is the reasoning.

    The headers are left out of the answer, but a message to a function begins with `<|call|>NAME<|message|>` there.
    """

    def __init__(self) -> None:
        self.thinking = False
        self._header: str | None = ""  # This is None within a body.
        self._ends = StringScanner(_MESSAGE_ENDS)

    def parse(self, text: str, last: bool) -> tuple[str, str]:
        """Return the reasoning and the answer that `text` adds. `last` marks the end of the sample."""
        reasoning = answer = ""
        while True:
            if self._header is not None:
                self._header, found, text = (self._header + text).partition(MESSAGE)
                if not found:
                    return reasoning, answer
                function = re.search(r"to=functions\.([\w.:-]+)", self._header)
                answer += f"{CALL}{function[1]}{MESSAGE}" if function else ""
                self.thinking, self._header = not function and "<|channel|>analysis" in self._header, None
            body, ended, text = self._ends.scan(text)
            body += self._ends.flush() if last else ""
            reasoning, answer = (reasoning + body, answer) if self.thinking else (reasoning, answer + body)
            if not ended:
                return reasoning, answer
            self.thinking, self._header = False, ""
