"""A reasoning parser separates a thinking model's reasoning from its answer, as the text streams."""

from dataclasses import dataclass

from llm_engine.text.scanners import OpeningScanner, StringScanner

MESSAGE, RECIPIENT = "<|message|>", "to=functions"
_MESSAGE_ENDS = ("<|end|>", "<|return|>", "<|call|>")
_NEXT_MESSAGE = r"<\|(?:end|return|call)\|><\|start\|>"


@dataclass(frozen=True)
class ReasoningFormat:
    """What a model family writes around its reasoning, and before its answer."""

    opener: str
    closer: str
    answer_header: str = ""
    after_closer: str = ""
    answer_tags: tuple[str, ...] = ()  # The model may write its answer between these two.

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that must reach the parser even if they are special tokens."""
        if self == CHANNELS:
            return ("<|start|>", "<|channel|>", "<|constrain|>", MESSAGE, *_MESSAGE_ENDS)
        return ("<|channel>", self.closer) if self == THOUGHT_CHANNEL else (self.opener, self.closer, *self.answer_tags)


THINK_TAGS = ReasoningFormat("<think>", "</think>")
CHANNELS = ReasoningFormat(
    "<|channel|>analysis<|message|>", "<|end|><|start|>", "<|channel|>final<|message|>", "assistant"
)
THOUGHT_CHANNEL = ReasoningFormat("<|channel>thought", "<channel|>")  # Gemma 4's
THINK_AND_RESPONSE_TAGS = ReasoningFormat("<think>", "</think>", answer_tags=("<response>", "</response>"))  # Granite's
REASONING_FORMATS = (
    CHANNELS,
    THOUGHT_CHANNEL,
    THINK_TAGS,
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("Here is my thought process:", "Here is my response:"),  # Granite 3.2's
)


def detect_format(template: str) -> ReasoningFormat | None:
    """Return the format whose markers a chat template writes, if there is one."""
    if "".join(THINK_AND_RESPONSE_TAGS.answer_tags) in template:  # The instructions show them as an empty pair.
        return THINK_AND_RESPONSE_TAGS
    return next((each for each in REASONING_FORMATS if each.opener in template or each.closer in template), None)


@dataclass(frozen=True)
class Reasoning:
    """The reasoning with which an answer may begin."""

    format: ReasoningFormat
    opened: bool  # The prompt ends within the reasoning.
    exact: bool = False  # The answer has a grammar, so only line breaks may be trimmed from its start.
    call_opening: str = ""  # A tool call ends the reasoning too, and this regex finds one.

    def parser(self) -> "TagParser | ChannelParser":
        return ChannelParser() if self.format == CHANNELS else TagParser(self)


def expected_reasoning(
    reasoning_format: ReasoningFormat | None, prompt: str, continued: str, exact: bool, call_opening: str = ""
) -> Reasoning | None:
    """Return the reasoning that may follow a prompt. `continued` is a final message that the model goes on with."""
    if reasoning_format is None:
        return None
    if reasoning_format == CHANNELS:
        return None if continued or prompt.endswith(CHANNELS.answer_header) else Reasoning(CHANNELS, opened=False)
    opener, closer = reasoning_format.opener, reasoning_format.closer
    opened = prompt.rstrip().endswith(opener) or (opener in continued and closer not in continued)
    closed = bool(continued) or prompt.rstrip().endswith(closer)
    return Reasoning(reasoning_format, opened, exact, call_opening) if opened or not closed else None


class TagParser:
    """A parser of reasoning that comes first or not at all. It drops the white space after each marker."""

    def __init__(self, reasoning: Reasoning) -> None:
        self._format, self._exact = reasoning.format, reasoning.exact
        self._undecided: str | None = None if reasoning.opened else ""  # the text, while it may yet be the opener
        self.thinking = self._trims_start = reasoning.opened
        self.skipped_closer = ""  # If a call ended the reasoning, this marker may still follow.
        self._closer_scanner = StringScanner([reasoning.format.closer])
        self._call_scanner = OpeningScanner(reasoning.call_opening) if reasoning.call_opening else None
        self._answer_tags: _TagStripper | None = None

    def parse(self, text: str, last: bool, cut: bool = False) -> tuple[str, str]:
        """Return the reasoning and the answer that `text` adds.

        `last` marks the end of the sample. With `cut` that end is the token limit, so a marker's first part is dropped.
        """
        ended = last and not cut
        if self._undecided is not None:
            text, self._undecided = self._undecided + text, None
            start = text.lstrip()
            if start.startswith(self._format.opener):
                text = start.removeprefix(self._format.opener)
                self.thinking = self._trims_start = True
            elif self._format.opener.startswith(start) and not (ended or (last and not start)):
                self._undecided = text
                return "", ""
        reasoning = ""
        if self.thinking:
            reasoning, text = self._split_reasoning(self._trimmed(text), ended)
        answer = self._trimmed(text)
        return reasoning, self._answer_tags.strip(answer, ended) if self._answer_tags else answer

    def _split_reasoning(self, text: str, ended: bool) -> tuple[str, str]:
        """Divide the text where the closer or a call ends the reasoning."""
        reasoning, closer, answer = self._closer_scanner.scan(text)
        if self._call_scanner:
            reasoning, opening, call = self._call_scanner.scan(reasoning)
            if opening:
                self.thinking, self.skipped_closer = False, self._format.closer
                return reasoning, opening + call + (closer or self._closer_scanner.flush()) + answer
            if closer or ended:
                reasoning += self._call_scanner.flush()
        if closer:
            self.thinking, self._trims_start = False, True
            if self._format.answer_tags and not self._exact:
                self._answer_tags = _TagStripper(*self._format.answer_tags)
        elif ended:
            reasoning += self._closer_scanner.flush()
        return reasoning, answer

    def _trimmed(self, text: str) -> str:
        if self._trims_start:
            text = text.lstrip("\n" if self._exact and not self.thinking else None)
            self._trims_start = not text
        return text


class _TagStripper:
    """Takes a pair of tags from around a text that arrives in pieces. Anywhere else in it they are text."""

    def __init__(self, start: str, end: str) -> None:
        self._start, self._end = start, end
        self._is_tagged: bool | None = None
        self._held = ""

    def strip(self, piece: str, ended: bool) -> str:
        text, self._held = self._held + piece, ""
        if self._is_tagged is None:
            if self._start.startswith(text) and text != self._start and not ended:
                self._held = text
                return ""
            self._is_tagged, text = text.startswith(self._start), text.removeprefix(self._start)
        if not self._is_tagged:
            return text
        before, bracket, rest = text.rpartition(self._end[0])
        tail = bracket + rest
        if bracket and (tail.rstrip() == self._end or (self._end.startswith(tail) and not ended)):
            self._held = tail
            return before
        return text


class ChannelParser:
    """A parser of gpt-oss's messages, each a header and a body. The `analysis` channel is the reasoning.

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
                    self._calling = True
                    text = f"\n{self._header[recipient:]}{found}{text}"
                    break
                if not found:
                    return reasoning, answer
                self.thinking = "<|channel|>analysis" in self._header
                self._header = ""
                # A stray backtick must not keep the reasoning open, for that would lose the answer.
                self._body = OpeningScanner(_NEXT_MESSAGE, skips_code=not self.thinking)
            body, boundary, text = self._body.scan(text)
            if last and not cut and not (held := self._body.flush()).startswith(_MESSAGE_ENDS):
                body += held
            if self.thinking:
                reasoning += body
            else:
                answer += body
            if not boundary:
                return reasoning, answer
            self.thinking, self._body = False, None
        return reasoning, answer + text
