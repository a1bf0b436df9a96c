"""Chat templates, rendered exactly as Transformers does, without importing it."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llm_engine.spec.errors import RequestError, StartError
from llm_engine.text.image_marks import MARK, UNNUMBERED_MARK, content_parts, image_mark, lost_image
from llm_engine.text.limits import check_depth
from llm_engine.text.request import Chat

RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")
END_MARK = "END_OF_THE_FINAL_MESSAGE"


class _GenerationTag(jinja2.ext.Extension):
    """The tag `{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Write JSON as it stands. Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _tojson
_ENVIRONMENT.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))


def read_chat_template(path: Path) -> str:
    """Return the text of a user's template file, or raise StartError if it is no chat template."""
    try:
        source = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartError(f"cannot read the chat template {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartError(f"the chat template {path} is not UTF-8; save it as UTF-8") from None
    if not ChatTemplate(source, {}).reads("messages"):
        raise StartError(f"the chat template {path} never reads `messages`; give a Jinja chat template in UTF-8")
    return source


class ChatTemplate:
    """One compiled Jinja chat template, which runs in a sandbox."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], placeholder: str = "") -> None:
        """`placeholder` is what the template writes for an image, if the model takes images."""
        self.source, self._special_tokens = source, special_tokens
        try:
            tree = _ENVIRONMENT.parse(source)
            self._variables = {name.name for name in tree.find_all(jinja2.nodes.Name) if name.ctx == "load"}
            self._template = _ENVIRONMENT.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            problem = f"the chat template is not valid Jinja (line {error.lineno}: {error.message})"
            raise StartError(f"{problem}; give another with --chat-template") from None
        self._marking = self._marking_copy(placeholder) if placeholder else None

    def reads(self, variable: str) -> bool:
        """Tell whether the template mentions a variable, such as `tools`."""
        return variable in self._variables

    def render(self, chat: Chat, messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> str:
        """Return the prompt's text. `messages` and `tools` are those of `chat`, as templates expect them."""
        check_depth(chat.template_kwargs, "chat_template_kwargs")
        for name in RESERVED_VARIABLES:
            if name in chat.template_kwargs:
                message = f"chat_template_kwargs may not set {name}"
                raise RequestError("invalid_request", message, "chat_template_kwargs")
        if not chat.continue_final_message:
            return self._render(chat, messages, tools)
        param = "continue_final_message"
        if chat.add_generation_prompt:
            raise RequestError("invalid_request", f"{param} needs add_generation_prompt to be false", param)
        # The space after the mark shows whether the template trims the ends of messages.
        final = {**messages[-1], "content": f"{messages[-1]['content']}{END_MARK} "}
        text, found, rest = self._render(chat, [*messages[:-1], final], tools).rpartition(END_MARK)
        if not found:
            raise RequestError("invalid_request", f"{param}: the chat template drops the final message", param)
        return text if rest.startswith(" ") else text.rstrip()

    def _marking_copy(self, placeholder: str) -> "ChatTemplate | None":
        """Return a copy that writes a mark for its placeholder, which a user may type too. None if it has no images."""
        tokens = {name: token.replace(placeholder, UNNUMBERED_MARK) for name, token in self._special_tokens.items()}
        copy = ChatTemplate(self.source.replace(placeholder, UNNUMBERED_MARK), tokens)
        return copy if copy._probe(content_parts(f"{image_mark(0)}Look.")).count(UNNUMBERED_MARK) == 1 else None

    @cached_property
    def _needs_parts(self) -> bool:
        """Tell whether the template shows a text only if it comes as a list of parts, as SmolVLM's does."""
        text = "probetext"
        return text not in self._probe(text) and text in self._probe(content_parts(text))

    def _probe(self, content: str | list[dict[str, Any]]) -> str:
        """Return the rendering of one message of the user's, or "" if the template refuses it."""
        try:
            return self._run(Chat(()), [{"role": "user", "content": content}], [])
        except RequestError:
            return ""

    def _render(self, chat: Chat, messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> str:
        """Return the text, with each image's mark where the template puts the image."""
        if self._marking and (marks := [mark[0] for each in messages for mark in MARK.finditer(each["content"])]):
            turns = [
                each | {"content": content_parts(each["content"])}
                if self._needs_parts or MARK.search(each["content"])
                else each
                for each in messages
            ]
            first, *others = self._marking._run(chat, turns, tools).split(UNNUMBERED_MARK)
            if len(others) != len(marks):
                raise lost_image()
            return first + "".join(mark + text for mark, text in zip(marks, others, strict=True))
        # A template that knows no images is given their marks as a part of the text.
        if self._needs_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        return self._run(chat, messages, tools)

    def _run(self, chat: Chat, messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> str:
        variables = {"documents": None, **self._special_tokens, **chat.template_kwargs}
        variables.update(messages=messages, tools=tools or None, add_generation_prompt=chat.add_generation_prompt)
        try:
            return self._template.render(variables)
        except Exception as error:  # a template is a program, and fails as one does
            message = f"the chat template refused these messages: {str(error)[:500]}"
            raise RequestError("invalid_request", message, "messages") from None
