"""The grammar of a tool's arguments, for the formats that nest values as JSON does.

llguidance's own JSON grammar takes an object's keys only in the schema's order, and a model keeps to none.
"""

import ast
import json
import re
from collections.abc import Callable
from typing import Any

from llm_engine.text.grammar.lark import Ending, Lark, Member, literal, regex
from llm_engine.text.grammar.schema import Property, alternatives, relax

SPACE = r"(?: |\n[ \t]{0,40})?"  # It is bounded, since a small model would go on padding.
_HEX = "[0-9a-fA-F]"
_SURROGATE_PAIR = rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_UNICODE_ESCAPE = rf"\\u(?:[0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|{_SURROGATE_PAIR})"
_JSON_CHAR = rf'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|{_UNICODE_ESCAPE})'
_SMALL_NUMBER = r"/[1-9](\.[0-9]{1,17})?[eE]-0?[1-9][0-9]?/"  # llguidance gives a number with bounds no exponent.
_SCALARS = {"integer", "number", "boolean", "null"}
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_JSON_ONLY_KEYWORDS = {"prefixItems", "patternProperties", "minProperties", "maxProperties"}
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class JsonValues:
    """The rules for one tool's values. Each method returns a Lark expression, and subclasses vary the syntax."""

    def __init__(self, lark: Lark, schema: dict[str, Any]) -> None:
        self.lark, self.root = lark, relax(schema, lark.loose)
        self._root_name, _ = lark.declare(json.dumps(self.root))
        self._waiting: list[tuple[str, Any]] = []  # A queue, since a chain of references may be of any length.
        self._is_writing = False
        self._space, self._comma = lark.rule(regex(SPACE)), lark.rule(regex(f",{SPACE}"))

    def arguments(self) -> str:
        """Match the object of all the arguments."""
        return self.lark.rule(" | ".join(map(self._object, self.alternatives(self.root))))

    def alternatives(self, schema: Any) -> list[dict[str, Any]]:
        return alternatives(schema, self.root) or [{}]

    def value(self, schema: Any) -> str:
        """Match a value under a part of the tool's schema."""
        text = json.dumps(schema)
        if re.search(r'"\$ref": "[^#]', text):
            return self.lark.json(schema)  # llguidance names the document that it cannot read.
        name, is_new = self.lark.declare((type(self).__name__, text, '"$ref"' in text and self._root_name))
        if is_new:
            self._waiting.append((name, schema))
        if not self._is_writing:
            self._is_writing = True
            while self._waiting:
                self._define(*self._waiting.pop())
            self._is_writing = False
        return name

    def members(
        self, schema: dict[str, Any], last: str, key: Callable[[str], str], other_key: Callable[[list[str]], str]
    ) -> str:
        """Match an object's members in any order, and then `last`. `other_key` matches a key that is not listed."""
        known, required, others = object_properties(schema)
        ending = Ending(self._comma, self._close(last))
        members = [Member(f"{key(name)} {self.value(each)}", ending, name in required) for name, each in known.items()]
        other = None if others is False else Member(f"{other_key(list(known))} {self.value(others)}", ending)
        choices = [f"{self._space} {self.lark.any_order(members, other)}"] if members or other else []
        return self.lark.rule(" | ".join(choices if required else [*choices, ending.last]))

    def _define(self, name: str, schema: Any) -> None:
        choices = [choice for each in self.alternatives(schema) for choice in self._choices(each)]
        self.lark.define(name, " | ".join(choices) or self.value({}))

    def _choices(self, schema: dict[str, Any]) -> list[str]:
        """Return an expression for each kind of value that a schema without unions takes."""
        alone = Property([schema])
        if (listed := alone.listed_values) is not None:
            whole = [int(value) for value in listed if isinstance(value, float) and value.is_integer()]
            return [choice for value in [*listed, *whole] for choice in self._constant(value)]
        if self._is_left_to_llguidance(schema):
            return [self.lark.json(schema)]
        types = alone.types or {*_SCALARS, "string", "array", "object"}
        choices = self._strings(schema) if "string" in types else []
        if numbers := sorted(types & {"integer", "number"}):
            bounds = {key: value for key, value in schema.items() if key in _NUMBER_KEYWORDS}
            choices.append(self.lark.json({"type": numbers, **bounds}))
            if "number" in numbers and _takes_all_fractions(bounds):
                choices.append(_SMALL_NUMBER)
        choices += [choice for value in (True, False, None) if alone.admits(value) for choice in self._constant(value)]
        if "object" in types:
            choices.append(self._object(schema))
        if "array" in types:
            choices.append(self._array(schema))
        return choices

    def _is_left_to_llguidance(self, schema: dict[str, Any]) -> bool:
        """Tell whether a schema has keywords that only llguidance enforces, and no keys whose order it would fix."""
        return bool(schema.keys() & _JSON_ONLY_KEYWORDS) and not re.search(r'"(properties|\$ref)"', json.dumps(schema))

    def _close(self, bracket: str) -> str:
        return self.lark.rule(regex(SPACE + re.escape(bracket)))

    def _object(self, schema: dict[str, Any]) -> str:
        return f'"{{" {self.members(schema, "}", self._key, self._other_key)}'

    def _array(self, schema: dict[str, Any]) -> str:
        min_items, max_items = _count_bounds(schema, "minItems", "maxItems")
        close = self._close("]")
        if max_items == 0:
            return f'"[" {close}'
        item = self.value({} if "prefixItems" in schema else schema.get("items", {}))
        repeats = f"{{{max(min_items - 1, 0)},{max_items - 1 if max_items else ''}}}"
        more = "" if max_items == 1 else f"({self._comma} {item}){repeats}"
        return f'"[" ({self._space} {item} {more}){"" if min_items else "?"} {close}'

    def _strings(self, schema: dict[str, Any]) -> list[str]:
        if schema.keys() & {"pattern", "format"}:
            return [self.lark.json(schema | {"type": "string"})]
        return [self.lark.rule(regex(f'"{_repeated(_JSON_CHAR, schema)}"'))]

    def _constant(self, value: Any) -> list[str]:
        if isinstance(value, list | dict):
            return [self.lark.json({"const": value})]
        return list(map(literal, dict.fromkeys([as_json(value), json.dumps(value)])))

    def _key(self, key: str) -> str:
        return f"({' | '.join(self._constant(key))}) /: ?/"

    def _other_key(self, known: list[str]) -> str:
        key = self.lark.other_than(f'"{_JSON_CHAR}*"', list(map(as_json, known)))
        return f"{key} /: ?/"


