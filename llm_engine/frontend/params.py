"""Checks a user's sampling parameters and fills in their defaults, so that none can raise inside a step."""

import secrets
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from llm_engine.frontend import limits
from llm_engine.frontend.request import SamplingParams
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Sampling

GREEDY_BELOW = 1e-5  # dividing logits by less would overflow
# name: (default, lowest, highest)
REAL_PARAMS = {
    "temperature": (1.0, 0, 100),
    "top_p": (1.0, 0, 1),
    "min_p": (0.0, 0, 1),
    "repetition_penalty": (1.0, 0.01, 100),
    "presence_penalty": (0.0, -2, 2),
    "frequency_penalty": (0.0, -2, 2),
}


def resolve_sampling(params: SamplingParams, config: EngineConfig, prompt_tokens: int, grammar: str | None) -> Sampling:
    def given(name: str, default: float) -> Any:
        value = getattr(params, name)
        return config.sampling_defaults.get(name, default) if value is None else value

    reals: dict[str, Any] = {
        name: real(given(name, default), name, lowest, highest)
        for name, (default, lowest, highest) in REAL_PARAMS.items()
    }
    # A top_p of 0 keeps the likeliest token alone.
    if reals["temperature"] < GREEDY_BELOW or reals["top_p"] == 0:
        reals.update(temperature=0.0, top_p=1.0)
    top_k = int(given("top_k", 0)) if params.top_k is None else integer(params.top_k, "top_k", -1, 2**63 - 1)
    max_tokens = _max_tokens(params, config, prompt_tokens)
    min_tokens = integer(params.min_tokens, "min_tokens", 0, max_tokens)
    if grammar is not None and (params.ignore_eos or min_tokens):
        param = "ignore_eos" if params.ignore_eos else "min_tokens"
        message = f"{param} cannot be used with a structured output, which ends when it is complete"
        raise RequestError("invalid_request", message, param)
    limits.check_count(len(params.stop_token_ids), limits.MAX_STOP_TOKENS, "ids", "stop_token_ids")
    stop_token_ids = token_ids(params.stop_token_ids, config, "stop_token_ids")
    return Sampling(
        max_tokens=max_tokens,
        seed=_seed(params.seed),
        top_k=top_k if 0 < top_k < config.vocab_size else 0,
        logit_bias=_logit_bias(params, config),
        min_tokens=min_tokens,
        stop_token_ids=tuple(sorted({*stop_token_ids, *(() if params.ignore_eos else config.eos_token_ids)})),
        logprobs=_alternatives(params.logprobs, config, "logprobs"),
        prompt_logprobs=_alternatives(params.prompt_logprobs, config, "prompt_logprobs"),
        grammar=grammar,
        **reals,
    )


def stop_strings(params: SamplingParams) -> tuple[str, ...]:
    stops = [params.stop] if isinstance(params.stop, str) else params.stop
    limits.check_count(len(stops), limits.MAX_STOP_STRINGS, "strings", "stop")
    for stop in stops:
        if not isinstance(stop, str) or not stop:
            raise RequestError("invalid_request", "each stop must be a string of one character or more", "stop")
        limits.check_count(len(stop), limits.MAX_STOP_CHARS, "characters in one string", "stop")
    return tuple(stops)


def token_ids(ids: Sequence[int], config: EngineConfig, param: str) -> list[int]:
    if all(type(token_id) is int and 0 <= token_id < config.vocab_size for token_id in ids):
        return list(ids)
    return [integer(token_id, param, 0, config.vocab_size - 1, f"each token id in {param}") for token_id in ids]


def integer(value: Any, param: str, lowest: int, highest: int, subject: str | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        message = f"{subject or param} must be an integer from {lowest} to {highest}, not {value!r:.40}"
        raise RequestError("invalid_request", message, param)
    return int(value)


def real(value: Any, param: str, lowest: float, highest: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value < lowest or not value <= highest:
        message = f"{param} must be a number from {lowest} to {highest}, not {value!r:.40}"
        raise RequestError("invalid_request", message, param)
    return float(value)


def _max_tokens(params: SamplingParams, config: EngineConfig, prompt_tokens: int) -> int:
    limit = config.max_model_len
    room = limit - prompt_tokens
    asked = None if params.max_tokens is None else integer(params.max_tokens, "max_tokens", 0, 2**63 - 1)
    if room < 0 or (room == 0 and asked != 0):
        message = (
            f"prompt has {prompt_tokens:,} tokens but the limit is {limit:,}, the answer included; "
            "shorten it, or raise --max-model-len if the model allows"
        )
        raise RequestError("context_length_exceeded", message, "prompt")
    if asked is None:
        return min(room, int(config.sampling_defaults.get("max_tokens", room)))
    if asked > room:
        message = (
            f"prompt has {prompt_tokens:,} tokens and max_tokens is {asked:,}, but the limit for both is {limit:,}; "
            f"lower max_tokens to {room:,}, or raise --max-model-len if the model allows"
        )
        raise RequestError("context_length_exceeded", message, "max_tokens")
    return asked


def _seed(seed: int | None) -> int:
    if seed is None or seed == -1:
        return secrets.randbits(63)
    return integer(seed, "seed", -(2**63), 2**64 - 1) % 2**64


def _logit_bias(params: SamplingParams, config: EngineConfig) -> tuple[tuple[int, float], ...]:
    biases = params.logit_bias or {}
    limits.check_count(len(biases), limits.MAX_LOGIT_BIASES, "entries", "logit_bias")
    values = [real(bias, "logit_bias", -100, 100) for bias in biases.values()]
    return tuple(zip(token_ids(list(biases), config, "logit_bias"), values, strict=True))


def _alternatives(count: int | None, config: EngineConfig, param: str) -> int | None:
    return None if count is None else min(integer(count, param, 0, limits.MAX_LOGPROBS), config.vocab_size)
