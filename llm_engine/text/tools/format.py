"""A tool format says how one model family writes tool calls: it reads them, and writes their grammar."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from llm_engine.text.grammar.lark import Lark, literal, regex
from llm_engine.text.tools.reader import WHITESPACE, CallReader, NotACallError, Reading

Schemas = Mapping[str, dict[str, Any]]  # of each tool's parameters, by the tool's name
Call = Mapping[str, Any]  # a past call, with its "name" and "arguments"

GAP = r"[ \n]{0,2}"  # around a call's tags


class Openings(NamedTuple):
    """The regexes that find the beginning of a call. One that is empty finds none.

    An opening includes the tool's name, so that no mention of the format is taken for a call. At the start of an
    answer's line, where models write their calls, it stops before the name, so that the grammar bars a wrong one.
    """

    in_reasoning: str
    in_answer: str
    bare: str  # at the start of an answer


@dataclass(frozen=True)
class ToolFormat(ABC):
    """One way of writing calls. The fields say what surrounds the calls, and a subclass how one is written."""

    signature: str  # A template has this format if this regex is in its rendering of `history.probe_chat`.
    opener: str = ""
    closer: str = ""
    listed: bool = False  # The calls are in square brackets, with commas between them.
    separator: str = ""  # This is between calls that are not listed. Without it, each call has its own opener.
    bare: bool = False  # An answer may begin with a call that has no opener.
    may_decline: bool = False  # An empty list says that no tool is needed.
    other_openers: ClassVar[tuple[str, ...]] = ()  # Models write these in place of the one that they are taught.
    inner_markers: ClassVar[tuple[str, ...]] = ()
    before_name: ClassVar[str] = ""  # This regex is the start of a head, if that has more than the name.
    after_name: ClassVar[str] = ""  # If a head ends with the name, this regex shows that the name is whole.
    ends_turn: ClassVar[bool] = False  # Nothing may follow a call.
    sectioned: ClassVar[bool] = False  # Each call has tags of its own, and all stand between one opener and its closer.

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.other_openers) if self.opener else ()

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that must reach the parser even if they are special tokens."""
        return tuple(filter(None, (*self.openers, self.closer, *self.inner_markers)))

    @abstractmethod
    def read_call(self, reader: CallReader) -> Reading[None]:
        """Read one call, announce it and write its arguments, or raise NotACallError."""

    @abstractmethod
    def head(self, name: str) -> list[str]:
        """Return a regex for each lexeme of a call, up to where it has named its tool. `name` is a regex too."""

    @abstractmethod
    def tail(self, lark: Lark, schema: dict[str, Any]) -> str:
        """Return the Lark expression for the rest of a call whose parameters have this schema."""

    def write_call(self, call: Call) -> str:
        """Return the text of a past call, for a template that would leave it out."""
        return json.dumps(call, ensure_ascii=False)

    def write_calls(self, calls: Sequence[Call]) -> str:
        """Return the text of one turn's calls, with all that surrounds them."""
        texts = list(map(self.write_call, calls))
        if self.listed:
            return f"{self.opener}[{', '.join(texts)}]{self.closer}"
        if self.sectioned:
            return self.opener + "".join(texts) + self.closer
        return "\n".join(f"{self.opener}\n{text}\n{self.closer}".strip() for text in texts)

    def read_calls(self, reader: CallReader) -> Reading[None]:
        """Read the calls that follow one opener, and their closer. A call is whole once its end has been read."""
        if self.listed:
            yield from reader.expect("[")
        ended = self.may_decline and (yield from reader.accept("]"))
        if ended and not (yield from reader.sees(self.closer)):
            raise NotACallError
        while not ended:
            reader.in_call = False
            yield from self.read_call(reader)
            reader.in_call = self.listed or bool(self.closer)
            yield from reader.skip(WHITESPACE + ",;")
            ended = yield from (reader.accept("]") if self.listed else reader.sees(self.closer or self.opener))
        if self.closer:
            yield from reader.skip()
            yield from reader.accept(self.closer)
        reader.drop()

    def openings(self, names: Iterable[str]) -> Openings:
        """Return the regexes for all that begins a call of one of these tools."""
        bracket = rf"\[{GAP}" if self.listed else ""
        head = bracket + "".join(self.head(any_of(names))) + self.after_name
        opener = any_of(self.openers) + GAP
        unnamed = rf"(?<=\n){opener}{bracket}{self.before_name}|" if self.before_name else ""
        named = opener + head if self.opener else ""
        bare = rf"[\s;]*\K{head}" if self.bare else ""
        return Openings(in_reasoning=named, in_answer=unnamed + named if named else "", bare=bare)

    def forced_rule(self, lark: Lark, schemas: Schemas, parallel: bool) -> str:
        """Return the Lark expression for an answer that is nothing but calls."""
        call = lark.rule(" | ".join(self.call_rules(lark, schemas, forced=True)))
        return self._calls(lark, call, "" if self.bare else self._opener_rule(), parallel, repeats_opener=parallel)

    def opened_rule(self, lark: Lark, schemas: Schemas, parallel: bool) -> str:
        """Return the Lark expression for the calls that one of the `openings` begins."""
        call = lark.rule(" | ".join(self.call_rules(lark, schemas, forced=False)))
        opener = self._opener_rule() + ("?" if self.bare and self.opener else "")
        return self._calls(lark, call, opener, parallel, repeats_opener=False)

    def call_rules(self, lark: Lark, schemas: Schemas, forced: bool) -> list[str]:
        """Return a Lark expression for each way of writing one call. Unless `forced`, the model has chosen to."""
        tails = by_expression(schemas, lambda schema: lark.rule(self.tail(lark, schema)))
        return [f"{self._head_rule(names)} {tail}" for tail, names in tails.items()]

    def _opener_rule(self) -> str:
        return f"({' | '.join(map(literal, self.openers))})" if self.opener else ""

    def _calls(self, lark: Lark, call: str, opener: str, parallel: bool, repeats_opener: bool) -> str:
        gap, close = regex(GAP), self._close()
        if self.sectioned:
            return f"{opener} {call}{'+' if parallel else ''} {close}"
        if self.listed:
            more = f"({regex(',' + GAP)} {call})*" if parallel else ""
            close = regex(GAP + r"\]") + (f" ({close})?" if self.bare else f" {close}")
            return f'{opener} {opener and gap} "[" {gap} {call} {more} {close}'
        more = f"({literal(self.separator)} {call})*" if self.separator and parallel else ""
        group = lark.rule(f"{opener} {opener and gap} {call} {more} {close}")
        return f"{group} ({gap} {group})*" if repeats_opener and not self.separator else group

    def _head_rule(self, names: str) -> str:
        # In a section the closer may follow the same gap as a call, and the lexer never goes back to end that gap.
        first, *rest = self.head(names)
        return " ".join(map(regex, [GAP + first if self.sectioned else first, *rest]))

    def _close(self) -> str:
        """Return the expression for what follows the last call's tail."""
        return regex(GAP + re.escape(self.closer)) if self.closer else ""


def by_expression(schemas: Schemas, write: Callable[[dict[str, Any]], str]) -> dict[str, str]:
    """Map the expression of each schema to a regex for the tools that share it. A parser takes only so many choices."""
    names: dict[str, list[str]] = {}
    for name, schema in schemas.items():
        names.setdefault(write(schema), []).append(name)
    return {expression: any_of(each) for expression, each in names.items()}


def any_of(texts: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, texts))})"
