"""This module defines the bodies that clients send, and translates them into the request path's `Request` records."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, cast

import msgspec
from msgspec import Meta, Struct

from llm_engine.spec.errors import RequestError
from llm_engine.text import limits
from llm_engine.text.messages import (
    Function,
    FunctionName,
    Message,
    NamedToolChoice,
    Tool,
    ToolChoice,
    validation_error,
)
from llm_engine.text.request import PARAMETERS, Chat, Parameter, Prompt, Request, SamplingParams, StructuredOutputs
from llm_engine.text.surrogates import replace_lone_escapes
from router.frontend.http.conversation import required
from router.frontend.http.fields import check_unknown_fields

B = TypeVar("B", bound="Body")
NO_LIMIT = -1  # Clients of llama.cpp and LM Studio send this as `max_tokens`.
CHOICE_PARAMETERS = ("n", "logprobs", "prompt_logprobs")  # Only an API that answers with choices can show these.


class Body(Struct, kw_only=True):
    """Every body may name the model."""

    model: str | None = None


def parse_body(body: bytes, shape: type[B]) -> B:
    """Parse JSON into a body, or raise RequestError. A null counts as left out, even in an unsupported field."""
    if sum(map(body.count, (b"[", b"{", b'":'))) > limits.MAX_JSON_PARTS:
        message = f"the body has more than {limits.MAX_JSON_PARTS:,} brackets and keys; send less"
        raise RequestError("request_too_large", message)
    try:
        given = msgspec.json.decode(
            replace_lone_escapes(body.removeprefix(codecs.BOM_UTF8)), type=dict[str, msgspec.Raw]
        )
        present = {name: value for name, value in given.items() if memoryview(value) != b"null"}
        known = set(shape.__struct_fields__)
        check_unknown_fields({name: value for name, value in present.items() if name not in known})
        return msgspec.json.decode(msgspec.json.encode(present), type=shape)
    except msgspec.ValidationError as error:
        raise validation_error(error) from None
    except RecursionError:
        raise limits.too_deep(None) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        message = f"the body is not valid JSON in UTF-8: {error}"
        raise RequestError("invalid_request", message) from None


class StreamOptions(Struct):
    """These options add token usage to a stream."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Struct):
    """This holds the JSON schema that the answer must fit."""

    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema is always enforced


class ResponseFormat(Struct, forbid_unknown_fields=True):
    """This asks for plain text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Structure(Struct, forbid_unknown_fields=True):
    """This asks for a structured output. Set exactly one field."""

    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


def _json_type(parameter: Parameter) -> Any:
    """Return the type of a sampling parameter in a body, with its range for the parser and the OpenAPI document."""
    if parameter.type is StructuredOutputs:
        return Structure
    if parameter.range is None:
        return parameter.type
    # JSON cannot state a larger bound exactly, so those are left to the text processor.
    bounds = {"ge": parameter.range.lowest, "le": parameter.range.highest}
    if parameter.name == "max_tokens":
        bounds["ge"] = NO_LIMIT
    stated: dict[str, Any] = {name: bound for name, bound in bounds.items() if abs(bound) < 2**53}
    return Annotated[parameter.type, Meta(**stated)]


def _sampling_field(parameter: Parameter) -> tuple[str, Any, Any]:
    json_type = _json_type(parameter)
    return parameter.name, json_type | None if parameter.default is None else json_type, parameter.default


def _body_with(name: str, parameters: Iterable[str], base: type) -> type:
    fields = [_sampling_field(PARAMETERS[parameter]) for parameter in parameters]
    return msgspec.defstruct(name, fields, bases=(base,), kw_only=True)


if TYPE_CHECKING:

    class SamplingBody(Body):
        def __getattr__(self, name: str) -> Any: ...
else:
    SamplingBody = _body_with("SamplingBody", (name for name in PARAMETERS if name not in CHOICE_PARAMETERS), Body)

Alternatives: Any = _json_type(PARAMETERS["logprobs"])
TokenCount: Any = _json_type(PARAMETERS["max_tokens"])


class GenerateBody(SamplingBody, kw_only=True):
    """Every API that generates has these fields, beside the sampling parameters."""

    cache_salt: str = ""
    priority: int = 0
    stream: bool = False
    use_beam_search: Literal[False] = False
    # These do not change the answer.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None

    def _params(self, **own: Any) -> SamplingParams:
        """Return the sampling parameters. `own` holds those that this route spells in its own way."""
        given = {name: getattr(self, name) for name in PARAMETERS if hasattr(self, name)} | own
        if given["max_tokens"] == NO_LIMIT:
            given["max_tokens"] = None
        return SamplingParams(**given)

    def _structure(self, own: StructuredOutputs | None, param: str) -> StructuredOutputs | None:
        """Return the structure that the API's own field `param` asks for, or else `structured_outputs`."""
        if not self.structured_outputs:
            return own
        if own:
            raise RequestError("invalid_request", f"set {param} or structured_outputs, not both", param)
        return StructuredOutputs(**msgspec.structs.asdict(self.structured_outputs))


if TYPE_CHECKING:
    ScoredBody = GenerateBody
else:
    ScoredBody = _body_with("ScoredBody", CHOICE_PARAMETERS, GenerateBody)


