"""A frontend may hold all of a response's logprobs at once, so this module limits their number."""

from collections.abc import Sequence
from dataclasses import replace

from llm_engine.spec.errors import RequestError
from llm_engine.text import limits
from llm_engine.text.detokenizer import ProcessedRequest

MAX_RESPONSE_LOGPROBS = 2**22  # of prompt tokens, output tokens and their alternatives, over all choices


def limit_logprobs(prompts: Sequence[ProcessedRequest]) -> list[ProcessedRequest]:
    """Refuse a call whose prompts ask for too many logprobs. If it sets no `max_tokens`, lower that to fit."""
    first = prompts[0].engine_request
    prompt_logprobs = 0
    if first.sampling.prompt_logprobs is not None:
        prompt_tokens = sum(len(prompt.engine_request.prompt_token_ids) for prompt in prompts)
        prompt_logprobs = prompt_tokens * first.n * (first.sampling.prompt_logprobs + 1)
        limits.check_count(prompt_logprobs, MAX_RESPONSE_LOGPROBS, "logprobs over all its choices", "prompt")
    if first.sampling.logprobs is None:
        return list(prompts)
    logprobs_per_position = len(prompts) * first.n * (first.sampling.logprobs + 1)
    max_tokens = (MAX_RESPONSE_LOGPROBS - prompt_logprobs) // logprobs_per_position
    return [_limit_output(prompt, max_tokens) for prompt in prompts]


def _limit_output(prompt: ProcessedRequest, max_tokens: int) -> ProcessedRequest:
    sampling = prompt.engine_request.sampling
    if sampling.max_tokens <= max_tokens:
        return prompt
    if prompt.request.params.max_tokens is not None or max_tokens < max(1, sampling.min_tokens):
        message = (
            f"the response could hold over {MAX_RESPONSE_LOGPROBS:,} logprobs, which is the limit; "
            f"lower max_tokens to {max_tokens:,}, or ask for fewer choices or alternatives"
        )
        raise RequestError("invalid_request", message, "max_tokens")
    lowered = replace(prompt.engine_request, sampling=replace(sampling, max_tokens=max_tokens))
    return replace(prompt, engine_request=lowered)
