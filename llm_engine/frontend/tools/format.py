"""A tool format says how one model family writes tool calls: it reads them, and writes their grammar."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from llm_engine.frontend.grammar.lark import Lark, literal, regex
from llm_engine.frontend.tools.reader import WHITESPACE, CallReader, Reading

Schemas = Mapping[str, dict[str, Any]]  # of each tool's parameters, by the tool's name


@dataclass(frozen=True)
class ToolFormat(ABC):
    """The fields say what surrounds the calls. A subclass says how one call is written."""

    sign: str  # A template has this format if this regex is found in its rendering of `history.probe_chat`.
    opener: str = ""
    closer: str = ""
    listed: bool = False  # The calls are in square brackets, with commas between them.
    separator: str = ""  # This is between calls that are not listed. Without it, each call has its own opener.
    bare: bool = False  # An answer may begin with a call that has no opener.
    may_decline: bool = False  # An empty list says that no tool is needed.
    inner_markers: ClassVar[tuple[str, ...]] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        """These strings must reach the parser even if they are special tokens."""
        return tuple(filter(None, (self.opener, self.closer, *self.inner_markers)))

    @abstractmethod
    def read_call(self, reader: CallReader) -> Reading[None]:
        """Read one call, announce it and write its arguments, or raise NotACallError."""

    @abstractmethod
    def head(self, name: str) -> list[str]:
        """Return a regex for each lexeme of a call, up to where it has named its tool."""

    @abstractmethod
    def tail(self, lark: Lark, schema: dict[str, Any]) -> str:
        """Return the Lark expression for the rest of a call whose parameters have this schema."""

    def read_calls(self, reader: CallReader) -> Reading[None]:
        """Read the calls that follow one opener, and their closer."""
        if self.listed:
            yield from reader.expect("[")
        ended = self.may_decline and (yield from reader.accept("]"))
        while not ended:
            yield from self.read_call(reader)
            reader.drop()
            yield from reader.skip(WHITESPACE + ",;")
            ended = yield from (reader.accept("]") if self.listed else reader.sees(self.closer or self.opener))
        reader.drop()
        yield from reader.skip()
        if (yield from reader.accept(self.closer)):
            reader.drop()

    def forced_rule(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        """Return the Lark expression for an answer that is nothing but calls."""
        before, call, rest = self._parts(lark, schemas, several)
        return f"{'' if self.bare else lark.marker(self.opener)} {before} {call} {rest}"

    def free_rule(self, lark: Lark, schemas: Schemas, several: bool, header: str) -> str:
        """Return the Lark expression for any text after `header`, in which a call that has begun must be valid."""
        before, call, rest = self._parts(lark, schemas, several)
        opened = lark.text_until(self.opener)
        answers = [lark.text(self.opener), f"{opened} {before} {call} {rest}"]
        if self.may_decline:
            answer = regex(r"\s{0,2}[^\s<](?s:.*)")
            answers.append(f'{opened} {before} "]" {lark.marker(self.closer)} {answer}')
        if self.bare:
            # Without an opener, only a tool's name tells a call from an answer that begins with a bracket.
            for name, schema in schemas.items():
                head = lark.lazy(r"\s*" + (r"\[" if self.listed else "") + "".join(self.head(name)))
                answers.append(f"{head} {lark.rule(self.tail(lark, schema))} {rest}")
        return f"{header} ({' | '.join(answers)})"

    def _parts(self, lark: Lark, schemas: Schemas, several: bool) -> tuple[str, str, str]:
        """Return the expressions for what is between the opener and the first call, for a call, and for the rest."""
        calls = (
            " ".join([*map(regex, self.head(name)), lark.rule(self.tail(lark, schema))])
            for name, schema in schemas.items()
        )
        call, closer = lark.rule(" | ".join(calls)), lark.marker(self.closer)
        line = '"\\n"?' if self.listed or self.closer else ""
        if self.listed:
            before, between = f'" "? "[" {line}', regex(r",[ \n]?")
            after = f'{line} "]" {closer}' + ("?" if closer and self.bare else "")
        else:
            before, after = line, f"{line} {closer}"
            between = literal(self.separator) or f"{after} {line} {lark.marker(self.opener)} {before}"
        return before, call, lark.rule(f"({between} {call})* {after}" if several else after)
