"""The reader lets a tool format parse a stream as if it had the whole text.

Its reading methods are generators, called with `yield from`, that pause until enough text has arrived. So no format
depends on where the tokens end.
"""

import secrets
import string
from collections.abc import Callable, Generator, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeVar

import regex

from llm_engine.text.result import ToolCall

T = TypeVar("T")
Reading = Generator[None, None, T]

WHITESPACE = " \t\r\n"
ID_CHARS = string.ascii_letters + string.digits
ID_LENGTH = 9  # Mistral's templates accept only ids of nine letters and digits.

_compiled = cache(regex.compile)  # The patterns are those of the formats, so they are few.


class NotACallError(Exception):
    """The text has ended, or does not go on as the format says."""


class RawText(NamedTuple):
    """The regexes that delimit a value which its format writes as it is, with no escapes.

    The value ends where `close` is followed by `then`. It may itself hold values, as a text about the format does: each
    begins with `nested`, and takes one `close`. Before `or_then`, a `close` ends it only if no later one does.
    """

    close: str
    then: str
    nested: str
    or_then: str = "(?!)"


class CallReader:
    """Reads a stream, and holds what it has consumed until that proves to be plain text or a part of a call."""

    def __init__(self, schemas: Mapping[str, dict[str, Any]]) -> None:
        self.schemas = schemas  # of each tool's parameters, by the tool's name
        self.unread, self.ended = "", False
        self.held = ""  # consumed, and not yet known to be plain text
        self.text = ""  # plain text that the parser has yet to take
        self.deltas: list[ToolCall] = []  # pieces of calls, likewise
        self.num_calls, self.in_call = 0, False

    def peek(self) -> Reading[str]:
        """Return the next character without consuming it, or "" at the end of the text."""
        while not (self.unread or self.ended):
            yield
        return self.unread[:1]

    def next(self) -> Reading[str]:
        """Consume one character."""
        if not (yield from self.peek()):
            raise NotACallError
        return self._consume(1)

    def sees(self, literal: str) -> Reading[bool]:
        """Tell whether `literal` comes next. An empty one never does."""
        while len(self.unread) < len(literal) and literal.startswith(self.unread) and not self.ended:
            yield
        return bool(literal) and self.unread.startswith(literal)

    def accept(self, literal: str) -> Reading[bool]:
        """Consume `literal` if it comes next."""
        return (yield from self.sees(literal)) and bool(self._consume(len(literal)))

    def matches(self, pattern: str) -> Reading[regex.Match[str] | None]:
        """Return the match of a regex with what comes next, without consuming it."""
        while (found := _compiled(pattern).match(self.unread, partial=not self.ended)) and found.partial:
            yield
        return found

    def accept_match(self, pattern: str) -> Reading[bool]:
        """Consume the match of a regex if one comes next."""
        found = yield from self.matches(pattern)
        return found is not None and bool(self._consume(found.end()))

    def expect(self, literal: str) -> Reading[None]:
        """Consume `literal`, which must come next but for white space."""
        yield from self.skip()
        if not (yield from self.accept(literal)):
            raise NotACallError

    def skip(self, chars: str = WHITESPACE) -> Reading[str]:
        """Consume and return the run of `chars` that comes next."""
        run = ""
        while (char := (yield from self.peek())) and char in chars:
            run += self._consume(1)
        return run

    def until(self, ends: str) -> Reading[str]:
        """Consume and return the text before the first of the characters `ends`."""
        text = ""
        while (yield from self.peek()) not in tuple(ends):
            text += yield from self.next()
        return text

    def value(self, write: Callable[[str], object]) -> Reading[None]:
        """Consume one JSON value or Python literal, and pass each of its characters to `write`."""
        yield from self.skip()
        depth, quote = 0, ""
        while depth or quote or (yield from self.peek()) not in tuple(",)]}"):
            write(char := (yield from self.next()))
            if quote and char == "\\":
                write((yield from self.next()))
            elif quote:
                quote = "" if char == quote else quote
            elif char in "\"'":
                quote = char
            elif char in "([{":
                depth += 1
            elif char in ")]}":
                depth -= 1
            if not (depth or quote) and char in "\"')]}":
                return

    def whole_value(self) -> Reading[str]:
        """Consume and return the text of one JSON value or Python literal."""
        chars: list[str] = []
        yield from self.value(chars.append)
        return "".join(chars).strip()

    def raw_text(self, raw: RawText, write: Callable[[str], object]) -> Reading[None]:
        """Consume a value that has no escapes, and its `close`. Pass its text to `write`.

        A nested value may never be closed. So from the first end that one has taken, the text waits for another end,
        and is read again as what follows the value if none comes.
        """
        any_tag, real_end = f"{raw.close}|{raw.nested}", f"({raw.close})(?:{raw.then})"
        depth, undecided = 0, ""
        while (yield from self.peek()):
            may_end, text = False, ""
            if tag := (yield from self.matches(any_tag)):
                end, text = (yield from self.matches(real_end)), tag[0]
                if end and not depth:
                    write(undecided)
                    self._consume(len(end[1]))
                    return
                may_end = bool(end or (yield from self.matches(f"{raw.close}(?:{raw.or_then})")))
                depth = depth + 1 if not end and regex.fullmatch(raw.nested, text) else max(depth - 1, 0)
            text = self._consume(len(text) or 1)
            if may_end or undecided:
                undecided += text
            else:
                write(text)
        if not (close := regex.match(raw.close, undecided)):
            raise NotACallError
        self.unread = undecided[close.end() :]

    def name(self) -> Reading[str]:
        """Consume and return what may be a tool's name."""
        yield from self.skip()
        return (yield from self.skip(ID_CHARS + "_.:-"))

    def begin_call(self, name: object) -> None:
        """Announce a call, unless the request has no such tool."""
        if not isinstance(name, str) or name not in self.schemas:
            raise NotACallError
        call_id = "".join(secrets.choice(ID_CHARS) for _ in range(ID_LENGTH))
        self.deltas.append(ToolCall(self.num_calls, call_id, name, ""))
        self.num_calls += 1
        self.held, self.in_call = "", True

    def write(self, arguments: str) -> None:
        """Add JSON text to the arguments of the call that has begun."""
        self.deltas.append(ToolCall(self.num_calls - 1, "", "", arguments))

    def drop(self) -> None:
        """Forget what is held, because it belonged to a call."""
        self.held, self.in_call = "", False

    def put_back(self, kept: int) -> None:
        """Make what is held unread again, except its first `kept` characters."""
        self.held, self.unread = self.held[:kept], self.held[kept:] + self.unread

    def release(self) -> None:
        """Give what is held as plain text, because it proved to be no call."""
        self.text, self.held = self.text + self.held, ""

    def _consume(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        if not self.in_call:
            self.held += taken
        return taken
