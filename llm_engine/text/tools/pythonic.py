"""The pythonic tool formats write a call as Python would. Its arguments are reported as JSON."""

from typing import Any

from llm_engine.text.grammar.lark import Lark, literal
from llm_engine.text.tools.format import Call, ToolFormat
from llm_engine.text.tools.reader import WHITESPACE, CallReader, NotACallError, Reading
from llm_engine.text.tools.values import PythonValues, as_json, literal_value


class Pythonic(ToolFormat):
    """A call is `NAME(KEY=VALUE, ...)`, and each value is a Python literal or JSON."""

    def read_call(self, reader: CallReader) -> Reading[None]:
        name = yield from reader.name()
        if not (yield from reader.accept("(")):
            raise NotACallError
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

    def write_call(self, call: Call) -> str:
        arguments = (
            f"{key}={as_json(value) if isinstance(value, str) else repr(value)}"
            for key, value in call["arguments"].items()
        )
        return f"{call['name']}({', '.join(arguments)})"

    def head(self, name: str) -> list[str]:
        return [rf"{name}\("]

    def tail(self, lark: Lark, schema: dict[str, Any]) -> str:
        def other_keyword(known: list[str]) -> str:
            return lark.other_than("[A-Za-z0-9_-]{1,64}=", [f"{key}=" for key in known])

        values = PythonValues(lark, schema)
        return " | ".join(
            values.members(each, ")", lambda key: literal(f"{key}="), other_keyword)
            for each in values.alternatives(values.root)
        )
