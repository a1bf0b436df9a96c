"""The tool call parser takes tool calls out of an answer as it streams."""

import json
import secrets
import string

from llm_engine.frontend.result import ToolCall
from llm_engine.frontend.stops import StringScanner
from llm_engine.frontend.tool_plan import ToolPlan

ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = (*ARGUMENT_KEYS, "name", "id", "type")
BETWEEN_CALLS = " \t\r\n[],;"


class _CallObject:
    """This follows one JSON object a character at a time, far enough to tell its name from its arguments."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.arguments = ""  # read, and not yet taken
        self.has_arguments = self.has_other_keys = self.closed = False
        self._depth = 0
        self._in_string = self._escaped = False
        self._key: str | None = None  # whose value is being read
        self._string = ""  # the latest string of the object's own level

    def read(self, char: str) -> None:
        if self._depth == 1 and not self._in_string and char in ":,}":
            self._key = self._decoded() if char == ":" else None
            self.has_other_keys |= char == ":" and self._key not in CALL_KEYS
            self._string, self.closed = "", char == "}"
            return
        if self._key in ARGUMENT_KEYS and (self._depth > 1 or self._in_string or not char.isspace()):
            self.arguments += char
            self.has_arguments = True
        elif self._depth == 1 and (self._in_string or char == '"'):
            self._string += char
        if self._escaped:
            self._escaped = False
        elif char == '"':
            self._in_string = not self._in_string
            if self._key == "name" and self._depth == 1 and not self._in_string and self.name is None:
                self.name = self._decoded()
        elif self._in_string:
            self._escaped = char == "\\"
        else:
            self._depth += (char in "{[") - (char in "}]")

    def _decoded(self) -> str | None:
        try:
            return json.loads(self._string)
        except ValueError:
            return None


class ToolCallParser:
    """This parser reads one sample. It gives back as text whatever only looked like a call, or names no known tool."""

    def __init__(self, plan: ToolPlan) -> None:
        self.calls = 0
        self._plan = plan
        self._markers = StringScanner(plan.format.markers)
        self._expecting = plan.format.bare  # whether a "{" would begin a call
        self._object: _CallObject | None = None
        self._announced = False  # whether the current object is known to be a call
        self._held = ""  # text that is dropped if a call follows
        self._text = ""
        self._deltas: list[ToolCall] = []

    def parse(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        """Return the plain text and the pieces of calls that `text` adds. `last` marks the end of the sample."""
        for char in text:
            if self._object:
                self._read_object(self._object, char)
            elif self._expecting and char == "{":
                self._held += self._markers.flush()
                self._object, self._announced = _CallObject(), False
                self._read_object(self._object, char)
            else:
                self._read_outside(char)
        if self._object:
            self._send_arguments(self._object)
        if last:
            self._read_plain(self._markers.flush())
            if not self.calls or self._object:
                self._release()
        text, deltas, self._text, self._deltas = self._text, self._deltas, "", []
        return text, [delta for delta in deltas if self._plan.several or delta.index == 0]

    def _read_outside(self, char: str) -> None:
        before, marker, _ = self._markers.scan(char)
        self._read_plain(before)
        if marker:
            self._held += marker
            self._expecting = marker == self._plan.format.opener
            if not self._expecting and self._announced:
                self._held = ""

    def _read_plain(self, text: str) -> None:
        for char in text:
            self._held += char
            if not (char.isspace() or (self._expecting and char in BETWEEN_CALLS)):
                self._release()

    def _read_object(self, call: _CallObject, char: str) -> None:
        call.read(char)
        if not self._announced:
            self._held += char
            if call.name and call.name in self._plan.names:
                self._deltas.append(ToolCall(self.calls, _call_id(), call.name, ""))
                self.calls += 1
                self._announced, self._held = True, ""
            elif call.closed or call.has_other_keys or call.name is not None:
                self._release()
        elif call.closed:
            if not call.has_arguments:
                call.arguments = "{}"
            self._send_arguments(call)
            self._object = None

    def _send_arguments(self, call: _CallObject) -> None:
        if self._announced and call.arguments:
            self._deltas.append(ToolCall(self.calls - 1, "", "", call.arguments))
            call.arguments = ""

    def _release(self) -> None:
        """Give back what was held as plain text, because it proved to be no call."""
        self._text += self._held
        self._held, self._object, self._expecting, self._announced = "", None, False, False


def _call_id() -> str:
    # Mistral's templates accept only ids of nine letters and digits.
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
