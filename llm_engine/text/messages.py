"""OpenAI's chat messages and tools, and their conversion into the values that a chat template expects."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from llm_engine.spec.errors import RequestError
from llm_engine.text.grammar.schema import LARK_KEYWORD
from llm_engine.text.limits import check_depth, too_deep

PART_SEPARATOR = "\n"
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # Templates know a turn's reasoning by these names.
MediaType = Literal[
    "image",
    "image_url",
    "input_image",
    "audio_url",
    "input_audio",
    "video_url",
    "input_video",
    "file",
    "input_file",
    "document",
]
MEDIA_TYPES = get_args(MediaType)
# A chat's tool results hold only text, so agents such as opencode send a result's images next, under this caption.
RESULT_CAPTION = re.compile(r"Attached \S+ from tool result")
ToolName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:-]+$(?!\n)", max_length=128)]


class ThinkingPart(Struct):
    """One piece of a thinking part, as Mistral's clients divide it."""

    text: str = ""


class ContentPart(Struct):
    """One part of a message's content: text, media, or what a client has kept of an earlier answer."""

    type: Literal[
        "text", "input_text", "output_text", "refusal", "thinking", "reasoning", "redacted_thinking", MediaType
    ]
    text: str = ""
    refusal: str | None = None
    thinking: str | list[ThinkingPart] | None = None
    reasoning: str | None = None

    @property
    def is_reasoning(self) -> bool:
        return self.type in ("thinking", "reasoning", "redacted_thinking")

    @property
    def shown_text(self) -> str:
        """Return the part's text, under whichever name its client gave it. Media has a note in its place."""
        if self.type in MEDIA_TYPES:
            medium = self.type.removeprefix("input_").removesuffix("_url")
            return f"[{medium} omitted: this model reads only text]"
        thinking = "".join(part.text for part in self.thinking) if isinstance(self.thinking, list) else self.thinking
        return self.text or self.refusal or thinking or self.reasoning or ""


class CalledFunction(Struct):
    """The function of an earlier tool call, with its arguments as JSON text or as an object."""

    name: str
    arguments: str | dict[str, Any] | None = None


class PastToolCall(Struct):
    """A tool call that the assistant made in an earlier turn."""

    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None


class Message(Struct):
    """One turn of a conversation. Unknown fields are ignored, since clients send back whole messages."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[PastToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    function_call: CalledFunction | None = None  # This and the role `function` are the legacy forms of tool use.

    def __post_init__(self) -> None:
        """Normalize the forms that clients send, so that later code knows only one."""
        if isinstance(self.content, list):
            thoughts = [part.shown_text for part in self.content if part.is_reasoning and part.shown_text]
            self.reasoning = self.reasoning or PART_SEPARATOR.join(thoughts) or None
            self.content = [part for part in self.content if not part.is_reasoning]
        if self.refusal and not self.content:
            self.content = self.refusal
        if self.function_call and not self.tool_calls:
            self.tool_calls = [PastToolCall(self.function_call)]
        if self.role in ("tool", "function"):
            self.role, self.content = "tool", self.content or ""

    @property
    def text(self) -> str:
        """Return the content as the model is shown it."""
        if isinstance(self.content, list):
            return PART_SEPARATOR.join(part.shown_text for part in self.content)
        return self.content or ""


class Function(Struct):
    """A function that the model may call. With `strict`, a call must fit its whole schema."""

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    """One function that the model is offered."""

    type: Literal["function"]
    function: Function


class FunctionName(Struct):
    """The name of one of the request's functions."""

    name: str


class NamedToolChoice(Struct):
    """A tool choice that makes the model call the named function."""

    type: Literal["function"]
    function: FunctionName


ToolChoice = Literal["none", "auto", "required"] | NamedToolChoice


def convert(value: object, shape: Any, param: str) -> Any:
    """Return `value` as the records of `shape`, whether it came as those or as plain JSON. Raise RequestError."""
    try:
        return msgspec.convert(value, shape, from_attributes=True)
    except msgspec.ValidationError as error:
        raise validation_error(error, param) from None


