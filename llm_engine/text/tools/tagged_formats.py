"""The tool formats that put each argument's key and value between tags. The arguments are reported as JSON.

A string has no quotes and no escapes, so only the schema gives a value's type.
"""

import re
from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar

from llm_engine.text.grammar.lark import ANY_TEXT, Ending, Lark, Member, literal, regex
from llm_engine.text.grammar.schema import Property, alternatives
from llm_engine.text.tools.format import GAP, ToolFormat
from llm_engine.text.tools.reader import CallReader, NotACallError, RawText, Reading
from llm_engine.text.tools.sections import WIDE_BAR
from llm_engine.text.tools.values import PythonValues, as_json, literal_value, object_properties, raw_pattern

DSML = f"{WIDE_BAR}DSML{WIDE_BAR}"  # the token in each of DeepSeek's tags
_GAP = r"[ \t\r\n]{0,8}"  # It is wider than a template's, since a tag that is missed becomes a part of the value.


class Tagged(ToolFormat):
    """A value ends only where its closing tag is followed by the next key or by the end of the call.

    By then the grammar can no longer bar that tag. So a call that ends without a required argument is made to go on,
    and an argument beyond those that the tool takes is left out.
    """

    key_start: ClassVar[str]
    key_end: ClassVar[str]  # This and `call_end` are regexes.
    value_end: ClassVar[str]
    padding: ClassVar[tuple[str, str]] = ("", "")  # Each may stand at its end of a value, and is no part of it.
    always_padded: ClassVar[bool] = False  # The template pads every value.
    call_end: ClassVar[str]  # with the closer, unless the calls share one
    nested: ClassVar[str]  # This begins a value within a value.
    not_in_key: ClassVar[str] = "<>"
    string_mark: ClassVar[str] = "(?!)"  # If `key_end` begins so, the value is a string.

    @abstractmethod
    def read_name(self, reader: CallReader) -> Reading[str]:
        """Read a call up to its first argument, or raise NotACallError."""

    @property
    def _short_end(self) -> str:
        """The regex for a closer that a model writes without the tags before it, which also ends a call."""
        return "" if self.sectioned or self.call_end == self.closer else self.closer

    @cached_property
    def _optional_padding(self) -> list[str]:
        return [f"(?:{re.escape(text)})?" if text else "" for text in self.padding]

    @cached_property
    def _raw(self) -> RawText:
        then = f"{_GAP}(?:{self.key_start}|{self.call_end})"
        raw = RawText(self._optional_padding[1] + self.value_end, then, self.nested)
        return raw._replace(or_then=_GAP + self._short_end) if self._short_end else raw

    def read_calls(self, reader: CallReader) -> Reading[None]:
        yield from super().read_calls(reader) if self.sectioned else self.read_call(reader)
        reader.drop()

    def read_call(self, reader: CallReader) -> Reading[None]:
        name = yield from self.read_name(reader)
        reader.begin_call(name)
        root = reader.schemas[name]
        known, required, others = _parameters(root)
        written: set[str] = set()
        reader.write("{")
        while True:
            yield from reader.skip()
            if (yield from reader.accept_match(self.call_end)) or (yield from reader.accept(self._short_end)):
                if required <= written or not (yield from reader.accept_match(f"\n{self.key_start}")):
                    break
            elif not (yield from reader.accept(self.key_start)):
                raise NotACallError
            key = yield from reader.until(self.not_in_key)
            is_string = bool((yield from reader.matches(self.string_mark)))
            if not (yield from reader.accept_match(self.key_end)):
                raise NotACallError
            if key in written or (schema := known.get(key, others)) is False:
                yield from reader.raw_text(self._raw, lambda _: None)  # The value is skipped.
            else:
                reader.write(f"{', ' if written else ''}{as_json(key)}: ")
                written.add(key)
                yield from self._read_value(reader, Property(alternatives(schema, root) or [{}]), is_string)
        reader.write("}")

    def _read_value(self, reader: CallReader, parameter: Property, is_string: bool) -> Reading[None]:
        """Stream a string as it comes. Any other value waits until it is whole."""
        yield from reader.accept(self.padding[0])
        if parameter.types == {"string"}:
            reader.write('"')
            yield from reader.raw_text(self._raw, lambda text: reader.write(as_json(text)[1:-1]))
            reader.write('"')
            return
        pieces: list[str] = []
        if not parameter.admits("") and (yield from reader.peek()) in ("[", "{"):
            yield from reader.value(pieces.append)  # Its strings have quotes, so no tag in them ends it.
        yield from reader.raw_text(self._raw, pieces.append)
        text = "".join(pieces)
        value = literal_value(text)
        listed = parameter.listed_values
        stays_text = is_string and (listed is None or text in listed)
        fits = parameter.admits(value) and not isinstance(value, str) and not stays_text
        reader.write(as_json(value if fits or not parameter.admits(text) else text))

    def tail(self, lark: Lark, schema: dict[str, Any]) -> str:
        values = PythonValues(lark, schema)
        known, required, others = _parameters(values.root)
        members = [
            self._member(values, literal(key), each)._replace(required=key in required) for key, each in known.items()
        ]
        other = None if others is False else self._member(values, self._any_key, others)
        choices = [f"{regex(GAP + self.key_start)} {lark.any_order(members, other)}"] if members or other else []
        return " | ".join(choices if required else [*choices, regex(GAP + self.call_end)])

    def _member(self, values: PythonValues, key: str, schema: Any) -> Member:
        """Return the expressions for an argument, from its key to the next key or the end of the call."""
        lark, parameter = values.lark, Property(values.alternatives(schema))
        before, after = self._optional_padding
        close, key_end = after + self.value_end, regex(self.key_end + before)
        more, last = _GAP + self.key_start, _GAP + self.call_end
        ending = Ending(lark.rule(regex(more)), lark.rule(regex(last)))
        if not parameter.admits(""):
            return Member(f"{key} {key_end} {values.value(schema)} {regex(close)}", ending)
        pattern, may_hold_tag = raw_pattern(parameter, self.value_end)
        if parameter.types is None or parameter.types - {"string", "null"}:
            pattern, may_hold_tag = ANY_TEXT, True
        elif parameter.admits(None):
            pattern = f"(?:{pattern}|null|None)"
        if not may_hold_tag:
            # Optional padding would count among the value's characters.
            before, after = map(re.escape, self.padding) if self.always_padded else ("", "")
            return Member(f"{key} {regex(self.key_end + before)} {lark.lazy(pattern + after + self.value_end)}", ending)
        early_closer = self._short_end and f"|{close}{_GAP}{self._short_end}"
        ending = Ending(
            more=lark.lazy(pattern + close + more),
            last=lark.lazy(pattern + close + last),
            surplus=lark.rule(f"{self._any_key} {key_end}"),
            early=regex(rf"\n{self.key_start}"),
            # These are the places from which only the end of the text tells where the value ends. With one more
            # character, `more` wins where it ends with the same tag.
            escape=lark.escape(f"{pattern}(?:{self.nested}(?s:.){early_closer})"),
        )
        return Member(f"{key} {key_end}", ending)

    @property
    def _any_key(self) -> str:
        return regex(rf"[^{self.not_in_key}\n]{{1,64}}")

    def _close(self) -> str:
        return super()._close() if self.sectioned else ""