class PythonValues(JsonValues):
    """A value is JSON or a Python literal. A string may hold line breaks, since some templates do not escape them."""

    def _strings(self, schema: dict[str, Any]) -> list[str]:
        if schema.keys() & {"pattern", "format"}:
            return super()._strings(schema)
        return [self.lark.rule(regex(_python_string(schema)))]

    def _constant(self, value: Any) -> list[str]:
        return list(dict.fromkeys([*super()._constant(value), literal(repr(value))]))

    def _other_key(self, known: list[str]) -> str:
        key = self.lark.other_than(_python_string({}), [*map(as_json, known), *map(repr, known)])
        return f"{key} /: ?/"


def _python_string(schema: dict[str, Any]) -> str:
    # Python keeps a backslash that escapes nothing, as in a regex. That makes two characters, which a bound must count.
    escaped = "[\"'\\\\bfnrt]" if "maxLength" in schema else r"[^\x00-\x1f0-7xuUN]"
    escape = rf"\\{escaped}|\\x{_HEX}{{2}}|{_UNICODE_ESCAPE}"
    chars = {quote: rf"(?:[^{quote}\\\x00-\x08\x0b-\x1f]|{escape})" for quote in "\"'"}
    return "|".join(f"{quote}{_repeated(char, schema)}{quote}" for quote, char in chars.items())


def object_properties(schema: dict[str, Any]) -> tuple[dict[str, Any], set[str], Any]:
    """Return an object's properties, the names of the required ones, and the schema of any other property."""
    listed, names = schema.get("properties"), schema.get("required")
    known = {key: each for key, each in listed.items() if each is not False} if isinstance(listed, dict) else {}
    required = list(map(str, names)) if isinstance(names, list) else []
    others = {} if "patternProperties" in schema else schema.get("additionalProperties", {})
    return {key: others or {} for key in required} | known, set(required), others


def _count_bounds(schema: dict[str, Any], min_keyword: str, max_keyword: str) -> tuple[int, int | None]:
    """Return the values of two keywords that bound a count."""
    low, high = schema.get(min_keyword), schema.get(max_keyword)
    return low if type(low) is int else 0, high if type(high) is int else None


def _takes_all_fractions(keywords: dict[str, Any]) -> bool:
    """Tell whether the keywords of a number allow all that lie between 0 and 1."""
    return all(
        key != "multipleOf"
        and isinstance(bound, int | float)
        and (bound <= 0 if key.lower().endswith("minimum") else bound >= 1)
        for key, bound in keywords.items()
    )


def _repeated(char: str, schema: dict[str, Any]) -> str:
    """Return the regex for as many characters as a string's schema allows."""
    shortest, longest = _count_bounds(schema, "minLength", "maxLength")
    return f"{char}{{{shortest},{'' if longest is None else longest}}}"


def raw_pattern(parameter: Property, close: str) -> tuple[str, bool]:
    """Return the regex for a string that is written without escapes, and whether it may hold the tag `close`."""
    patterns, may_hold = [], False
    for each in parameter.alternatives:
        alone = Property([each])
        _, longest = _count_bounds(each, "minLength", "maxLength")
        if alone.listed_values is not None:
            patterns += [re.escape(value) for value in alone.listed_values if isinstance(value, str)]
        elif alone.admits("") and longest is not None and longest < len(close):
            patterns.append(_repeated("(?s:.)", each))
        elif alone.admits(""):
            # With a minimum length, the tag after a shorter string would be read as more of the string.
            patterns.append(_repeated("(?s:.)", {"maxLength": longest}))
            may_hold = True
    return f"(?:{'|'.join(patterns)})", may_hold


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _python_literal(text: str) -> Any:
    def escaped(string: re.Match[str]) -> str:
        """Escape line breaks, and the backslashes that escape nothing, of which Python would warn."""
        known = re.sub(r"""(\\["'\\abfnrtv0-7xuUN])|\\""", lambda found: found[1] or r"\\", string[0])
        return known.replace("\n", r"\n")

    text = re.sub(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", escaped, text)
    return ast.literal_eval(_JsonConstants().visit(ast.parse(text, mode="eval")))


def literal_value(text: str) -> Any:
    """Return the value that `text` writes as JSON or as a Python literal, or else `text` itself."""
    for parse in (json.loads, _python_literal):
        try:
            value = json.loads(json.dumps(parse(text.strip()), allow_nan=False))
            as_json(value).encode()
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return value
    return text


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