def validation_error(error: msgspec.ValidationError, root: str = "") -> RequestError:
    """Return a refusal that names the field at fault, which msgspec gives only within its message."""
    problem, _, location = str(error).partition(" - at ")
    path = root + location.rpartition("`$")[2].rstrip("`")
    if field := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem, re.DOTALL):
        path += f".{field[2]}"
        unknown = "this parameter is not supported; check its spelling, or leave it out"
        problem = unknown if "unknown" in field[1] else "this is required"
    elif value := re.fullmatch(r"Invalid enum value (.*)", problem, re.DOTALL):
        problem = f"{value[1]:.150} is not supported"
    param = path.lstrip(".")[:200]
    return RequestError("invalid_request", f"{param or 'the request'}: {problem[:200]}", param or None)


def read_messages(given: object) -> list[Message]:
    """Return a chat's messages as checked records. Raise RequestError."""
    messages: list[Message] = convert(given, list[Message], "messages")
    check_media(messages, "messages[{}].content[{}]".format)
    return messages


def check_media(messages: Sequence[Message], part_param: Callable[[int, int], str]) -> None:
    """Refuse media in the user's last message. Elsewhere it gets a note, since a client cannot take it back.

    `part_param` names a part by its message's index and its own.
    """
    for message_index, message in reversed(list(enumerate(messages))):
        if message.role == "tool":  # The message has been answered already, with a call.
            return
        if message.role != "user":
            continue
        if not isinstance(message.content, list) or RESULT_CAPTION.match(message.text):
            return
        for part_index, part in enumerate(message.content):
            if part.type in MEDIA_TYPES:
                param = f"{part_param(message_index, part_index)}.type"
                problem = f"{part.type!r} is not supported, as this model reads only text"
                raise RequestError("invalid_request", f"{param}: {problem}; send the message without it", param)
        return


def template_message(message: Message, param: str) -> dict[str, Any]:
    """Return a message as the dict that chat templates read. `param` names it in an error."""
    if message.content is None and message.role != "assistant":
        raise RequestError("invalid_request", f"{param} has no content", f"{param}.content")
    reasoning = message.reasoning or message.reasoning_content
    fields = {
        "role": "system" if message.role == "developer" else message.role,
        "content": message.text,
        "name": message.name,
        "tool_calls": [_template_call(call, f"{param}.tool_calls") for call in message.tool_calls or ()] or None,
        "tool_call_id": message.tool_call_id,
        **dict.fromkeys(REASONING_FIELDS, reasoning),
    }
    return _without_nones(fields)


def template_tool(tool: Tool) -> dict[str, Any]:
    """Return a tool as the dict that chat templates read."""
    function = tool.function
    check_depth(function.parameters, "tools")
    shown = function.parameters and {key: value for key, value in function.parameters.items() if key != LARK_KEYWORD}
    fields = {"name": function.name, "description": function.description, "parameters": shown}
    return {"type": "function", "function": _without_nones(fields)}


def _template_call(call: PastToolCall, param: str) -> dict[str, Any]:
    # OpenAI's arguments are JSON text, but templates write them with `tojson`.
    arguments = text = call.function.arguments or {}
    if isinstance(text, str):
        try:
            arguments = json.loads(text) or {}
        except RecursionError:
            raise too_deep(param) from None
        except ValueError:
            pass
        # A model may have been cut off, or have written no object. It is shown what it wrote, and the chat goes on.
        if not isinstance(arguments, dict):
            arguments = {"invalid_arguments": text}
    check_depth(arguments, param)
    function = {"name": call.function.name, "arguments": arguments}
    return _without_nones({"id": call.id, "type": "function", "function": function})


def _without_nones(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop the fields that are None, because templates test whether a key is there and would print a None."""
    return {name: value for name, value in fields.items() if value is not None}
