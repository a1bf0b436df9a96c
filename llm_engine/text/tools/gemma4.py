"""Gemma 4 writes a call's arguments like JSON, but with bare keys, and with unescaped strings between two markers."""

import re
from typing import Any

from llm_engine.text.grammar.lark import Lark, literal
from llm_engine.text.grammar.schema import Property
from llm_engine.text.limits import MAX_JSON_DEPTH
from llm_engine.text.tools.format import ToolFormat
from llm_engine.text.tools.reader import WHITESPACE, CallReader, NotACallError, RawText, Reading
from llm_engine.text.tools.values import JsonValues, as_json, literal_value, raw_pattern

QUOTE = '<|"|>'
_QUOTE = re.escape(QUOTE)
# A string ends only at a marker after which the arguments go on. Any other marker begins a string within it.
_STRING = RawText(_QUOTE, r"\s*[,}\]]", _QUOTE)
_BARE_KEY = r"[^:,<{}\s][^:<{}\n]{0,63}"


class Gemma4(ToolFormat):
    """A call is `call:NAME{KEY:VALUE,...}`. It is reported as JSON."""

    inner_markers = (QUOTE,)
    before_name, after_name = "call", r"\{"

    def read_call(self, reader: CallReader) -> Reading[None]:
        yield from reader.expect("call:")
        name = yield from reader.name()
        if not (yield from reader.sees("{")):
            raise NotACallError
        reader.begin_call(name)
        yield from _read_value(reader, 0)

    def head(self, name: str) -> list[str]:
        return [f"call:{name}"]

    def tail(self, lark: Lark, schema: dict[str, Any]) -> str:
        return _GemmaValues(lark, schema).arguments()


def _read_value(reader: CallReader, depth: int) -> Reading[None]:
    """Write one value as JSON. Strings, lists and objects stream as they come."""
    yield from reader.skip()
    if (yield from reader.accept(QUOTE)):
        reader.write('"')
        yield from reader.raw_text(_STRING, lambda text: reader.write(as_json(text)[1:-1]))
        reader.write('"')
    elif (closer := {"{": "}", "[": "]"}.get((yield from reader.peek()))) and depth <= MAX_JSON_DEPTH:
        reader.write((yield from reader.next()))
        comma = ""
        yield from reader.skip()
        while not (yield from reader.accept(closer)):
            reader.write(comma)
            if closer == "}":
                reader.write(as_json((yield from _read_key(reader))) + ": ")
            yield from _read_value(reader, depth + 1)
            yield from reader.skip(WHITESPACE + ",")
            comma = ", "
        reader.write(closer)
    elif text := (yield from reader.whole_value()):
        reader.write(as_json(literal_value(text)))
    else:
        raise NotACallError


def _read_key(reader: CallReader) -> Reading[str]:
    key = ""
    if (yield from reader.accept(QUOTE)):
        while not (yield from reader.accept(f"{QUOTE}:")):
            key += yield from reader.next()
    else:
        key = (yield from reader.until(":")).strip()
        yield from reader.expect(":")
    return key


class _GemmaValues(JsonValues):
    """The rules of JSON's values, with Gemma's keys and strings."""

    def _is_left_to_llguidance(self, schema: dict[str, Any]) -> bool:
        return False

    def _strings(self, schema: dict[str, Any]) -> list[str]:
        pattern, may_hold_marker = raw_pattern(Property([schema]), QUOTE)
        nested = self.lark.escape(r"\s*[^\s,}\]]") + "?" if may_hold_marker else ""
        return [self.lark.rule(f"{literal(QUOTE)} {self.lark.lazy(pattern + _QUOTE)} {nested}")]

    def _constant(self, value: Any) -> list[str]:
        if isinstance(value, list | dict):
            return self._choices({"type": "array" if isinstance(value, list) else "object"})
        return [literal(QUOTE + value + QUOTE if isinstance(value, str) else as_json(value))]

    def _key(self, key: str) -> str:
        return f"({' | '.join(map(literal, _key_spellings(key)))}) / ?/"

    def _other_key(self, known: list[str]) -> str:
        spellings = [each for key in known for each in _key_spellings(key)]
        return self.lark.other_than(f"(?:{_BARE_KEY}|{_QUOTE}(?s:.*){_QUOTE}):", spellings) + " / ?/"


def _key_spellings(key: str) -> list[str]:
    return [f"{QUOTE}{key}{QUOTE}:", *([f"{key}:"] if re.fullmatch(_BARE_KEY, key) else [])]
