"""The tool formats that write a call's arguments as one JSON object."""

import json
import re
from dataclasses import dataclass
from typing import Any

from llm_engine.text.grammar.lark import Lark, literal, regex
from llm_engine.text.reasoning import MESSAGE, RECIPIENT
from llm_engine.text.tools.format import Schemas, ToolFormat, any_of, by_expression
from llm_engine.text.tools.reader import WHITESPACE, CallReader, NotACallError, Reading
from llm_engine.text.tools.values import SPACE, JsonValues


@dataclass(frozen=True)
class JsonObject(ToolFormat):
    """A call is `{"name": NAME, "arguments": {...}}`."""

    arguments_key: str = "arguments"
    before_name = rf'\{{{SPACE}"name": ?"'

    def read_call(self, reader: CallReader) -> Reading[None]:
        yield from reader.expect("{")
        unsent = "{}"  # Arguments that come before the name wait for it.
        while not (yield from reader.accept("}")):
            yield from reader.expect('"')
            key = yield from reader.name()
            if not (reader.in_call or key in ("name", "arguments", "parameters", "id", "type")):
                raise NotACallError
            yield from reader.expect('"')
            yield from reader.expect(":")
            if key in ("arguments", "parameters") and reader.in_call and unsent:
                unsent = ""
                yield from reader.value(reader.write)
            else:
                value = yield from reader.whole_value()
                if key in ("arguments", "parameters") and unsent:
                    unsent = value
                elif key == "name" and not reader.in_call:
                    reader.begin_call(value.strip('"'))
            yield from reader.skip(WHITESPACE + ",")
        if not reader.in_call:
            raise NotACallError
        reader.write(unsent)

    def head(self, name: str) -> list[str]:
        # These are the lexemes of a JSON schema's grammar, so that a call and a JSON answer can both stay possible.
        return [r"\{", SPACE, '"name"', ": ?", f'"{name}"']

    def tail(self, lark: Lark, schema: dict[str, Any]) -> str:
        # Models mix the two keys up. Some templates write an id after the arguments.
        keys = " | ".join(literal(json.dumps(key)) for key in dict.fromkeys([self.arguments_key, "arguments"]))
        comma, close = regex(f",{SPACE}"), regex(SPACE + r"\}")
        before = lark.rule(f"{comma} ({keys}) /: ?/")
        after = lark.rule(rf'({comma} /"id": ?"[\w-]{{1,64}}"/)? {close}')
        return f"{before} {JsonValues(lark, schema).arguments()} {after}"


class Granite(JsonObject):
    """Granite 3.1 spells its opener without the bars, and writes a call's arguments before its name."""

    other_openers = ("<tool_call>",)
    before_name = rf'\{{{SPACE}"(?:name": ?"|arguments": ?\{{)'

    def call_rules(self, lark: Lark, schemas: Schemas, forced: bool) -> list[str]:
        name_first = super().call_rules(lark, schemas, forced)
        if forced and len(schemas) > 1:
            return name_first
        # If the arguments had to fit one of several tools, a mistake in them could force the name of another tool.
        schema = next(iter(schemas.values())) if len(schemas) == 1 else {"type": "object"}
        before = " ".join(map(regex, [r"\{", SPACE, '"arguments"', ": ?"]))
        after = " ".join(map(regex, [f",{SPACE}", '"name"', ": ?", f'"{any_of(schemas)}"', SPACE + r"\}"]))
        return [*name_first, f"{before} {JsonValues(lark, schema).arguments()} {after}"]


class MistralArgs(ToolFormat):
    """A call is `NAME[ARGS]{...}`. Some models write `[CALL_ID]` and an id after the name."""

    inner_markers = ("[CALL_ID]", "[ARGS]")
    after_name = r"\[(?:CALL_ID|ARGS)\]"

    def read_call(self, reader: CallReader) -> Reading[None]:
        name = yield from reader.name()
        if name not in reader.schemas:
            raise NotACallError
        if (yield from reader.accept("[CALL_ID]")):
            yield from reader.name()
        yield from reader.expect("[ARGS]")
        reader.begin_call(name)
        yield from reader.value(reader.write)

    def head(self, name: str) -> list[str]:
        return [name]

    def tail(self, lark: Lark, schema: dict[str, Any]) -> str:
        return f'("[CALL_ID]" /[A-Za-z0-9]{{1,9}}/)? "[ARGS]" {JsonValues(lark, schema).arguments()}'


class Harmony(ToolFormat):
    """A call is a message of gpt-oss to `functions.NAME`. The channel parser passes it on from its recipient."""

    ends_turn = True
    before_name = "functions"
    after_name = rf"(?:<\|channel\|>[a-z]{{1,16}})? ?(?:<\|constrain\|>)? ?(?:json|code)?{re.escape(MESSAGE)}"

    def read_calls(self, reader: CallReader) -> Reading[None]:
        yield from self.read_call(reader)
        reader.drop()
        if (yield from reader.accept("<|call|>")):
            reader.drop()

    def read_call(self, reader: CallReader) -> Reading[None]:
        yield from reader.expect("functions.")
        name = yield from reader.name()
        if not (yield from reader.accept_match(self.after_name)):
            raise NotACallError
        reader.begin_call(name)
        yield from reader.value(reader.write)

    def head(self, name: str) -> list[str]:
        return [rf"functions\.{name}"]

    def tail(self, lark: Lark, schema: dict[str, Any]) -> str:
        return f"{regex(self.after_name)} {JsonValues(lark, schema).arguments()}"

    def forced_rule(self, lark: Lark, schemas: Schemas, parallel: bool) -> str:
        # The recipient stands before or after the channel.
        channel, calls = '"<|channel|>commentary"', []
        header_end = regex(rf"(?: ?(?:<\|constrain\|>)?json)?{re.escape(MESSAGE)}")
        for arguments, names in by_expression(schemas, lambda schema: JsonValues(lark, schema).arguments()).items():
            recipient = regex(re.escape(f" {RECIPIENT}.") + names)
            calls.append(f"({channel} {recipient} | {recipient} {channel}) {header_end} {arguments}")
        return lark.rule(" | ".join(calls))
