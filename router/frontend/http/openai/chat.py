"""OpenAI's /v1/chat/completions: the request's body, the answer's records, and the writer that fills them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from llm_engine.spec.errors import RequestError
from llm_engine.text import result
from llm_engine.text.messages import Function, FunctionName, Message, NamedToolChoice, Tool, ToolChoice
from llm_engine.text.request import Chat, Request
from llm_engine.text.result import CompletionOutput
from router.frontend.http.body import MaxTokens, allowed_tools, json_type, required
from router.frontend.http.openai.choices import Answer, AnswerWriter, Choice, ChoicesBody, PromptLogprobs, finite

NumLogprobs: Any = json_type("logprobs")


class AllowedTools(Struct):
    """The tools that the model may call, and whether it must call one."""

    mode: Literal["auto", "required"]
    tools: list[NamedToolChoice]


class ChatToolChoice(Struct):
    """The one function to call, or the tools to choose from. It has the field that its type names."""

    type: Literal["function", "allowed_tools"]
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


class ChatRequest(ChoicesBody, kw_only=True):
    """A request to answer a conversation."""

    messages: list[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["none", "auto", "required"] | ChatToolChoice | None = None
    # These two are the legacy forms of the two above. With them, the answer has one `function_call` at most.
    functions: Sequence[Function] = ()
    function_call: Literal["none", "auto"] | FunctionName | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    # These do not change the answer.
    modalities: Sequence[Literal["text"]] = ()
    verbosity: str | None = None
    store: bool = False

    def requests(self) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("invalid_request", "top_logprobs needs logprobs to be true", "top_logprobs")
        chat = Chat(
            self.messages,
            *self._tools_and_choice(),
            self.parallel_tool_calls and not self.functions,
            self.chat_template_kwargs,
            self.add_generation_prompt,
            self.continue_final_message,
            self.reasoning_effort,
        )
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return self._requests([chat], max_tokens=max_tokens, logprobs=self.top_logprobs if self.logprobs else None)

    def _tools_and_choice(self) -> tuple[Sequence[Tool], ToolChoice | None]:
        choice, legacy = self.tool_choice, self.function_call
        if self.functions and self.tools:
            raise RequestError("invalid_request", "set tools or functions, not both", "functions")
        tools = self.tools or [Tool("function", function) for function in self.functions]
        if choice is None:
            return tools, NamedToolChoice("function", legacy) if isinstance(legacy, FunctionName) else legacy
        if isinstance(choice, str):
            return tools, choice
        if choice.type == "function":
            return tools, NamedToolChoice("function", required(choice.function, "tool_choice.function"))
        allowed = required(choice.allowed_tools, "tool_choice.allowed_tools")
        return allowed_tools(tools, (tool.function.name for tool in allowed.tools)), allowed.mode


class TopLogprob(Struct):
    """The logprob of one of the likeliest tokens at a position."""

    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    """The logprob of a token of the answer, with its alternatives."""

    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    """The logprobs of a chat choice's tokens."""

    content: list[TokenLogprob]
    refusal: None = None


class FunctionCall(Struct):
    """The function that the model calls, with its arguments as JSON text."""

    name: str | UnsetType
    arguments: str


class ToolCall(Struct):
    """A tool call. In a stream, only its first delta has the id, the type and the name."""

    function: FunctionCall
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    index: int | UnsetType = UNSET


class AssistantMessage(Struct):
    """The model's message or, in a stream, what one token adds to it."""

    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning: str | UnsetType | None = UNSET
    refusal: UnsetType | None = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET
    function_call: FunctionCall | UnsetType = UNSET  # in place of `tool_calls`, if the request had `functions`


class ChatChoice(Choice, kw_only=True):
    """One whole answer to the conversation."""

    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatChunkChoice(Choice, kw_only=True):
    """What one token adds to one answer."""

    delta: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatAnswer(Answer, kw_only=True):
    """The fields of a chat's answer, which describes its prompt once, beside the choices."""

    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class ChatCompletion(ChatAnswer, kw_only=True):
    """A whole chat completion."""

    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ChatChoice]


