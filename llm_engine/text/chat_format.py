"""A chat template, with what was found out at start about its tool calls and its reasoning."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from llm_engine.config import EngineConfig
from llm_engine.spec.errors import RequestError, StartError
from llm_engine.text import reasoning
from llm_engine.text.request import Chat
from llm_engine.text.template import ChatTemplate
from llm_engine.text.tokenizer import ResolvedTokenizer
from llm_engine.text.tools import history
from llm_engine.text.tools.history import PROBE_TOOL, probe_chat
from llm_engine.text.tools.json_formats import Harmony
from llm_engine.text.tools.registry import FORCED_FORMAT, GENERAL, GENERAL_FORMAT, TOOL_FORMATS, detect_tool_format
from llm_engine.text.tools.sections import JsonSection, Kimi
from llm_engine.text.turns import Messages, Rewrite, TurnFitter

TOOL_CALL_PARSERS = ("auto", *TOOL_FORMATS, GENERAL)
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
EMPTY_TOOL_FIELDS = {"description": "", "parameters": {"type": "object", "properties": {}}}


class ChatFormat:
    """How one template is used, which is decided by rendering a few small chats (probes) with it."""

    def __init__(self, template: ChatTemplate, tool_call_parser: str, is_token: Callable[[str], bool]) -> None:
        self._template = template
        self._takes_arguments_as_text = False
        if "value0" not in self._probe(probe_chat()):  # The probe's calls have the arguments value0, value1 and so on.
            self._takes_arguments_as_text = "value0" in self._probe(history.with_arguments_as_text(probe_chat()))
        # A template may ask more of the turns once it has tools to show.
        self._turns_with_tools = TurnFitter(self._probe)
        self._turns_without_tools = TurnFitter(partial(self._probe, function=None))
        hello = [{"role": "user", "content": "Hello."}]
        self._efforts = [
            each for each in EFFORTS if self._probe(hello, None, reasoning_effort=each, enable_thinking=True)
        ]

        rendered = self._probe(probe_chat())
        detected = detect_tool_format(rendered, template.source)
        # As in vLLM, `mistral` stands for both of Mistral's formats.
        name = detected if tool_call_parser == "auto" or detected == f"{tool_call_parser}_args" else tool_call_parser
        native = TOOL_FORMATS.get(name or "")
        # DeepSeek's templates show no tools. Its distilled models have such a template too, but not its tokens.
        needs_no_tools = isinstance(native, JsonSection) and is_token(native.opener)
        self._is_general = tool_call_parser == GENERAL or not (template.reads("tools") or needs_no_tools)
        self.tool_format = GENERAL_FORMAT if self._is_general else native
        is_harmony = isinstance(self.tool_format, Harmony)
        self.reasoning_format = reasoning.CHANNELS if is_harmony else reasoning.detect_format(template.source)

        self._writes_calls = "value0" in rendered
        self._rewrites: list[Rewrite] = []
        if isinstance(native, JsonSection):
            twice = self._probe([*probe_chat(), *probe_chat()[1:]])
            if twice.count(native.opener) == rendered.count(native.opener):  # R1's opens only the first turn's calls.
                self._writes_calls = False
            if isinstance(native, Kimi):
                counts_by_turn = twice.count(native.call_id("probe", 0)) > 1
                self._rewrites.append(partial(history.with_kimi_ids, counts_by_turn=counts_by_turn))
        if self._writes_calls and "value1" not in self._probe(probe_chat(["a" * 9, "b" * 9])):
            self._rewrites.append(history.with_one_call_per_turn)
        if rendered and not self._probe(probe_chat(["call_of_another_server"])):
            self._rewrites.append(history.with_short_ids)
        if rendered and not self._probe(probe_chat(content="Wait.", thinking="Hm.")):
            self._rewrites.append(history.with_reasoning_alone)
        needs_all_fields = rendered and not self._probe(probe_chat(), {"name": "probe"})
        self._tool_defaults = EMPTY_TOOL_FIELDS if needs_all_fields else {}

    @property
    def notes(self) -> list[str]:
        """What to tell the user at start if the template's own way of calling tools is not in use."""
        if self._is_general and not self._template.reads("tools"):
            return ["The chat template has no tools, so they are shown to the model in the general format."]
        if self.tool_format is None:
            return [
                "The chat template's tool call format is unknown, so `tool_choice: auto` is refused; "
                f"name it with --tool-call-parser, or choose `{GENERAL}`."
            ]
        return []

    def render(self, chat: Chat, messages: Messages, tools: list[dict[str, Any]]) -> str:
        """Return the prompt's text. `messages` and `tools` are those of `chat`, as templates expect them."""
        if self._is_general and (tools or any(each["role"] == "tool" or "tool_calls" in each for each in messages)):
            messages, tools = history.in_general_format(messages, tools), []
        elif not self._writes_calls:
            messages = history.with_calls_as_text(messages, self.tool_format or FORCED_FORMAT)
        if tools and self.tool_format and not self._template.reads("tools"):
            messages, tools = history.with_tools_described(messages, tools, self.tool_format), []
        turns = self._turns_with_tools if tools else self._turns_without_tools
        messages = turns.fit(messages, chat.continue_final_message)
        for rewrite in self._rewrites:
            messages = rewrite(messages)
        if self._tool_defaults:
            tools = [tool | {"function": self._tool_defaults | tool["function"]} for tool in tools]
        return self._apply_template(self._with_thinking_switch(self._with_effort(chat)), messages, tools)

    def _apply_template(self, chat: Chat, messages: Messages, tools: list[dict[str, Any]]) -> str:
        if self._takes_arguments_as_text:
            messages = history.with_arguments_as_text(messages)
        return self._template.render(chat, messages, tools)

    def _with_thinking_switch(self, chat: Chat) -> Chat:
        """Give `enable_thinking` to a template that calls it `thinking`, as DeepSeek's and Granite's do."""
        variables = chat.template_kwargs
        if "enable_thinking" not in variables or self._template.reads("enable_thinking"):
            return chat
        return replace(chat, template_kwargs={"thinking": variables["enable_thinking"], **variables})

    def _with_effort(self, chat: Chat) -> Chat:
        """Give the template the nearest reasoning effort that it takes. Of two as near, the higher wins."""
        variables = dict(chat.template_kwargs)
        effort = variables.get("reasoning_effort") if chat.reasoning_effort is None else chat.reasoning_effort
        if effort is None:
            return chat
        if effort == "none":
            variables.setdefault("enable_thinking", False)
        if effort in EFFORTS and self._efforts:
            asked = EFFORTS.index(effort)
            effort = min(reversed(self._efforts), key=lambda each: abs(EFFORTS.index(each) - asked))
        return replace(chat, template_kwargs=variables | {"reasoning_effort": effort})

    def _probe(self, messages: Messages, function: dict[str, Any] | None = PROBE_TOOL, **variables: Any) -> str:
        """Return the template's rendering, or "" if it refuses."""
        tools = [{"type": "function", "function": function}] if function else []
        try:
            return self._apply_template(Chat(messages, template_kwargs=variables), messages, tools)
        except RequestError:
            return ""


def load_chat_formats(
    resolved: ResolvedTokenizer, chat_template: str | None, tool_call_parser: str, placeholder: str = ""
) -> dict[str, ChatFormat]:
    """Return the formats for chats without and with tools, as "default" and "tool_use", or none without a template."""
    if tool_call_parser not in TOOL_CALL_PARSERS:
        choices = ", ".join(TOOL_CALL_PARSERS)
        raise StartError(f"there is no tool call parser {tool_call_parser!r}; choose one of {choices}")
    sources = resolved.chat_templates if chat_template is None else {"default": chat_template}

    def is_token(text: str) -> bool:
        return f'"content":"{text}"' in resolved.json  # among the added tokens

    formats = {
        name: ChatFormat(ChatTemplate(sources[name], resolved.special_tokens, placeholder), tool_call_parser, is_token)
        for name in sources.keys() & {"default", "tool_use"}
    }
    return {"tool_use": formats["default"]} | formats if "default" in formats else {}


def start_notes(formats: dict[str, ChatFormat], config: EngineConfig) -> list[str]:
    """Return what the user should be told at start about the formats that `load_chat_formats` gave."""
    return formats["tool_use"].notes if formats and not config.pooling else []
