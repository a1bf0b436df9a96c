"""The tool formats of Kimi and DeepSeek V3, whose calls are a name and a JSON object between control tokens."""

import json
import re
from collections.abc import Sequence
from typing import Any, ClassVar

from llm_engine.text.grammar.lark import Lark, regex
from llm_engine.text.tools.format import GAP, Call, ToolFormat
from llm_engine.text.tools.reader import CallReader, NotACallError, Reading
from llm_engine.text.tools.values import JsonValues

WIDE_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_KIMI_BEGIN, _KIMI_ARGUMENTS, _KIMI_END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"


def deepseek_token(words: str) -> str:
    """Return one of DeepSeek's control tokens, whose bars and spaces are not ASCII."""
    return f"<{WIDE_BAR}{words}{WIDE_BAR}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


_BEGIN, _SEPARATOR, _END = map(deepseek_token, ("tool call begin", "tool sep", "tool call end"))


def _spaced(*pieces: str) -> str:
    """Return the regex for these pieces of markup, with a gap before each."""
    return "".join(GAP + re.escape(piece) for piece in pieces)


class JsonSection(ToolFormat):
    """A call is `before_name`, the name, `after_name`, the arguments and `call_end`."""

    sectioned = True
    call_end: ClassVar[str]  # a regex

    def read_call(self, reader: CallReader) -> Reading[None]:
        yield from reader.skip()
        if not (yield from reader.accept_match(self.before_name)):
            raise NotACallError
        name = yield from self.read_name(reader)
        if not (yield from reader.accept_match(self.after_name)):
            raise NotACallError
        reader.begin_call(name)
        yield from reader.value(reader.write)
        if not (yield from reader.accept_match(self.call_end)):
            raise NotACallError

    def read_name(self, reader: CallReader) -> Reading[str]:
        return (yield from reader.name())

    def head(self, name: str) -> list[str]:
        return [self.before_name + GAP + name]

    def tail(self, lark: Lark, schema: dict[str, Any]) -> str:
        return f"{regex(self.after_name + GAP)} {JsonValues(lark, schema).arguments()} {regex(self.call_end)}"


class DeepSeekV3(JsonSection):
    """A call is the word `function`, the name, and the arguments in a Markdown fence."""

    inner_markers = (_BEGIN, _SEPARATOR, _END)
    before_name = f"{_BEGIN}function{_SEPARATOR}"
    after_name, call_end = _spaced("```json"), _spaced("```", _END)

    def write_call(self, call: Call) -> str:
        return f"{self.before_name}{call['name']}\n```json\n{_arguments(call)}\n```{_END}"


class DeepSeekV31(JsonSection):
    """A call is the name and the arguments, with one token between them."""

    inner_markers = (_BEGIN, _SEPARATOR, _END)
    before_name, after_name, call_end = _BEGIN, _spaced(_SEPARATOR), _spaced(_END)

    def write_call(self, call: Call) -> str:
        return f"{_BEGIN}{call['name']}{_SEPARATOR}{_arguments(call)}{_END}"


class Kimi(JsonSection):
    """A call has no name but its id, `functions.NAME:NUMBER`."""

    inner_markers = (_KIMI_BEGIN, _KIMI_ARGUMENTS, _KIMI_END)
    before_name, after_name, call_end = re.escape(_KIMI_BEGIN), _spaced(_KIMI_ARGUMENTS), _spaced(_KIMI_END)

    @staticmethod
    def call_id(name: str, number: int) -> str:
        return f"functions.{name}:{number}"

    def read_name(self, reader: CallReader) -> Reading[str]:
        call_id = re.fullmatch(r"functions\.(.+):[0-9]+", (yield from reader.name()))
        return call_id[1] if call_id else ""

    def head(self, name: str) -> list[str]:
        return super().head(rf"functions\.{name}:[0-9]{{1,6}}")

    def write_calls(self, calls: Sequence[Call]) -> str:
        texts = [
            f"{_KIMI_BEGIN}{self.call_id(call['name'], number)}{_KIMI_ARGUMENTS}{_arguments(call)}{_KIMI_END}"
            for number, call in enumerate(calls)
        ]
        return self.opener + "".join(texts) + self.closer


def _arguments(call: Call) -> str:
    return json.dumps(call["arguments"], ensure_ascii=False)
