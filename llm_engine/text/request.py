"""A request as a user states it. Every API translates its own format into these records."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

from llm_engine.spec.errors import RequestError
from llm_engine.text.limits import MAX_LOGPROBS, MAX_SAMPLES

INT64_MAX = 2**63 - 1


@dataclass(frozen=True)
class Range:
    """The bounds of a numeric parameter, both included."""

    lowest: int | float
    highest: int | float = INT64_MAX
    default: int | float | None = None  # This applies if neither the request nor the checkpoint has a value.


@dataclass(frozen=True, kw_only=True)
class StructuredOutputs:
    """What the output must match. Set exactly one field."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema, or its text
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in llguidance's Lark syntax


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How an answer is sampled, and when it ends.

    A parameter that is None takes the value in the checkpoint's generation config, or else its `Range`'s default.
    """

    # This is a parameter's only declaration: the HTTP bodies, the OpenAPI document, the gRPC conversions and the
    # validation all follow from it. A field of the same name in `Sampling` carries the value to the sampler.
    n: Annotated[int, Range(1, MAX_SAMPLES)] = 1
    max_tokens: Annotated[int | None, Range(0)] = None  # None allows as many as fit the model's length.
    min_tokens: Annotated[int, Range(0)] = 0
    temperature: Annotated[float | None, Range(0, 100, default=1.0)] = None  # 0 is greedy.
    top_k: Annotated[int | None, Range(-1, default=0)] = None  # 0 and -1 keep every token.
    top_p: Annotated[float | None, Range(0, 1, default=1.0)] = None
    min_p: Annotated[float | None, Range(0, 1, default=0.0)] = None
    repetition_penalty: Annotated[float | None, Range(0.01, 100, default=1.0)] = None
    presence_penalty: Annotated[float | None, Range(-2, 2, default=0.0)] = None
    frequency_penalty: Annotated[float | None, Range(-2, 2, default=0.0)] = None
    logit_bias: Mapping[int, float] | None = None
    seed: Annotated[int | None, Range(-(2**63), 2**64 - 1)] = None  # None and -1 draw a random seed.
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    # These two give the logprob of each token, with this many alternatives.
    logprobs: Annotated[int | None, Range(0, MAX_LOGPROBS)] = None
    prompt_logprobs: Annotated[int | None, Range(0, MAX_LOGPROBS)] = None
    structured_outputs: StructuredOutputs | None = None
    # A reasoning model in a chat must end its reasoning after this many tokens. None and -1 set no limit.
    thinking_token_budget: Annotated[int | None, Range(-1)] = None


class ParameterSpec(NamedTuple):
    """The declaration of one field of `SamplingParams`."""

    name: str
    type: Any  # The type leaves out None. It is int or float if the parameter has a range.
    default: Any
    range: Range | None


def _parameter(name: str, hint: Any) -> ParameterSpec:
    default = getattr(SamplingParams, name)
    hint, bounds = get_args(hint) if hasattr(hint, "__metadata__") else (hint, None)
    return ParameterSpec(name, get_args(hint)[0] if default is None else hint, default, bounds)


PARAMETERS = {
    name: _parameter(name, hint) for name, hint in get_type_hints(SamplingParams, include_extras=True).items()
}


@dataclass(frozen=True)
class Chat:
    """A conversation, which the model's chat template turns into a prompt.

    Messages, tools and the tool choice have OpenAI's shapes: plain JSON, or the records of `messages.py`.
    """

    messages: Sequence[Any]
    tools: Sequence[Any] = ()
    tool_choice: Any = None  # "none", "auto", "required" or a named function; None is "auto"
    parallel_tool_calls: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None  # for a template that reads it; "none" also turns thinking off
    # The images that came as bytes or have been fetched, by the URL that their parts have.
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    # What another API than chats calls each part, by the index of its message and its own.
    part_params: Mapping[tuple[int, int], str] = field(default_factory=dict)

    def part_param(self, message: int, part: int) -> str:
        """Return the name that an error gives a part."""
        return self.part_params.get((message, part), f"messages[{message}].content[{part}]")


Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True)
class Request:
    """A request for `params.n` answers to one prompt. It has not been validated."""

    prompt: Prompt
    params: SamplingParams = field(default_factory=SamplingParams)
    add_special_tokens: bool | None = None  # None: for text, but not for a chat, whose template writes its own
    cache_salt: str = ""
    priority: int = 0  # lower goes first
    fit_max_tokens: bool = False  # whether a `max_tokens` that does not fit the context is lowered, and not refused
    model: str = ""  # a served name, such as a LoRA adapter's; empty for the model itself
    prediction: str | Mapping[str, Any] = ""  # the expected answer, as text or in OpenAI's form; it is only a draft
    suffix: str = ""  # the text after the answer, for a model that can fill in the middle


# The fields of `Request` that are keywords of the Python API, and fields of the gRPC request, under the same names.
REQUEST_OPTIONS = ("model", "cache_salt", "priority", "add_special_tokens", "prediction", "suffix")


@dataclass(frozen=True)
class EmbeddingRequest:
    """A request for one vector for each input, which is a text or token ids. It has not been validated."""

    inputs: Sequence[str | Sequence[int]]
    dimensions: int | None = None
    prompt_name: str | None = None  # one of the checkpoint's prompts, such as "query"
    truncate_prompt_tokens: int | None = None  # -1 is the model's length
    add_special_tokens: bool | None = None
    cache_salt: str = ""
    priority: int = 0
    model: str = ""  # as in `Request`


@dataclass(frozen=True)
class RerankRequest:
    """A request for the score of each document against a query. It has not been validated."""

    query: str
    documents: Sequence[str]
    top_n: int | None = None
    max_tokens_per_doc: int | None = None
    truncate_prompt_tokens: int | None = None  # of a whole pair; by default, and as -1, the model's length
    prompt_name: str | None = None
    cache_salt: str = ""
    priority: int = 0
    model: str = ""  # as in `Request`


def split_inputs(given: Any) -> list[str | Sequence[int]]:
    """Return the inputs in OpenAI's `input`, which is one text, one list of token ids, or a list of either."""
    if isinstance(given, str):
        return [given]
    if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        raise RequestError("invalid_request", "input must be a text, token ids, or a list of either", "input")
    items = list(given)
    return items if not items or isinstance(items[0], Sized) else [items]
