"""The text processor turns a user's request into an engine request. The router and `LLM` validate here alone."""

from collections.abc import Sequence
from typing import NamedTuple

from llm_engine.frontend import limits, params, reasoning
from llm_engine.frontend.detokenizer import Detokenizer, ProcessedRequest
from llm_engine.frontend.grammar.build import build_grammar
from llm_engine.frontend.grammar.structure import chosen_structure
from llm_engine.frontend.messages import Message, Tool, convert, template_message, template_tool
from llm_engine.frontend.request import Chat, Prompt, Request
from llm_engine.frontend.template import ChatTemplate
from llm_engine.frontend.tokenizer import Tokenizer, prepare_tokenizer
from llm_engine.frontend.tool_formats import FORCED_FORMAT, TOOL_FORMATS, detect_tool_format
from llm_engine.frontend.tool_plan import plan_tools
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import RequestError, StartError
from llm_engine.spec.request import EngineRequest


class _Rendered(NamedTuple):
    """This is a chat as the template wrote it, with the template and the tools that were used."""

    text: str
    template: ChatTemplate
    tools: list[Tool]


class TextProcessor:
    """The processor validates, renders and tokenizes requests. It is thread-safe, and refuses with RequestError."""

    def __init__(self, config: EngineConfig, chat_template: str | None = None, tool_call_parser: str = "auto") -> None:
        if tool_call_parser not in ("auto", *TOOL_FORMATS):
            choices = ", ".join(("auto", *TOOL_FORMATS))
            raise StartError(f"there is no tool call parser {tool_call_parser!r}; choose one of {choices}")
        resolved = prepare_tokenizer(config)
        sources = resolved.chat_templates if chat_template is None else {"default": chat_template}
        self.tokenizer = Tokenizer(resolved.json)
        self._config = config
        self._tool_format = TOOL_FORMATS.get(tool_call_parser)
        self._most_converted = max(config.max_model_len, limits.MAX_CONVERTED_TOKENS)
        self._templates = {name: ChatTemplate(source, resolved.special_tokens) for name, source in sources.items()}

    @property
    def has_chat_template(self) -> bool:
        return "default" in self._templates

    def prepare(self, request: Request) -> ProcessedRequest:
        """Validate and tokenize a request. Its grammar is within the size limits, but has not been compiled."""
        n = params.sample_count(request.params, self._config)
        params.integer(request.priority, "priority", -limits.MAX_PRIORITY, limits.MAX_PRIORITY)
        limits.check_count(len(request.cache_salt), limits.MAX_LABEL_CHARS, "characters", "cache_salt")
        limits.check_unicode(request.cache_salt, "cache_salt")
        stops = params.stop_strings(request.params)
        structure = chosen_structure(request.params.structured_outputs)
        grammar = build_grammar(*structure) if structure else None
        prompt, tools, opened, markers = request.prompt, None, None, list[str]()
        if isinstance(prompt, Chat):
            rendered = self._render(prompt)
            token_ids = self._runnable_ids(rendered.text, bool(request.add_special_tokens), "messages")
            tool_format = self._tool_format or detect_tool_format(rendered.template.source)
            tools = plan_tools(prompt, rendered.tools, tool_format, structure, self.tokenizer)
            if tools:
                grammar = tools.grammar
                markers += tools.format.markers
            # Output that is ruled from its first token has no room for reasoning.
            ruled = structure is not None or (tools is not None and tools.format is FORCED_FORMAT)
            if not ruled and reasoning.CLOSE in rendered.template.source:
                opened = rendered.text.rstrip().endswith(reasoning.OPEN)
                markers += (reasoning.OPEN, reasoning.CLOSE)
        else:
            token_ids = self._runnable_ids(prompt, request.add_special_tokens is not False, "prompt")
        sampling = params.resolve_sampling(
            params.fitted(request, self._config, len(token_ids)), self._config, len(token_ids), grammar
        )
        hidden_ids = self.tokenizer.special_ids if request.params.skip_special_tokens else frozenset()
        if markers:
            hidden_ids = hidden_ids.difference(map(self.tokenizer.token_id, markers))
        engine_request = EngineRequest("", token_ids, sampling, n, request.cache_salt, request.priority)
        return ProcessedRequest(request, engine_request, stops, hidden_ids, opened, tools)

    def detokenizer(self, prepared: ProcessedRequest, index: int) -> Detokenizer:
        """Return a detokenizer for one sample, whose deltas will carry `index`."""
        return Detokenizer(self.tokenizer, prepared, index)

    def tokenize(self, prompt: Prompt, add_special_tokens: bool | None = None) -> list[int]:
        """Return the ids that a request with this prompt would run, whether or not they fit the model."""
        if isinstance(prompt, Chat):
            prompt, add_special_tokens = self._render(prompt).text, bool(add_special_tokens)
        token_ids = self._encode(prompt, add_special_tokens is not False, self._most_converted, "prompt")
        if token_ids is None:
            message = f"prompt has more tokens than the limit of {self._most_converted:,}; send it in parts"
            raise RequestError("invalid_request", message, "prompt")
        return token_ids

    def detokenize(self, token_ids: Sequence[int]) -> str:
        limits.check_count(len(token_ids), self._most_converted, "ids", "tokens")
        return self.tokenizer.decode(params.token_ids(token_ids, self._config, "tokens"))

    def _runnable_ids(self, prompt: str | Sequence[int], add_special_tokens: bool, param: str) -> list[int]:
        """Return a prompt's ids, or refuse it if it is empty or longer than the model's length."""
        limit = self._config.max_model_len
        token_ids = self._encode(prompt, add_special_tokens, limit, param)
        if token_ids is None:
            size = f"{len(prompt):,} {'characters' if isinstance(prompt, str) else 'tokens'}"
            remedy = "shorten it, or raise --max-model-len if the model allows"
            message = f"prompt has {size} but the limit is {limit:,} tokens; {remedy}"
            raise RequestError("context_length_exceeded", message, param)
        if not token_ids:
            raise RequestError("invalid_request", "the prompt is empty; send at least one token", param)
        return token_ids

    def _encode(
        self, prompt: str | Sequence[int], add_special_tokens: bool, limit: int, param: str
    ) -> list[int] | None:
        """Return a prompt's ids, or None if it is seen to be over `limit` before the work is done."""
        if not isinstance(prompt, str):
            return None if len(prompt) > limit else params.token_ids(prompt, self._config, param)
        limits.check_unicode(prompt, param)
        if self.tokenizer.surely_exceeds(prompt, limit):
            return None
        token_ids = self.tokenizer.encode(prompt, add_special_tokens)
        if (highest := max(token_ids, default=0)) >= self._config.vocab_size:
            token = self.tokenizer.token_text(highest)
            raise RequestError("invalid_request", f"the model has no embedding for the token {token!r}", param)
        return token_ids

    def _render(self, chat: Chat) -> _Rendered:
        """Validate a chat, and apply the chat template that suits it."""
        if not self.has_chat_template:
            message = (
                f"{self._config.model} has no chat template; send a plain prompt, or give one with --chat-template"
            )
            raise RequestError("invalid_request", message, "messages")
        limits.check_count(len(chat.messages), limits.MAX_MESSAGES, "messages", "messages")
        limits.check_count(len(chat.tools), limits.MAX_TOOLS, "tools", "tools")
        messages = convert(chat.messages, list[Message], "messages")
        tools = convert(chat.tools, list[Tool], "tools")
        if not messages:
            raise RequestError("invalid_request", "messages is empty; send at least one", "messages")
        uses_tools = tools or any(message.tool_calls or message.role == "tool" for message in messages)
        template = (uses_tools and self._templates.get("tool_use")) or self._templates["default"]
        if uses_tools and not template.reads("tools"):
            message = (
                "this model's chat template has no tools; leave them out, or give one that has with --chat-template"
            )
            raise RequestError("invalid_request", message, "tools" if tools else "messages")
        plain = [template_message(message, f"messages[{place}]") for place, message in enumerate(messages)]
        return _Rendered(template.render(chat, plain, [template_tool(tool) for tool in tools]), template, tools)
