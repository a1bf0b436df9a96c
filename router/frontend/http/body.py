"""Parsing of request bodies, and the fields that the bodies of all the APIs share."""

import codecs
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from llm_engine.spec.errors import RequestError
from llm_engine.text import limits
from llm_engine.text.messages import Tool, validation_error
from llm_engine.text.request import PARAMETERS, SamplingParams, StructuredOutputs
from llm_engine.text.surrogates import replace_lone_escapes
from router.frontend.http.fields import check_unknown_fields

T = TypeVar("T")
B = TypeVar("B", bound="Body")
NO_LIMIT = -1  # Clients of llama.cpp and LM Studio send this as `max_tokens`.
CHOICE_PARAMETERS = ("n", "logprobs", "prompt_logprobs")  # Only an API that answers with choices can show these.


class Body(Struct, kw_only=True):
    """The base of every request body."""

    model: str | None = None


def parse_body(body: bytes, shape: type[B]) -> B:
    """Parse JSON into a body, or raise RequestError. A null counts as left out, even in an unsupported field."""
    if sum(map(body.count, (b"[", b"{", b'":'))) > limits.MAX_JSON_PARTS:
        message = f"the body has more than {limits.MAX_JSON_PARTS:,} brackets and keys; send less"
        raise RequestError("request_too_large", message)
    try:
        text = replace_lone_escapes(body.removeprefix(codecs.BOM_UTF8))
        given = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        present = {name: value for name, value in given.items() if memoryview(value) != b"null"}
        known = set(shape.__struct_fields__)
        check_unknown_fields({name: value for name, value in present.items() if name not in known})
        return msgspec.json.decode(msgspec.json.encode(present), type=shape)
    except msgspec.ValidationError as error:
        raise validation_error(error) from None
    except RecursionError:
        raise limits.too_deep(None) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError("invalid_request", f"the body is not valid JSON in UTF-8: {error}") from None


def required(value: T | None, param: str) -> T:
    """Return a field that its record's type needs, or refuse the request for leaving it out."""
    if value is None:
        raise RequestError("invalid_request", f"{param}: this is required", param)
    return value


def allowed_tools(tools: Sequence[Tool], names: Iterable[str]) -> list[Tool]:
    """Return the tools that have these names, which are then the only ones that the model is shown."""
    allowed = set(names)
    if unknown := allowed - {tool.function.name for tool in tools}:
        message = f"tool_choice allows {min(unknown)!r:.140}, which is not in tools"
        raise RequestError("invalid_request", message, "tool_choice")
    return [tool for tool in tools if tool.function.name in allowed]


class Structure(Struct, forbid_unknown_fields=True):
    """The structured output to give. Set exactly one field."""

    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


def json_type(name: str) -> Any:
    """Return the type of a sampling parameter in a body, with its range for the parser and the OpenAPI document."""
    parameter = PARAMETERS[name]
    if parameter.type is StructuredOutputs:
        return Structure
    if parameter.range is None:
        return parameter.type
    bounds = {"ge": NO_LIMIT if name == "max_tokens" else parameter.range.lowest, "le": parameter.range.highest}
    # JSON cannot state a larger bound exactly, so those are left to the text processor.
    stated: dict[str, Any] = {keyword: bound for keyword, bound in bounds.items() if abs(bound) < 2**53}
    return Annotated[parameter.type, Meta(**stated)]


def with_sampling_fields(base: type, names: Iterable[str]) -> type:
    """Return a subclass of `base` with a field for each named sampling parameter."""
    fields = []
    for name in names:
        default = PARAMETERS[name].default
        fields.append((name, json_type(name) | None if default is None else json_type(name), default))
    return msgspec.defstruct(f"{base.__name__}WithSampling", fields, bases=(base,), kw_only=True)


if TYPE_CHECKING:

    class SamplingBody(Body):
        def __getattr__(self, name: str) -> Any: ...
else:
    SamplingBody = with_sampling_fields(Body, (name for name in PARAMETERS if name not in CHOICE_PARAMETERS))

MaxTokens: Any = json_type("max_tokens")


class GenerateBody(SamplingBody, kw_only=True):
    """The fields that every generating API has, beside the sampling parameters."""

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

    def _params(self, **overrides: Any) -> SamplingParams:
        """Return the sampling parameters. `overrides` holds those that this route spells in its own way."""
        given = {name: getattr(self, name) for name in PARAMETERS if hasattr(self, name)} | overrides
        if given["max_tokens"] == NO_LIMIT:
            given["max_tokens"] = None
        return SamplingParams(**given)

    def _structured_outputs(self, native: StructuredOutputs | None, param: str) -> StructuredOutputs | None:
        """Return `native`, which the API's own field `param` asks for, or else `structured_outputs`."""
        if not self.structured_outputs:
            return native
        if native:
            raise RequestError("invalid_request", f"set {param} or structured_outputs, not both", param)
        return StructuredOutputs(**msgspec.structs.asdict(self.structured_outputs))