def _parameters(schema: dict[str, Any]) -> tuple[dict[str, Any], set[str], Any]:
    """Return `object_properties` of a tool's schema. A union takes the properties of each of its alternatives."""
    each = [object_properties(alternative) for alternative in alternatives(schema, schema) or [{}]]
    if len(each) == 1:
        return each[0]
    keys = dict.fromkeys(key for known, _, _ in each for key in known)
    return {key: {"anyOf": [known[key] for known, _, _ in each if key in known]} for key in keys}, set(), {}


class QwenXml(Tagged):
    """A call is `<function=NAME>`, with `<parameter=KEY>VALUE</parameter>` for each argument."""

    before_name = "<function"
    key_start = nested = "<parameter="
    key_end, value_end = ">", "</parameter>"
    padding, always_padded = ("\n", "\n"), True
    call_end = f"</function>{_GAP}</tool_call>"

    def read_name(self, reader: CallReader) -> Reading[str]:
        yield from reader.expect("<function=")
        name = yield from reader.name()
        yield from reader.expect(">")
        return name

    def head(self, name: str) -> list[str]:
        return [f"<function={name}>"]


class Glm(Tagged):
    """A call is `NAME`, with `<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>` for each argument."""

    inner_markers = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    key_start, key_end = "<arg_key>", f"</arg_key>{GAP}<arg_value>"
    nested, value_end = "<arg_value>", "</arg_value>"
    call_end = "</tool_call>"
    after_name = f"{GAP}(?:{key_start}|{call_end})"

    def read_name(self, reader: CallReader) -> Reading[str]:
        name = yield from reader.name()
        if not (yield from reader.matches(self.after_name)):
            raise NotACallError
        return name

    def head(self, name: str) -> list[str]:
        return [name]


class MiniCpm(Tagged):
    """After its opener a call is `NAME">`, with `<param name="KEY">VALUE</param>`. A value may be a CDATA section."""

    inner_markers = ("<function", "<param", "</param>")
    key_start = nested = '<param name="'
    key_end, value_end, call_end = '">', "</param>", "</function>"
    padding, not_in_key = ("<![CDATA[", "]]>"), '<>"'

    def read_name(self, reader: CallReader) -> Reading[str]:
        name = yield from reader.name()
        yield from reader.expect('">')
        return name

    def head(self, name: str) -> list[str]:
        return [f'{name}">']


class Invokes(Tagged):
    """A call is `<invoke name="NAME">`, with `<parameter name="KEY">VALUE</parameter>` for each argument."""

    sectioned = True
    before_name = '<invoke name="'
    key_start = nested = '<parameter name="'
    key_end, value_end, call_end = '">', "</parameter>", "</invoke>"
    not_in_key = '<>"'

    def read_name(self, reader: CallReader) -> Reading[str]:
        yield from reader.expect(self.before_name)
        name = yield from reader.name()
        yield from reader.expect('">')
        return name

    def head(self, name: str) -> list[str]:
        return [f'{self.before_name}{name}">']


class Dsml(Invokes):
    """DeepSeek's tags have a token of their own, and say whether a value is a string."""

    inner_markers = (DSML,)
    before_name = f'<{DSML}invoke name="'
    key_start = nested = f'<{DSML}parameter name="'
    value_end, call_end = f"</{DSML}parameter>", f"</{DSML}invoke>"
    key_end, string_mark = '" string="(?:true|false)">', '" string="true"'


class SpacedDsml(Dsml):
    """From V4.1 on, a space follows that token."""

    before_name = f'<{DSML} invoke name="'
    key_start = nested = f'<{DSML} parameter name="'
    value_end, call_end = f"</{DSML} parameter>", f"</{DSML} invoke>"
