"""OpenAI's chat messages and tools, and their conversion into the values that a chat template expects."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from llm_engine.spec.errors import RequestError
from llm_engine.text.grammar.schema import LARK_KEYWORD
from llm_engine.text.limits import check_depth, too_deep
from llm_engine.text.request import Chat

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
IMAGE_TYPES = ("image", "image_url", "input_image")
# A chat's tool results hold only text, so agents such as opencode send a result's images next, under this caption.
RESULT_CAPTION = re.compile(r"Attached \S+ from tool result")
ToolName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:-]+$(?!\n)", max_length=128)]


class ThinkingPart(Struct):
    """One piece of a thinking part, as Mistral's clients divide it."""

    text: str = ""


class ImageUrl(Struct):
    """A PNG, JPEG, WebP or GIF file, as a data URL or at a URL of an allowed host. `detail` changes nothing."""

    url: str = ""
    detail: str | None = None


class ContentPart(Struct):
    """One part of a message's content: text, media, or what a client has kept of an earlier answer."""

    type: Literal[
        "text", "input_text", "output_text", "refusal", "thinking", "reasoning", "redacted_thinking", MediaType
    ]
    text: str = ""
    refusal: str | None = None
    thinking: str | list[ThinkingPart] | None = None
    reasoning: str | None = None
    image_url: str | ImageUrl | None = None

    @property
    def is_image(self) -> bool:
        return self.type in IMAGE_TYPES

    @property
    def url(self) -> str:
        return self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url or ""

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
    def parts(self) -> list[ContentPart]:
        return self.content if isinstance(self.content, list) else []

    @property
    def has_images(self) -> bool:
        return any(part.is_image for part in self.parts)

    @property
    def text(self) -> str:
        """Return the content as a model that reads only text is shown it."""
        if isinstance(self.content, list):
            return PART_SEPARATOR.join(part.shown_text for part in self.content)
        return self.content or ""


def attached_image(file: bytes, files: dict[str, bytes]) -> dict[str, Any]:
    """Return the part for an image that comes as bytes, which are added to its chat's `files`."""
    url = f"attached:{len(files)}"
    files[url] = file
    return {"type": "image_url", "image_url": url}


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


def read_messages(chat: Chat, takes_images: bool) -> list[Message]:
    """Return a chat's messages as checked records. Raise RequestError.

    Media that the model does not take is refused in the user's last message. Elsewhere it gets a note, since a client
    cannot take it back.
    """
    messages: list[Message] = convert(chat.messages, list[Message], "messages")
    if (message_index := unanswered_message(messages)) is None:
        return messages
    for part_index, part in enumerate(messages[message_index].parts):
        if part.type in MEDIA_TYPES and not (takes_images and part.is_image):
            param = f"{chat.part_param(message_index, part_index)}.type"
            cause = "only text and images are read" if takes_images else "this model reads only text"
            problem = f"{part.type!r} is not supported, as {cause}"
            raise RequestError("invalid_request", f"{param}: {problem}; send the message without it", param)
    return messages


def unanswered_message(messages: Sequence[Message]) -> int | None:
    """Return the index of the user's last message, unless a call has answered it or it holds a tool's result."""
    for index, message in reversed(list(enumerate(messages))):
        if message.role == "tool":
            return None
        if message.role == "user":
            return None if RESULT_CAPTION.match(message.text) else index
    return None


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
