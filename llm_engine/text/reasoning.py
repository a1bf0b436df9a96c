"""A reasoning parser separates a thinking model's reasoning from its answer, as the text streams."""

from dataclasses import dataclass

from llm_engine.text.openings import OpeningScanner
from llm_engine.text.stops import StringScanner

MESSAGE, RECIPIENT = "<|message|>", "to=functions"
_MESSAGE_ENDS = ("<|end|>", "<|return|>", "<|call|>")
_NEXT_MESSAGE = r"<\|(?:end|return|call)\|><\|start\|>"


@dataclass(frozen=True)
class ReasoningFormat:
    """A format says what a model family writes around its reasoning, and before its answer."""

    opener: str
    closer: str
    answer_header: str = ""
    after_closer: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        """These strings must reach the parser even if they are special tokens."""
        if self == CHANNELS:
            return ("<|start|>", "<|channel|>", "<|constrain|>", MESSAGE, *_MESSAGE_ENDS)
        return "<|channel>" if self == THOUGHT_CHANNEL else self.opener, self.closer


THINK_TAGS = ReasoningFormat("<think>", "</think>")
CHANNELS = ReasoningFormat(
    "<|channel|>analysis<|message|>", "<|end|><|start|>", "<|channel|>final<|message|>", "assistant"
)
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
    call_opening: str = ""  # A tool call ends the reasoning too, and this regex finds one.

    def parser(self) -> "TagParser | ChannelParser":
        return ChannelParser() if self.format == CHANNELS else TagParser(self)


def expected_reasoning(
    form: ReasoningFormat | None, prompt: str, begun: str, exact: bool, call_opening: str = ""
) -> Reasoning | None:
    """Return the reasoning that may follow a prompt. `begun` is the text of a final message that the model goes on."""
    if form is None:
        return None
    if form == CHANNELS:
        return None if begun or prompt.endswith(form.answer_header) else Reasoning(form, False)
    opened = prompt.rstrip().endswith(form.opener) or (form.opener in begun and form.closer not in begun)
    closed = bool(begun) or prompt.rstrip().endswith(form.closer)
    return Reasoning(form, opened, exact, call_opening) if opened or not closed else None


class TagParser:
    """This parser expects reasoning first or not at all. It drops the white space after each marker."""

    def __init__(self, reasoning: Reasoning) -> None:
        self._format, self._exact = reasoning.format, reasoning.exact
        # This is the text so far, while it may yet be the opener.
        self._start: str | None = None if reasoning.opened else ""
        self.thinking = self._trim = reasoning.opened
        self.skipped_closer = ""  # If a call ended the reasoning, this marker may still follow.
        self._close = StringScanner([reasoning.format.closer])
        self._calls = OpeningScanner(reasoning.call_opening) if reasoning.call_opening else None

    def parse(self, text: str, last: bool, cut: bool = False) -> tuple[str, str]:
        """Return the reasoning and the answer that `text` adds.

        `last` marks the end of the sample. With `cut` that end is the token limit, so a marker's first part is dropped.
        """
        ended = last and not cut
        if self._start is not None:
            text, self._start = self._start + text, None
            start = text.lstrip()
            if start.startswith(self._format.opener):
                text, self.thinking, self._trim = start.removeprefix(self._format.opener), True, True
            elif self._format.opener.startswith(start) and not (ended or (last and not start)):
                self._start = text
                return "", ""
        reasoning = ""
        if self.thinking:
            reasoning, text = self._think(self._trimmed(text), ended)
        return reasoning, self._trimmed(text)

    def _think(self, text: str, ended: bool) -> tuple[str, str]:
        """Divide the text where the closer or a call ends the reasoning."""
        reasoning, closer, answer = self._close.scan(text)
        if self._calls:
            reasoning, opening, call = self._calls.scan(reasoning)
            if opening:
                self.thinking, self.skipped_closer = False, self._format.closer
                return reasoning, opening + call + (closer or self._close.flush()) + answer
            if closer or ended:
                reasoning += self._calls.flush()
        if closer:
            self.thinking, self._trim = False, True
        elif ended:
            reasoning += self._close.flush()
        return reasoning, answer

    def _trimmed(self, text: str) -> str:
        if self._trim:
            text = text.lstrip("\n" if self._exact and not self.thinking else None)
            self._trim = not text
        return text


class ChannelParser:
    """This parser reads gpt-oss's messages, each a header and a body. The `analysis` channel is the reasoning.

    The headers are left out of the answer. A message to a function ends the turn, and the answer has all of it from its
    recipient on, in a line of its own.
    """

    skipped_closer = ""

    def __init__(self) -> None:
        self.thinking = False
        self._header = ""
        self._body: OpeningScanner | None = None  # This finds the next message, and is None within a header.
        self._calling = False

    def parse(self, text: str, last: bool, cut: bool = False) -> tuple[str, str]:
        """Return the reasoning and the answer that `text` adds. The arguments are those of `TagParser.parse`."""
        reasoning = answer = ""
        while not self._calling:
            if self._body is None:
                self._header, found, text = (self._header + text).partition(MESSAGE)
                if (recipient := self._header.find(RECIPIENT)) >= 0:
                    self._calling, text = True, f"\n{self._header[recipient:]}{found}{text}"
                    break
                if not found:
                    return reasoning, answer
                self.thinking, self._header = "<|channel|>analysis" in self._header, ""
                # A stray backtick must not keep the reasoning open, for that would lose the answer.
                self._body = OpeningScanner(_NEXT_MESSAGE, skips_code=not self.thinking)
            body, boundary, text = self._body.scan(text)
            if last and not cut and not (held := self._body.flush()).startswith(_MESSAGE_ENDS):
                body += held
            reasoning, answer = (reasoning + body, answer) if self.thinking else (reasoning, answer + body)
            if not boundary:
                return reasoning, answer
            self.thinking, self._body = False, None
        return reasoning, answer + text
