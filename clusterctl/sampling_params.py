"""What a Python caller asks for, besides the prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llm_engine.spec.errors import RequestError

Prompt = str | Sequence[int]
"""Text, which is continued as it stands, or token ids."""

Messages = Sequence[Mapping[str, Any]]
"""A conversation in OpenAI's form: `[{"role": "user", "content": "Hello"}]`."""

STRUCTURE_FIELDS = ("json_object", "json_schema", "regex", "choice", "grammar")
CHAT_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Everything about a request but its prompt. None takes the checkpoint's default, and else the neutral value."""

    max_tokens: int | None = None
    """None: as many as fit the model's length. 0 only scores the prompt."""
    n: int | None = None
    """The number of samples, which share one computation of the prompt."""
    seed: int | None = None
    temperature: float | None = None
    """0 is greedy."""
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    """Strings that end a sample. Its text leaves them out."""
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool | None = None
    logprobs: int | None = None
    """If set, each output token comes with its logprob and with this many alternatives."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""

    json_object: bool | None = None
    """The output is a JSON object. At most one of this and the next four fields may be set."""
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In the Lark dialect of llguidance."""

    tools: Sequence[Mapping[str, Any]] | None = None
    """In OpenAI's form. This and the next three fields are for chats only."""
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None

    cache_salt: str = ""
    """Requests share cached prefixes only if their salts are equal."""
    priority: int = 0
    """In a cluster's queue, lower goes first."""


def merge_params(params: SamplingParams | None, overrides: Mapping[str, Any], chat: bool) -> SamplingParams:
    """Applies a call's keyword arguments, and refuses fields that cannot go together."""
    merged = replace(params or SamplingParams(), **overrides)
    structures = [name for name in STRUCTURE_FIELDS if getattr(merged, name) not in (None, False)]
    if len(structures) > 1:
        raise RequestError("invalid_request", f"{' and '.join(structures)} cannot be combined; set one", structures[1])
    if isinstance(merged.choice, str):
        raise RequestError("invalid_request", "choice must be a list of strings, not one string", "choice")
    for name in CHAT_FIELDS:
        if not chat and getattr(merged, name) is not None:
            raise RequestError("invalid_request", f"{name} applies to chats only; send messages with chat()", name)
    return replace(merged, stop=[merged.stop]) if isinstance(merged.stop, str) else merged
