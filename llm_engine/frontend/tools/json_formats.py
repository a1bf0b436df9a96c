"""These tool formats write a call's arguments as one JSON object."""

import json
import re
from dataclasses import dataclass
from typing import Any

from llm_engine.frontend import reasoning
from llm_engine.frontend.grammar.lark import Lark, literal, regex
from llm_engine.frontend.tools.format import Schemas, ToolFormat
from llm_engine.frontend.tools.reader import WHITESPACE, CallReader, NotACallError, Reading


@dataclass(frozen=True)
class JsonObject(ToolFormat):
    """A call is `{"name": NAME, "arguments": {...}}`."""

    arguments_key: str = "arguments"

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
        return [r"\{", '"name"', ": ?", re.escape(json.dumps(name))]

    def tail(self, lark: Lark, schema: dict[str, Any]) -> str:
        return f'/, ?/ {literal(json.dumps(self.arguments_key))} /: ?/ {lark.json(schema)} "}}"'


class MistralArgs(ToolFormat):
    """A call is `NAME[ARGS]{...}`. Some models write `[CALL_ID]` and an id after the name."""

    inner_markers = ("[CALL_ID]", "[ARGS]")

    def read_call(self, reader: CallReader) -> Reading[None]:
        name = yield from reader.name()
        if (yield from reader.accept("[CALL_ID]")):
            yield from reader.name()
        yield from reader.expect("[ARGS]")
        reader.begin_call(name)
        yield from reader.value(reader.write)

    def head(self, name: str) -> list[str]:
        return [re.escape(name)]

    def tail(self, lark: Lark, schema: dict[str, Any]) -> str:
        return f"({lark.marker('[CALL_ID]')} /[A-Za-z0-9]{{1,9}}/)? {lark.marker('[ARGS]')} {lark.json(schema)}"


class Harmony(ToolFormat):
    """A call is a message of gpt-oss to `functions.NAME`. The channel parser shortens its header for `read_call`."""

    def read_call(self, reader: CallReader) -> Reading[None]:
        name = yield from reader.name()
        yield from reader.expect(reasoning.MESSAGE)
        reader.begin_call(name)
        yield from reader.value(reader.write)

    def head(self, name: str) -> list[str]:
        return [re.escape(f" to=functions.{name}")]

    def tail(self, lark: Lark, schema: dict[str, Any]) -> str:
        content_type = f'" "? {lark.marker("<|constrain|>")}? "json"'
        return f"({content_type})? {lark.marker(reasoning.MESSAGE)} {lark.json(schema)}"

    def forced_rule(self, lark: Lark, schemas: Schemas, several: bool) -> str:
        # The recipient stands before or after the channel. A call ends the turn, so there is only one.
        channel, calls = lark.marker("<|channel|>commentary"), []
        for name, schema in schemas.items():
            recipient = regex(self.head(name)[0])
            calls.append(f"({channel} {recipient} | {recipient} {channel}) {self.tail(lark, schema)}")
        return lark.rule(" | ".join(calls))

    def free_rule(self, lark: Lark, schemas: Schemas, several: bool, header: str) -> str:
        preamble = f"{lark.marker('<|channel|>commentary<|message|>')} {lark.text_until(reasoning.CHANNELS.closer)}"
        return f"{header} {lark.text('<|end|>')} | ({preamble})? {self.forced_rule(lark, schemas, several)}"
