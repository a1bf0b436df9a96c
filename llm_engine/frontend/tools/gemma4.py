"""Gemma 4 writes a call's arguments like JSON, but with bare keys, and with unescaped strings between two markers."""

import json
import re
from typing import Any

from llm_engine.frontend.grammar.lark import ANY_TEXT, Lark, literal
from llm_engine.frontend.grammar.schema import Property, properties
from llm_engine.frontend.tools.format import ToolFormat
from llm_engine.frontend.tools.keyword_formats import ANY_PROPERTY, as_json, literal_value, string_patterns
from llm_engine.frontend.tools.reader import WHITESPACE, CallReader, NotACallError, Reading

QUOTE = '<|"|>'
_SCHEMA_DEPTH = 6  # A schema may refer to itself, so a value that lies deeper may be of any type.
_MAX_DEPTH = 12
_SCALARS = {"integer", "number", "boolean", "null"}
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


class Gemma4(ToolFormat):
    """A call is `call:NAME{KEY:VALUE,...}`. It is reported as JSON."""

    inner_markers = (QUOTE,)

    def read_call(self, reader: CallReader) -> Reading[None]:
        yield from reader.expect("call:")
        name = yield from reader.name()
        if not (yield from reader.sees("{")):
            raise NotACallError
        reader.begin_call(name)
        yield from _read_value(reader, 0)

    def head(self, name: str) -> list[str]:
        return [re.escape(f"call:{name}{{")]

    def tail(self, lark: Lark, schema: dict[str, Any]) -> str:
        return _ValueRules(lark, schema).members(schema, 0)


def _read_value(reader: CallReader, depth: int) -> Reading[None]:
    """Write one value as JSON. Strings, lists and objects stream as they come."""
    yield from reader.skip()
    if (yield from reader.accept(QUOTE)):
        reader.write('"')
        while not (yield from reader.accept(QUOTE)):
            reader.write(as_json((yield from reader.next()))[1:-1])
        reader.write('"')
    elif (closer := {"{": "}", "[": "]"}.get((yield from reader.peek()))) and depth <= _MAX_DEPTH:
        reader.write((yield from reader.next()))
        comma = ""
        yield from reader.skip()
        while not (yield from reader.accept(closer)):
            reader.write(comma)
            if closer == "}":
                yield from _read_key(reader)
            yield from _read_value(reader, depth + 1)
            yield from reader.skip(WHITESPACE + ",")
            comma = ", "
        reader.write(closer)
    elif text := (yield from reader.whole_value()):
        reader.write(as_json(literal_value(text)))
    else:
        raise NotACallError


def _read_key(reader: CallReader) -> Reading[None]:
    if (yield from reader.sees(QUOTE)):
        yield from _read_value(reader, 0)
    else:
        reader.write(as_json((yield from reader.until(":")).strip()))
    yield from reader.expect(":")
    reader.write(": ")


class _ValueRules:
    """This class writes the grammar of one tool's arguments. Each method returns a Lark expression."""

    def __init__(self, lark: Lark, schema: dict[str, Any]) -> None:
        self._lark = lark
        self._definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        self._known: dict[tuple[str, int], str] = {}

    def members(self, schema: dict[str, Any], depth: int) -> str:
        """Match what follows an object's opening brace. Keys come in sorted order, as the template writes them."""
        lark, known = self._lark, properties(self._definitions | schema)
        if known is None:
            member = lark.rule(rf'/[^:,<{{}}\s][^:<{{}}\n]{{0,63}}/ ":" {self._value(ANY_PROPERTY, depth + 1)}')
            return f'({member} ("," {member})*)? "}}"'
        # Each is the members from one key on: `first` if none was written before it, and `later` if one was.
        first = later = '"}"'
        for key in sorted(known, key=str.lower, reverse=True):
            name = literal(f"{key}:") if re.fullmatch(r"[\w$@.-]+", key) else f'{self._string(re.escape(key))} ":"'
            written = lark.rule(f"{name} {self._value(known[key], depth + 1)} {later}")
            first = written if known[key].required else lark.rule(f"{written} | {first}")
            later = lark.rule(f'"," {written}' + ("" if known[key].required else f" | {later}"))
        return first

    def _value(self, parameter: Property, depth: int) -> str:
        alternatives = (depth <= _SCHEMA_DEPTH and parameter.alternatives) or [{}]
        if (key := (json.dumps(alternatives), depth)) not in self._known:
            choices = [choice for each in alternatives for choice in self._choices(each, depth)]
            self._known[key] = self._lark.rule(" | ".join(choices or self._choices({}, depth)))
        return self._known[key]

    def _choices(self, schema: dict[str, Any], depth: int) -> list[str]:
        """Return an expression for each kind of value that a schema without unions takes."""
        alone = Property(schema, False, [schema])
        choices = [self._string(pattern) for pattern in string_patterns(alone, "(?s:.)")]
        types = alone.types or {*_SCALARS, "array", "object"}
        if alone.listed_values is not None:
            scalars = (each for each in alone.listed_values if not isinstance(each, str | list | dict))
            choices += [literal(json.dumps(each)) for each in scalars]
        elif types & _SCALARS:
            bounds = {key: value for key, value in schema.items() if key in _NUMBER_KEYWORDS}
            choices.append(self._lark.json({"type": sorted(types & _SCALARS), **bounds}))
        if "object" in types and depth < _MAX_DEPTH:
            choices.append(f'"{{" {self.members(schema, depth)}')
        if "array" in types and depth < _MAX_DEPTH:
            choices.append(f'"[" {self._items(schema, depth)} "]"')
        return choices

    def _items(self, schema: dict[str, Any], depth: int) -> str:
        least, most = (count if type(count := schema.get(key)) is int else None for key in ("minItems", "maxItems"))
        if most == 0:
            return ""
        # An item is resolved as the one property of an object is.
        resolved = properties(self._definitions | {"properties": {"item": schema.get("items") or {}}}) or {}
        item = self._value(ANY_PROPERTY if "prefixItems" in schema else resolved["item"], depth + 1)
        more = "" if most == 1 else f'("," {item}){{{max((least or 0) - 1, 0)},{most - 1 if most else ""}}}'
        return f"({item} {more}){'' if least else '?'}"

    def _string(self, pattern: str) -> str:
        return (
            f"{self._lark.marker(QUOTE)} {self._lark.closed(ANY_TEXT if pattern == '(?s:.){0,}' else pattern, QUOTE)}"
        )
