"""The checks and the defaults of a user's sampling parameters, so that none can raise in a step."""

import secrets
from collections.abc import Sequence
from dataclasses import fields, replace
from numbers import Integral, Real
from typing import Any

from llm_engine.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Sampling
from llm_engine.text import limits
from llm_engine.text.request import PARAMETERS, EmbeddingRequest, ParameterSpec, Request, RerankRequest, SamplingParams

GREEDY_BELOW = 1e-5  # dividing logits by less would overflow
_ENGINE_FIELDS = [field.name for field in fields(Sampling)]


def resolve_sampling(
    params: SamplingParams, config: EngineConfig, prompt_tokens: int, grammar: str | None, structured: bool = False
) -> Sampling:
    """Check every parameter against its declaration, and give `Sampling` those that it has a field for.

    A parameter needs a line here only if its value depends on the model or on another parameter.
    """
    values = {name: _value(parameter, params, config) for name, parameter in PARAMETERS.items()}
    # A top_p of 0 keeps the likeliest token alone.
    if values["temperature"] < GREEDY_BELOW or values["top_p"] == 0:
        values.update(temperature=0.0, top_p=1.0)
    if not 0 < values["top_k"] < config.vocab_size:
        values["top_k"] = 0
    values["max_tokens"] = _max_tokens(params, config, prompt_tokens)
    checked_int(params.min_tokens, "min_tokens", 0, values["max_tokens"])
    if structured and (params.ignore_eos or params.min_tokens):
        param = "ignore_eos" if params.ignore_eos else "min_tokens"
        message = f"{param} cannot be used with a structured output, which ends when it is complete"
        raise RequestError("invalid_request", message, param)
    if not (structured or params.min_tokens):
        values["min_tokens"] = min(_default_min_tokens(config, prompt_tokens), values["max_tokens"])
    for name in ("logprobs", "prompt_logprobs"):
        values[name] = values[name] and min(values[name], config.vocab_size)
    values.update(
        seed=secrets.randbits(63) if values["seed"] in (None, -1) else values["seed"] % 2**64,
        stop_token_ids=_stop_token_ids(params, config),
        logit_bias=_logit_bias(params, config),
        grammar=grammar,
        token_rules=config.token_rules,
    )
    return Sampling(**{name: values[name] for name in _ENGINE_FIELDS})


def with_fitted_max_tokens(request: Request, config: EngineConfig, prompt_tokens: int) -> SamplingParams:
    """Return the request's parameters, with `max_tokens` lowered to what the prompt leaves if the request allows it."""
    asked, room = request.params.max_tokens, config.max_model_len - prompt_tokens
    if request.fit_max_tokens and asked is not None and 0 < room < asked:
        return replace(request.params, max_tokens=room)
    return request.params


def check_priority_and_salt(request: Request | EmbeddingRequest | RerankRequest) -> None:
    checked_int(request.priority, "priority", -limits.MAX_PRIORITY, limits.MAX_PRIORITY)
    limits.check_count(len(request.cache_salt), limits.MAX_LABEL_CHARS, "characters", "cache_salt")
    limits.check_unicode(request.cache_salt, "cache_salt")


def sample_count(params: SamplingParams, config: EngineConfig) -> int:
    """Return the request's `n`, checked."""
    return _value(PARAMETERS["n"], params, config)


def thinking_budget(params: SamplingParams, config: EngineConfig) -> int | None:
    """Return the request's `thinking_token_budget`, checked, or None if it sets no limit."""
    budget = _value(PARAMETERS["thinking_token_budget"], params, config)
    return None if budget == -1 else budget


def _value(parameter: ParameterSpec, params: SamplingParams, config: EngineConfig) -> Any:
    """Return the request's value, or else the checkpoint's, or else the declared default. A number is checked."""
    name, bounds, value = parameter.name, parameter.range, getattr(params, parameter.name)
    if bounds is None:
        return value
    if value is None and parameter.default is None:
        value = config.sampling_defaults.get(name, bounds.default)
        if value is None:
            return None
        value = parameter.type(value)
    check = checked_int if parameter.type is int else checked_float
    return check(value, name, bounds.lowest, bounds.highest)


