"""These tool formats write a call's arguments one by one, each under its name. They are reported as JSON."""

import ast
import json
import re
from typing import Any

from llm_engine.frontend.grammar.lark import Lark, literal, regex
from llm_engine.frontend.grammar.schema import Property, note_relaxed, properties
from llm_engine.frontend.tools.format import ToolFormat
from llm_engine.frontend.tools.reader import WHITESPACE, CallReader, Reading

ANY_PROPERTY = Property({}, required=False, alternatives=[{}])


class QwenXml(ToolFormat):
    """A call is `<function=NAME>` with a `<parameter=KEY>` for each argument. Only the schema gives a value's type."""

    def read_call(self, reader: CallReader) -> Reading[None]:
        yield from reader.expect("<function=")
        reader.begin_call(name := (yield from reader.name()))
        yield from reader.expect(">")
        known, comma = properties(reader.schemas[name]) or {}, ""
        reader.write("{")
        yield from reader.skip()
        while (yield from reader.accept("<parameter=")):
            key = yield from reader.until(">")
            yield from reader.expect(">")
            yield from reader.accept("\n")
            reader.write(f"{comma}{as_json(key)}: ")
            yield from self._read_value(reader, known.get(key, ANY_PROPERTY))
            yield from reader.skip()
            comma = ", "
        yield from reader.expect("</function>")
        reader.write("}")

    def _read_value(self, reader: CallReader, parameter: Property) -> Reading[None]:
        """Stream a string as it comes. Any other value waits until it is whole."""
        streams, text = parameter.types == {"string"}, ""
        reader.write('"' if streams else "")
        while not ((yield from reader.accept("\n</parameter>")) or (yield from reader.accept("</parameter>"))):
            text += (char := (yield from reader.next()))
            reader.write(as_json(char)[1:-1] if streams else "")
        if streams:
            reader.write('"')
        else:
            value = literal_value(text)
            fits = parameter.admits(value) and not isinstance(value, str)
            reader.write(as_json(value if fits or not parameter.admits(text) else text))

    def head(self, name: str) -> list[str]:
        return [re.escape(f"<function={name}>")]

    def tail(self, lark: Lark, schema: dict[str, Any]) -> str:
        known = properties(schema)
        if known is None:
            arguments = f'(/<parameter=[^>\\n]{{1,64}}>\\n/ {self._value(lark, ANY_PROPERTY)} "\\n")*'
        else:
            arguments = " ".join(
                f'({literal(f"<parameter={key}>")} "\\n" {self._value(lark, each)} "\\n"){"" if each.required else "?"}'
                for key, each in known.items()
            )
        return f'"\\n" {arguments} "</function>"'

    def _value(self, lark: Lark, parameter: Property) -> str:
        """Return the expression for a value and its closing tag."""
        if not parameter.admits(""):
            return f'({" | ".join([lark.json(parameter.schema), *_constants(parameter)])}) "\\n</parameter>"'
        texts = string_patterns(parameter, "(?s:.)")
        if "(?s:.){0,}" in texts or parameter.types is None or parameter.types - {"string", "null"}:
            return lark.lazy("(?s:.*)</parameter>")
        if parameter.admits(None):
            texts += ["null", "None"]
        return lark.lazy(f"(?:{'|'.join(texts)})\\n</parameter>")


class Pythonic(ToolFormat):
    """A call is `NAME(KEY=VALUE, ...)`, and each value is a Python literal or JSON."""

    def read_call(self, reader: CallReader) -> Reading[None]:
        name = yield from reader.name()
        yield from reader.expect("(")
        reader.begin_call(name)
        reader.write("{")
        comma = ""
        yield from reader.skip()
        while not (yield from reader.accept(")")):
            key = yield from reader.until("=)")
            yield from reader.expect("=")
            value = literal_value((yield from reader.whole_value()))
            reader.write(f"{comma}{as_json(key.strip())}: {as_json(value)}")
            yield from reader.skip(WHITESPACE + ",")
            comma = ", "
        reader.write("}")

    def head(self, name: str) -> list[str]:
        return [re.escape(f"{name}(")]

    def tail(self, lark: Lark, schema: dict[str, Any]) -> str:
        known = properties(schema)
        if known is None:
            argument = lark.rule(f"/[A-Za-z0-9_]{{1,64}}=/ {self._value(lark, ANY_PROPERTY)}")
            return f'({argument} (/, ?/ {argument})*)? ")"'
        # Each is the arguments from one parameter on: `first` if none was written before it, and `later` if one was.
        first = later = '")"'
        for key, parameter in reversed(known.items()):
            written = lark.rule(f"{literal(f'{key}=')} {self._value(lark, parameter)} {later}")
            first = written if parameter.required else lark.rule(f"{written} | {first}")
            later = lark.rule(f"/, ?/ {written}" + ("" if parameter.required else f" | {later}"))
        return first

    def _value(self, lark: Lark, parameter: Property) -> str:
        values = [lark.json(parameter.schema), *_constants(parameter)]
        needs_json = any(each.keys() & {"pattern", "format"} for each in parameter.alternatives)
        if not (needs_json or any(re.search(r"['\\\n]", str(each)) for each in parameter.listed_values or ())):
            texts = string_patterns(parameter, r"(?:[^'\\\x00-\x1f]|\\['\\nt])")
            values += [regex(f"'{text}'") for text in texts]
        return f"({' | '.join(values)})"


def _constants(parameter: Property) -> list[str]:
    """Return Python's spellings of the booleans and of null, as far as the parameter takes them."""
    listed = parameter.listed_values
    return [
        literal(str(value))
        for value in (True, False, None)
        if parameter.admits(value) and (listed is None or any(each is value for each in listed))
    ]


def string_patterns(parameter: Property, char: str) -> list[str]:
    """Return regexes for the strings that a parameter takes, outside JSON. `char` matches one character."""
    texts = []
    for each in parameter.alternatives:
        alone = Property(each, False, [each])
        if alone.listed_values is not None:
            texts += [re.escape(value) for value in alone.listed_values if isinstance(value, str)]
        elif alone.admits(""):
            for keyword in each.keys() & {"pattern", "format"}:
                note_relaxed(f"{keyword} of a string in a tool call that is not JSON")
            shortest, longest = (each.get(key) for key in ("minLength", "maxLength"))
            counts = f"{shortest if type(shortest) is int else 0},{longest if type(longest) is int else ''}"
            texts.append(f"{char}{{{counts}}}")
    return texts


def literal_value(text: str) -> Any:
    """Return the value that `text` writes as JSON or as a Python literal, or else `text` itself."""
    for parse in (json.loads, ast.literal_eval):
        try:
            value = json.loads(as_json(parse(text.strip())))
            as_json(value).encode()
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return value
    return text


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
