"""Which tokens to warm or pin, given the start of prompts that are yet to come."""

from dataclasses import replace
from itertools import takewhile

from llm_engine.spec.errors import RequestError
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Chat, Prompt, Request, SamplingParams

# What follows a text can change its last tokens: a line end joins a full stop, a letter joins a word.
ENDINGS = ("\n\na", " b", "c")


def stable_prefix(text: TextProcessor, start: Prompt, cache_salt: str) -> list[int]:
    """Return the tokens that all prompts which begin with `start` share, with or without its trailing space."""
    requests = [Request(each, SamplingParams(max_tokens=0), cache_salt=cache_salt) for each in _continuations(start)]
    prompts = [text.prepare(request).engine_request.prompt_token_ids for request in requests]
    return [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, zip(*prompts, strict=False))]


def _continuations(start: Prompt) -> list[Prompt]:
    """Return prompts that go on from `start` in different ways."""
    if isinstance(start, str):
        return [start.rstrip() + ending for ending in ENDINGS]
    if not isinstance(start, Chat) or not start.messages:
        return [start]
    if not all(isinstance(message["content"], str) for message in start.messages):
        message = "a prefix with images cannot be pinned or warmed; give only the messages before the first image"
        raise RequestError("invalid_request", message, "prefix")
    *earlier, last = start.messages
    # Some templates write a system prompt only as a part of the user's message that follows it.
    question = [] if last.get("role") in ("user", "tool") else [{"role": "user", "content": "?"}]
    return [
        replace(start, messages=[*earlier, last | {"content": last["content"].rstrip() + ending}, *question])
        for ending in ENDINGS
    ]
