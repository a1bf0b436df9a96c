"""A request as a user states it, whichever front it came through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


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
    """How to draw an answer and when to end it. None takes the checkpoint's generation config, if it has a value."""

    n: int = 1
    max_tokens: int | None = None  # None: up to the model's length
    min_tokens: int = 0
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 and -1 keep every token
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None  # None and -1 draw one
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives to give beside each token's own logprob
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputs | None = None


@dataclass(frozen=True)
class Chat:
    """Messages, tools and the tool choice have OpenAI's shapes: plain JSON, or the records of `messages.py`."""

    messages: Sequence[Any]
    tools: Sequence[Any] = ()
    tool_choice: Any = None  # "none", "auto", "required" or a named function; None is "auto"
    parallel_tool_calls: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None  # for a template that reads it


Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    params: SamplingParams = field(default_factory=SamplingParams)
    add_special_tokens: bool | None = None  # None: for text, but not for a chat, whose template writes its own
    cache_salt: str = ""
    priority: int = 0  # lower goes first
