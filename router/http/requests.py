"""The bodies that clients send, and what each asks for in terms that no front owns."""

import codecs
from dataclasses import fields
from typing import Annotated, Any, Literal, TypeVar, cast

import msgspec
from msgspec import Meta, Struct

from llm_engine.frontend import limits
from llm_engine.frontend.messages import Message, Tool, ToolChoice, misshapen
from llm_engine.frontend.request import Chat, Prompt, Request, SamplingParams, StructuredOutputs
from llm_engine.spec.errors import RequestError

B = TypeVar("B", bound="Body")
Alternatives = Annotated[int, Meta(ge=0, le=limits.MAX_LOGPROBS)]
TokenCount = Annotated[int, Meta(ge=0)]
SAMPLING_FIELDS = [field.name for field in fields(SamplingParams)]


class Body(Struct, forbid_unknown_fields=True, kw_only=True):
    model: str | None = None


def parse_body(body: bytes, shape: type[B]) -> B:
    """A field that is null counts as left out, even one that is not supported."""
    if sum(map(body.count, (b"[", b"{", b'":'))) > limits.MAX_JSON_PARTS:
        message = f"the body has more than {limits.MAX_JSON_PARTS:,} brackets and keys; send less"
        raise RequestError("request_too_large", message)
    try:
        given = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=dict[str, msgspec.Raw])
        present = {name: value for name, value in given.items() if memoryview(value) != b"null"}
        return msgspec.json.decode(msgspec.json.encode(present), type=shape)
    except msgspec.ValidationError as error:
        raise misshapen(error) from None
    except RecursionError:
        raise limits.too_deep(None) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        message = f"the body is not valid JSON in UTF-8, or holds a lone surrogate: {error}"
        raise RequestError("invalid_request", message) from None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Struct, forbid_unknown_fields=True):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema is always enforced


class ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Structure(Struct, forbid_unknown_fields=True):
    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class GenerateBody(Body, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=limits.MAX_SAMPLES)] = 1
    max_tokens: TokenCount | None = None
    min_tokens: TokenCount = 0
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    prompt_logprobs: Alternatives | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Structure | None = None
    cache_salt: str = ""
    priority: int = 0
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    # These do not change the answer.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    use_beam_search: Literal[False] = False

    def _requests(self, prompts: list[Prompt], **own: Any) -> list[Request]:
        """`own` holds the sampling fields that this route spells in its own way."""
        given = {name: getattr(self, name) for name in SAMPLING_FIELDS}
        given.update(own, structured_outputs=self._structured_outputs())
        params = SamplingParams(**given)
        return [Request(prompt, params, self.add_special_tokens, self.cache_salt, self.priority) for prompt in prompts]

    def _structured_outputs(self) -> StructuredOutputs | None:
        form, structure = self.response_format, self.structured_outputs
        if form is None or form.type == "text":
            return StructuredOutputs(**msgspec.structs.asdict(structure)) if structure else None
        if structure:
            raise RequestError(
                "invalid_request", "set response_format or structured_outputs, not both", "response_format"
            )
        if (form.type == "json_schema") != (form.json_schema is not None):
            message = "response_format must hold json_schema if, and only if, that is its type"
            raise RequestError("invalid_request", message, "response_format.json_schema")
        return (
            StructuredOutputs(json=form.json_schema.schema) if form.json_schema else StructuredOutputs(json_object=True)
        )


class CompletionRequest(GenerateBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    max_tokens: TokenCount = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: str = ""

    def requests(self) -> list[Request]:
        if self.best_of not in (None, 1, self.n):
            raise RequestError("invalid_request", "best_of is not supported; ask for n choices and pick one", "best_of")
        if self.suffix:
            raise RequestError("invalid_request", "suffix is not supported; leave it out", "suffix")
        asked = [count for count in (self.prompt_logprobs, self.logprobs if self.echo else None) if count is not None]
        return self._requests(self._prompts(), prompt_logprobs=max(asked, default=None))

    def _prompts(self) -> list[Prompt]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [cast(Prompt, self.prompt)]
        limits.check_count(len(self.prompt), limits.MAX_PROMPTS, "prompts", "prompt")
        if any(isinstance(prompt, int) for prompt in self.prompt):
            raise RequestError("invalid_request", "prompt mixes token ids with whole prompts", "prompt")
        return cast(list[Prompt], self.prompt)


class ChatRequest(GenerateBody, kw_only=True):
    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    # These do not change the answer.
    modalities: list[Literal["text"]] = []
    prediction: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    store: bool = False

    def requests(self) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("invalid_request", "top_logprobs needs logprobs to be true", "top_logprobs")
        chat = Chat(
            self.messages,
            self.tools,
            self.tool_choice,
            self.parallel_tool_calls,
            self.chat_template_kwargs,
            self.add_generation_prompt,
            self.continue_final_message,
            self.reasoning_effort,
        )
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return self._requests([chat], max_tokens=max_tokens, logprobs=self.top_logprobs if self.logprobs else None)


class TokenizeRequest(Body, kw_only=True):
    prompt: str | None = None
    messages: list[Message] | None = None
    tools: list[Tool] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def subject(self) -> str | Chat:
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
    tokens: list[int]