class ChatCompletionChunk(ChatAnswer, kw_only=True):
    """One event of a streamed chat completion."""

    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    choices: list[ChatChunkChoice]


class ChatWriter(AnswerWriter[ChatRequest]):
    """The writer of /v1/chat/completions."""

    id_prefix = "chatcmpl-"

    def _whole(self, choices: Sequence[CompletionOutput]) -> ChatCompletion:
        answer = ChatCompletion(**self._header, choices=[])
        for index, output in enumerate(choices):
            calls = [ToolCall(FunctionCall(c.name, c.arguments), c.id, "function") for c in output.tool_calls]
            content = output.text or (None if calls else "")
            message = AssistantMessage("assistant", content, output.reasoning or None, None, calls or UNSET)
            choice = ChatChoice(index=index, message=message, logprobs=self._logprobs(output))
            self._fill_choice(choice, output)
            if self._body.functions:
                _as_function_call(choice, message)
            answer.choices.append(choice)
        self._describe_prompt(answer)
        return answer

    def _event(self, delta: CompletionOutput | None, first: bool) -> ChatCompletionChunk:
        if delta is None:
            return ChatCompletionChunk(**self._header, choices=[])
        message = AssistantMessage("assistant" if first else UNSET, delta.text, delta.reasoning or UNSET)
        if delta.tool_calls:
            message.tool_calls = [_call_delta(piece) for piece in delta.tool_calls]
        if not delta.text and (delta.tool_calls or delta.reasoning):
            message.content = UNSET
        choice = ChatChunkChoice(index=delta.index, delta=message, logprobs=self._logprobs(delta))
        self._fill_choice(choice, delta)
        if self._body.functions:
            _as_function_call(choice, message)
        answer = ChatCompletionChunk(**self._header, choices=[choice])
        if not self._begun:
            self._describe_prompt(answer)
        return answer

    def _describe_prompt(self, answer: ChatAnswer) -> None:
        answer.prompt_logprobs, answer.prompt_token_ids = self._prompt_logprobs(0), self._prompt_token_ids(0)

    def _logprobs(self, output: CompletionOutput) -> ChatLogprobs | None:
        if not self._body.logprobs:
            return None
        content = []
        for token in output.tokens:
            top = [TopLogprob(*self._logprob_fields(token_id, logprob)) for token_id, logprob in token.top]
            content.append(TokenLogprob(*self._logprob_fields(token.id, token.logprob), top))
        return ChatLogprobs(content)

    def _logprob_fields(self, token_id: int, logprob: float | None) -> tuple[str, float, list[int]]:
        known, tokenizer = self._text_and_bytes, self._tokenizer
        if token_id not in known:
            known[token_id] = tokenizer.token_text(token_id), list(tokenizer.token_bytes(token_id))
        text, token_bytes = known[token_id]
        return text, finite(logprob), token_bytes

    @cached_property
    def _text_and_bytes(self) -> dict[int, tuple[str, list[int]]]:
        """The text and the bytes of each token so far. Its logprobs share them, which saves most of their memory."""
        return {}


def _as_function_call(choice: Choice, message: AssistantMessage) -> None:
    """Rewrite a choice's one tool call in the legacy form."""
    if calls := message.tool_calls:
        arguments = "".join(call.function.arguments for call in calls)
        message.function_call, message.tool_calls = FunctionCall(calls[0].function.name, arguments), UNSET
    if choice.finish_reason == "tool_calls":
        choice.finish_reason = "function_call"


def _call_delta(piece: result.ToolCall) -> ToolCall:
    function = FunctionCall(piece.name or UNSET, piece.arguments)
    return ToolCall(function, piece.id or UNSET, "function" if piece.id else UNSET, piece.index)
