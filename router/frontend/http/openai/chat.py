"""This module writes a reply as an OpenAI chat completion."""

from collections.abc import Sequence
from functools import cached_property

from msgspec import UNSET

from llm_engine.text import result
from llm_engine.text.result import CompletionOutput
from router.frontend.http.openai.answers import AnswerWriter, finite
from router.frontend.http.openai.requests import ChatRequest
from router.frontend.http.openai.shapes import (
    AssistantMessage,
    ChatAnswer,
    ChatChoice,
    ChatChunkChoice,
    ChatCompletion,
    ChatCompletionChunk,
    ChatLogprobs,
    Choice,
    FunctionCall,
    TokenLogprob,
    ToolCall,
    TopLogprob,
)


class ChatWriter(AnswerWriter[ChatRequest]):
    """This writer serves /v1/chat/completions."""

    id_prefix = "chatcmpl-"

    def _whole(self, choices: Sequence[CompletionOutput]) -> ChatCompletion:
        answer = ChatCompletion(id=self._id, created=self._created, model=self._model, choices=[])
        for index, choice in enumerate(choices):
            calls = [
                ToolCall(FunctionCall(call.name, call.arguments), call.id, "function") for call in choice.tool_calls
            ]
            content = choice.text or (None if calls else "")
            message = AssistantMessage("assistant", content, choice.reasoning or None, None, calls or UNSET)
            answer.choices.append(ChatChoice(index=index, message=message, logprobs=self._logprobs(choice)))
            self._complete(answer.choices[-1], choice)
            if self._body.functions:
                _as_function_call(answer.choices[-1], message)
        self._describe_prompt(answer)
        return answer

    def _event(self, delta: CompletionOutput | None, first: bool) -> ChatCompletionChunk:
        answer = ChatCompletionChunk(id=self._id, created=self._created, model=self._model, choices=[])
        if delta is None:
            return answer
        message = AssistantMessage("assistant" if first else UNSET, delta.text, delta.reasoning or UNSET)
        if delta.tool_calls:
            message.tool_calls = [_call_delta(part) for part in delta.tool_calls]
        if not delta.text and (delta.tool_calls or delta.reasoning):
            message.content = UNSET
        answer.choices.append(ChatChunkChoice(index=delta.index, delta=message, logprobs=self._logprobs(delta)))
        self._complete(answer.choices[0], delta)
        if self._body.functions:
            _as_function_call(answer.choices[0], message)
        if not self._begun:
            self._describe_prompt(answer)
        return answer

    def _describe_prompt(self, answer: ChatAnswer) -> None:
        answer.prompt_logprobs, answer.prompt_token_ids = self._prompt_logprobs(0), self._prompt_token_ids(0)

    def _logprobs(self, part: CompletionOutput) -> ChatLogprobs | None:
        if not self._body.logprobs:
            return None
        content = []
        for token in part.tokens:
            top = [TopLogprob(*self._described(token_id, logprob)) for token_id, logprob in token.top]
            content.append(TokenLogprob(*self._described(token.id, token.logprob), top))
        return ChatLogprobs(content)

    def _described(self, token_id: int, logprob: float | None) -> tuple[str, float, list[int]]:
        if token_id not in self._spellings:
            self._spellings[token_id] = self._tokenizer.token_text(token_id), [*self._tokenizer.token_bytes(token_id)]
        text, spelled = self._spellings[token_id]
        return text, finite(logprob), spelled

    @cached_property
    def _spellings(self) -> dict[int, tuple[str, list[int]]]:
        """The text and the bytes of each token so far. Its logprobs share them, which saves most of their memory."""
        return {}


def _as_function_call(choice: Choice, message: AssistantMessage) -> None:
    """Rewrite a choice's one tool call in the legacy form."""
    if calls := message.tool_calls:
        arguments = "".join(call.function.arguments for call in calls)
        message.function_call, message.tool_calls = FunctionCall(calls[0].function.name, arguments), UNSET
    if choice.finish_reason == "tool_calls":
        choice.finish_reason = "function_call"


def _call_delta(part: result.ToolCall) -> ToolCall:
    function = FunctionCall(part.name or UNSET, part.arguments)
    return ToolCall(function, part.id or UNSET, "function" if part.id else UNSET, part.index)
