"""This module writes a reply as an OpenAI completion."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

from llm_engine.spec.sampling import Token
from llm_engine.text.result import CompletionOutput
from router.frontend.http.openai.answers import AnswerWriter, finite
from router.frontend.http.openai.requests import CompletionRequest
from router.frontend.http.openai.shapes import Completion, CompletionChoice, CompletionLogprobs

CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class CompletionWriter(AnswerWriter[CompletionRequest]):
    """This writer serves /v1/completions."""

    id_prefix = "cmpl-"

    def _whole(self, choices: Sequence[CompletionOutput]) -> Completion:
        written = [self._choice(index, choice, True) for index, choice in enumerate(choices)]
        return Completion(id=self._id, created=self._created, model=self._model, choices=written)

    def _event(self, delta: CompletionOutput | None, first: bool) -> Completion:
        written = [self._choice(delta.index, delta, first)] if delta else []
        return Completion(id=self._id, created=self._created, model=self._model, choices=written)

    @cached_property
    def _offsets(self) -> dict[int, int]:
        """This maps each choice to the place in its text where the next token begins."""
        return {}

    def _choice(self, index: int, part: CompletionOutput, first: bool) -> CompletionChoice:
        written = CompletionChoice(index=index, text=part.text)
        if self._body.logprobs is not None:
            written.logprobs = CompletionLogprobs([], [], [], [])
        if first:
            written.prompt_logprobs = self._prompt_logprobs(index)
            written.prompt_token_ids = self._prompt_token_ids(index)
            if self._body.echo:
                self._echo(written)
        if written.logprobs is not None:
            hidden_ids, offset = self._reply.prompt(index).hidden_ids, self._offsets.get(index, 0)
            for token in part.tokens:
                self._score(written.logprobs, token, offset)
                offset += 0 if token.id in hidden_ids else self._chars(token.id)
            self._offsets[index] = offset
        self._complete(written, part)
        return written

    def _echo(self, written: CompletionChoice) -> None:
        """Put the prompt before the choice's text, and its logprobs before the others."""
        prompt = self._reply.prompt(written.index)
        given = prompt.request.prompt
        text = given if isinstance(given, str) else self._tokenizer.decode(prompt.engine_request.prompt_token_ids)
        written.text = text + written.text
        if written.logprobs is None:
            return
        # Counted from the end, because a tokenizer may put a BOS or a space before the text.
        starts = [0, *accumulate(map(self._chars, prompt.engine_request.prompt_token_ids))]
        tokens = [Token(prompt.engine_request.prompt_token_ids[0]), *self._reply.prompt_logprobs(written.index)]
        for token, start in zip(tokens, starts, strict=False):
            self._score(written.logprobs, token, max(0, len(text) - starts[-1] + start))
        written.logprobs.token_logprobs[0] = written.logprobs.top_logprobs[0] = None
        self._offsets[written.index] = len(text)

    def _score(self, logprobs: CompletionLogprobs, token: Token, offset: int) -> None:
        name = self._tokenizer.token_text
        top: dict[str, float] = {}
        for token_id, logprob in (*token.top[: self._body.logprobs], (token.id, token.logprob)):
            top.setdefault(name(token_id), finite(logprob))
        logprobs.tokens.append(name(token.id))
        logprobs.token_logprobs.append(finite(token.logprob))
        logprobs.top_logprobs.append(top)
        logprobs.text_offset.append(offset)

    def _chars(self, token_id: int) -> int:
        """Count the characters that begin in the token."""
        return len(self._tokenizer.token_bytes(token_id).translate(None, CONTINUATION_BYTES))
