"""The detokenizer turns a sample's tokens into text, and finds its reasoning, its stop string and its tool calls."""

import codecs
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import msgspec

from llm_engine.spec.images import ImageFiles
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import FinishReason, Token
from llm_engine.text.grammar.build import ANSWER
from llm_engine.text.reasoning import Reasoning
from llm_engine.text.request import Request
from llm_engine.text.result import CompletionOutput, FinishedJson
from llm_engine.text.scanners import StringScanner
from llm_engine.text.tokenizer import Tokenizer
from llm_engine.text.tools.parser import ToolCallParser
from llm_engine.text.tools.plan import ToolPlan

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(frozen=True)
class ProcessedRequest:
    """A valid request: what the engine needs to run it, and what a detokenizer needs to read its tokens."""

    request: Request
    engine_request: EngineRequest
    stops: tuple[str, ...]
    hidden_ids: frozenset[int]  # tokens that add no text
    reasoning: Reasoning | None
    tools: ToolPlan | None
    stop_markers: tuple[str, ...] = ()  # special tokens that add text only for the stop strings that hold them
    image_files: ImageFiles = field(default_factory=dict, repr=False)

    def with_grammar(self, grammar: str) -> Self:
        sampling = replace(self.engine_request.sampling, grammar=grammar)
        return replace(self, engine_request=replace(self.engine_request, sampling=sampling))


class Detokenizer:
    """The incremental decoder of one sample, which gives one delta for each token."""

    def __init__(self, tokenizer: Tokenizer, prepared: ProcessedRequest, index: int) -> None:
        self._tokenizer, self._prepared, self._index = tokenizer, prepared, index
        self._params, self._sampling = prepared.request.params, prepared.engine_request.sampling
        self._utf8 = Utf8Decoder("replace")
        self._stops = StringScanner(prepared.stops) if prepared.stops else None
        self._reasoning = prepared.reasoning.parser() if prepared.reasoning else None
        self._tools = ToolCallParser(prepared.tools, self._reasoning) if prepared.tools else None
        structured = self._params.structured_outputs
        has_schema = structured is not None and structured.json is not None
        strict = prepared.tools.strict if prepared.tools else frozenset()
        self._json = _JsonCollector(has_schema, strict) if has_schema or strict else None
        self._tokens_read = 0
        self._tokens_classified = 0  # those that are known to be reasoning or answer

    def decode(self, token: Token | None, finish_reason: FinishReason | None) -> CompletionOutput:
        """Return the delta that a token adds.

        If the delta has a finish reason and the token had none, a stop string matched, and the caller must stop the
        sample.
        """
        delta = CompletionOutput(self._index, [] if token is None else [token], finish_reason=finish_reason)
        token_bytes = b""
        if token is not None:
            self._tokens_read += 1
            is_stop_token = finish_reason == "stop" and token.id in self._sampling.stop_token_ids
            if is_stop_token and token.id in self._params.stop_token_ids:
                delta.stop_reason = token.id
            is_hidden = token.id in self._prepared.hidden_ids and not (self._tools and self._tools.reader.in_call)
            if not is_hidden and (not is_stop_token or self._params.include_stop_str_in_output):
                token_bytes = self._tokenizer.token_bytes(token.id)
        delta.text = self._utf8.decode(token_bytes, finish_reason is not None)
        if self._reasoning:
            last, cut = finish_reason is not None, finish_reason == "length"
            delta.reasoning, delta.text = self._reasoning.parse(delta.text, last, cut)
            self._count_reasoning(delta)
        if self._stops and self._tokens_read > self._sampling.min_tokens:
            self._cut_at_stop(self._stops, delta)
        for marker in self._prepared.stop_markers:
            delta.reasoning, delta.text = delta.reasoning.replace(marker, ""), delta.text.replace(marker, "")
        if isinstance(delta.stop_reason, str) and self._params.include_stop_str_in_output:
            delta.text += delta.stop_reason
        if self._tools:
            last, cut = delta.finish_reason is not None, delta.finish_reason == "length"
            delta.text, delta.tool_calls = self._tools.parse(delta.text, last, cut)
            delta.call_is_cut = last and self._tools.call_is_cut
            if delta.finish_reason == "stop" and self._tools.reader.num_calls and not delta.call_is_cut:
                delta.finish_reason = "tool_calls"
        if self._json:
            delta.unchecked = tuple(self._json.add(delta))
        return delta

    def _count_reasoning(self, delta: CompletionOutput) -> None:
        """Count a token that gives no text, such as a marker, with the next one that does."""
        if delta.reasoning:
            delta.reasoning_tokens = self._tokens_read - self._tokens_classified
        if delta.reasoning or delta.text:
            self._tokens_classified = self._tokens_read

    def _cut_at_stop(self, stops: StringScanner, delta: CompletionOutput) -> None:
        delta.text, stop, _ = stops.scan(delta.text)
        if stop:
            delta.finish_reason, delta.stop_reason = "stop", stop
        elif delta.finish_reason:
            delta.text += stops.flush()


class _JsonCollector:
    """Collects the JSON that must be checked: an answer with a schema, and calls of `strict` tools."""

    def __init__(self, has_schema: bool, strict: Collection[str]) -> None:
        self._strict = strict
        self._answer: list[str] | None = [] if has_schema else None
        self._tool: str | None = None  # the strict tool whose call is unfinished
        self._arguments = ""

    def add(self, delta: CompletionOutput) -> Iterator[FinishedJson]:
        """Yield what a delta finishes. A client may run a call once its arguments close, so that finishes it."""
        for piece in delta.tool_calls:
            if piece.id:
                yield from self._end_call()
                self._answer = None
                self._tool = piece.name if piece.name in self._strict else None
            if self._tool is not None:
                self._arguments += piece.arguments
                if "}" in piece.arguments and _is_json(self._arguments):
                    yield from self._end_call()
        if delta.finish_reason and not delta.call_is_cut:
            yield from self._end_call()
        if self._answer is not None:
            self._answer.append(delta.text)
            if delta.finish_reason == "stop":
                yield FinishedJson(ANSWER, "".join(self._answer), may_be_cut=delta.stop_reason is not None)

    def _end_call(self) -> Iterator[FinishedJson]:
        if self._tool is not None:
            yield FinishedJson(self._tool, self._arguments)
        self._tool, self._arguments = None, ""


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
