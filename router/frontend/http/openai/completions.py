"""OpenAI's /v1/completions: the request's body, the answer's records, and the writer that fills them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Literal, cast

from msgspec import UNSET, Struct, UnsetType

from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Token
from llm_engine.text import limits
from llm_engine.text.request import Prompt, Request
from llm_engine.text.result import CompletionOutput
from router.frontend.http.body import MaxTokens
from router.frontend.http.openai.choices import Answer, AnswerWriter, Choice, ChoicesBody, PromptLogprobs, finite

CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class CompletionRequest(ChoicesBody, kw_only=True):
    """A request to continue one or more prompts, each a text or a list of token ids."""

    prompt: str | list[int | str | list[int]]
    max_tokens: MaxTokens = 16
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


class CompletionLogprobs(Struct):
    """The logprobs of a choice. Each list has one entry for each token."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice, kw_only=True):
    """One sample of one prompt or, in a stream, what one token adds to it."""

    text: str
    logprobs: CompletionLogprobs | None = None
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class Completion(Answer, kw_only=True):
    """A whole completion, or one event of its stream."""

    object: Literal["text_completion"] = "text_completion"
    choices: list[CompletionChoice]


class CompletionWriter(AnswerWriter[CompletionRequest]):
    """The writer of /v1/completions."""

    id_prefix = "cmpl-"

    def _whole(self, choices: Sequence[CompletionOutput]) -> Completion:
        return Completion(**self._header, choices=[self._choice(output, first=True) for output in choices])

    def _event(self, delta: CompletionOutput | None, first: bool) -> Completion:
        return Completion(**self._header, choices=[self._choice(delta, first)] if delta else [])

    @cached_property
    def _offsets(self) -> dict[int, int]:
        """For each choice, the offset in its text at which the next token begins."""
        return {}

    def _choice(self, output: CompletionOutput, first: bool) -> CompletionChoice:
        index = output.index
        choice = CompletionChoice(index=index, text=output.text)
        if self._body.logprobs is not None:
            choice.logprobs = CompletionLogprobs([], [], [], [])
        if first:
            choice.prompt_logprobs = self._prompt_logprobs(index)
            choice.prompt_token_ids = self._prompt_token_ids(index)
            if self._body.echo:
                self._echo(choice)
        if choice.logprobs is not None:
            hidden_ids, offset = self._reply.prompt(index).hidden_ids, self._offsets.get(index, 0)
            for token in output.tokens:
                self._add_logprob(choice.logprobs, token, offset)
                offset += 0 if token.id in hidden_ids else self._num_chars(token.id)
            self._offsets[index] = offset
        self._fill_choice(choice, output)
        return choice

    def _echo(self, choice: CompletionChoice) -> None:
        """Put the prompt before the choice's text, and its logprobs before the others."""
        prompt = self._reply.prompt(choice.index)
        given = prompt.request.prompt
        text = given if isinstance(given, str) else self._tokenizer.decode(prompt.engine_request.prompt_token_ids)
        choice.text = text + choice.text
        if choice.logprobs is None:
            return
        # Counted from the end, because a tokenizer may put a BOS or a space before the text.
        starts = [0, *accumulate(map(self._num_chars, prompt.engine_request.prompt_token_ids))]
        tokens = [Token(prompt.engine_request.prompt_token_ids[0]), *self._reply.prompt_logprobs(choice.index)]
        for token, start in zip(tokens, starts, strict=False):
            self._add_logprob(choice.logprobs, token, max(0, len(text) - starts[-1] + start))
        choice.logprobs.token_logprobs[0] = choice.logprobs.top_logprobs[0] = None
        self._offsets[choice.index] = len(text)

    def _add_logprob(self, logprobs: CompletionLogprobs, token: Token, offset: int) -> None:
        token_text = self._tokenizer.token_text
        top: dict[str, float] = {}
        for token_id, logprob in (*token.top[: self._body.logprobs], (token.id, token.logprob)):
            top.setdefault(token_text(token_id), finite(logprob))
        logprobs.tokens.append(token_text(token.id))
        logprobs.token_logprobs.append(finite(token.logprob))
        logprobs.top_logprobs.append(top)
        logprobs.text_offset.append(offset)

    def _num_chars(self, token_id: int) -> int:
        """Count the characters that begin in the token."""
        return len(self._tokenizer.token_bytes(token_id).translate(None, CONTINUATION_BYTES))