class ChoicesBody(ScoredBody, kw_only=True):
    """Completions and chats share these fields."""

    add_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    prediction: dict[str, Any] | str | None = None

    def _requests(self, prompts: list[Prompt], **own: Any) -> list[Request]:
        """Return a request for each prompt."""
        params = self._params(**own, structured_outputs=self._structure(self._format(), "response_format"))
        shared = params, self.add_special_tokens, self.cache_salt, self.priority
        return [Request(prompt, *shared, prediction=self.prediction or "") for prompt in prompts]

    def _format(self) -> StructuredOutputs | None:
        form = self.response_format
        if form is None or form.type == "text":
            return None
        if (form.type == "json_schema") != (form.json_schema is not None):
            message = "response_format must hold json_schema if, and only if, that is its type"
            raise RequestError("invalid_request", message, "response_format.json_schema")
        return (
            StructuredOutputs(json=form.json_schema.schema) if form.json_schema else StructuredOutputs(json_object=True)
        )


class CompletionRequest(ChoicesBody, kw_only=True):
    """This asks the model to continue one or more prompts, each a text or a list of token ids."""

    prompt: str | list[int | str | list[int]]
    max_tokens: TokenCount = 16
    echo: bool = False
    best_of: int | None = None
    suffix: str = ""

    def requests(self) -> list[Request]:
        if self.best_of not in (None, 1, self.n):
            raise RequestError("invalid_request", "best_of is not supported; ask for n choices and pick one", "best_of")
        if self.suffix and self.echo:
            raise RequestError("invalid_request", "set suffix or echo, not both", "suffix")
        asked = [count for count in (self.prompt_logprobs, self.logprobs if self.echo else None) if count is not None]
        requests = self._requests(self._prompts(), prompt_logprobs=max(asked, default=None))
        return [replace(request, suffix=self.suffix) for request in requests]

    def _prompts(self) -> list[Prompt]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [cast(Prompt, self.prompt)]
        limits.check_count(len(self.prompt), limits.MAX_PROMPTS, "prompts", "prompt")
        if any(isinstance(prompt, int) for prompt in self.prompt):
            raise RequestError("invalid_request", "prompt mixes token ids with whole prompts", "prompt")
        return cast(list[Prompt], self.prompt)


class AllowedTools(Struct):
    """This lists the tools that the model may call, and says whether it must call one."""

    mode: Literal["auto", "required"]
    tools: list[NamedToolChoice]


class ChatToolChoice(Struct):
    """This makes the model call one function, or limits it to some. It has the field that its type names."""

    type: Literal["function", "allowed_tools"]
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


def allowed_tools(tools: Sequence[Tool], names: Iterable[str]) -> list[Tool]:
    """Return the tools that have these names, which are then the only ones that the model is shown."""
    allowed = set(names)
    if unknown := allowed - {tool.function.name for tool in tools}:
        message = f"tool_choice allows {min(unknown)!r:.140}, which is not in tools"
        raise RequestError("invalid_request", message, "tool_choice")
    return [tool for tool in tools if tool.function.name in allowed]


class ChatRequest(ChoicesBody, kw_only=True):
    """This asks the model to answer a conversation."""

    messages: list[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["none", "auto", "required"] | ChatToolChoice | None = None
    # These two are the legacy forms of the two above. With them, the answer has one `function_call` at most.
    functions: Sequence[Function] = ()
    function_call: Literal["none", "auto"] | FunctionName | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    # These do not change the answer.
    modalities: Sequence[Literal["text"]] = ()
    verbosity: str | None = None
    store: bool = False

    def requests(self) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("invalid_request", "top_logprobs needs logprobs to be true", "top_logprobs")
        chat = Chat(
            self.messages,
            *self._tools_and_choice(),
            self.parallel_tool_calls and not self.functions,
            self.chat_template_kwargs,
            self.add_generation_prompt,
            self.continue_final_message,
            self.reasoning_effort,
        )
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return self._requests([chat], max_tokens=max_tokens, logprobs=self.top_logprobs if self.logprobs else None)

    def _tools_and_choice(self) -> tuple[Sequence[Tool], ToolChoice | None]:
        choice, legacy = self.tool_choice, self.function_call
        if self.functions and self.tools:
            raise RequestError("invalid_request", "set tools or functions, not both", "functions")
        tools = self.tools or [Tool("function", function) for function in self.functions]
        if choice is None:
            return tools, NamedToolChoice("function", legacy) if isinstance(legacy, FunctionName) else legacy
        if isinstance(choice, str):
            return tools, choice
        if choice.type == "function":
            return tools, NamedToolChoice("function", required(choice.function, "tool_choice.function"))
        allowed = required(choice.allowed_tools, "tool_choice.allowed_tools")
        return allowed_tools(tools, (tool.function.name for tool in allowed.tools)), allowed.mode


class TokenizeRequest(Body, kw_only=True):
    """This asks for the token ids of a prompt or of a conversation."""

    prompt: str | None = None
    messages: list[Message] | None = None
    tools: list[Tool] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def subject(self) -> str | Chat:
        """Return the text or the chat to tokenize."""
        if self.messages is None and self.prompt is not None:
            return self.prompt
        if self.messages is None or self.prompt is not None:
            raise RequestError("invalid_request", "send either prompt or messages", "prompt")
        return Chat(
            self.messages,
            self.tools,
            template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class DetokenizeRequest(Body, kw_only=True):
    """This asks for the text of token ids."""

    tokens: list[int]