def stop_strings(params: SamplingParams, config: EngineConfig) -> tuple[str, ...]:
    """Return the request's stop strings, checked, and the checkpoint's unless it ignores ends or is structured."""
    stops = [params.stop] if isinstance(params.stop, str) else params.stop
    limits.check_count(len(stops), limits.MAX_STOP_STRINGS, "strings", "stop")
    for stop in stops:
        if not isinstance(stop, str) or not stop:
            raise RequestError("invalid_request", "each stop must be a string of one character or more", "stop")
        limits.check_count(len(stop), limits.MAX_STOP_CHARS, "characters in one string", "stop")
        limits.check_unicode(stop, "stop")
    return tuple(stops) if params.ignore_eos or params.structured_outputs else (*stops, *config.stop_strings)


def checked_token_ids(ids: Sequence[int], config: EngineConfig, param: str) -> list[int]:
    """Return `ids` as plain integers, or refuse them if one is outside the vocabulary."""
    if all(type(token_id) is int and 0 <= token_id < config.vocab_size for token_id in ids):
        return list(ids)
    return [checked_int(token_id, param, 0, config.vocab_size - 1, f"each token id in {param}") for token_id in ids]


def checked_int(value: Any, param: str, lowest: float, highest: float, subject: str | None = None) -> int:
    """Return `value` as a plain integer, or refuse it if it is none or is out of range."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        message = f"{subject or param} must be an integer from {lowest} to {highest}, not {value!r:.40}"
        raise RequestError("invalid_request", message, param)
    return int(value)


def checked_float(value: Any, param: str, lowest: float, highest: float) -> float:
    """Return `value` as a plain float, or refuse it if it is no number or is out of range."""
    if isinstance(value, bool) or not isinstance(value, Real) or value < lowest or not value <= highest:
        message = f"{param} must be a number from {lowest} to {highest}, not {value!r:.40}"
        raise RequestError("invalid_request", message, param)
    return float(value)


def _max_tokens(params: SamplingParams, config: EngineConfig, prompt_tokens: int) -> int:
    """Return the answer's length limit, or refuse a prompt and an answer that do not fit the model together."""
    asked, limit = params.max_tokens, config.max_model_len
    room = limit - prompt_tokens
    if room < 0 or (room == 0 and asked != 0):
        message = (
            f"prompt has {prompt_tokens:,} tokens but the limit is {limit:,}, the answer included; "
            "shorten it, or raise --max-model-len if the model allows"
        )
        raise RequestError("context_length_exceeded", message, "prompt")
    if asked is None:
        return min(room, int(max(config.sampling_defaults.get("max_tokens", room), params.min_tokens)))
    if asked > room:
        message = (
            f"prompt has {prompt_tokens:,} tokens and max_tokens is {asked:,}, but the limit for both is {limit:,}; "
            f"lower max_tokens to {room:,}, or raise --max-model-len if the model allows"
        )
        raise RequestError("context_length_exceeded", message, "max_tokens")
    return int(asked)


def _default_min_tokens(config: EngineConfig, prompt_tokens: int) -> int:
    defaults = config.sampling_defaults
    return int(max(defaults.get("min_tokens", 0), defaults.get("min_length", 0) - prompt_tokens))


def _stop_token_ids(params: SamplingParams, config: EngineConfig) -> tuple[int, ...]:
    """Return the request's stop tokens, with the model's end tokens unless it ignores them."""
    limits.check_count(len(params.stop_token_ids), limits.MAX_STOP_TOKENS, "ids", "stop_token_ids")
    own = checked_token_ids(params.stop_token_ids, config, "stop_token_ids")
    end_ids = () if params.ignore_eos else config.eos_token_ids
    return tuple(sorted({*own, *end_ids}))


def _logit_bias(params: SamplingParams, config: EngineConfig) -> tuple[tuple[int, float], ...]:
    biases = params.logit_bias or {}
    limits.check_count(len(biases), limits.MAX_LOGIT_BIASES, "entries", "logit_bias")
    values = [checked_float(bias, "logit_bias", -100, 100) for bias in biases.values()]
    return tuple(zip(checked_token_ids(list(biases), config, "logit_bias"), values, strict=True))
