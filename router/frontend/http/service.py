"""The bodies and answers of the routes that run no model: models, tokenizing and health."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, field

from llm_engine.spec.errors import RequestError
from llm_engine.text.messages import Message, Tool
from llm_engine.text.request import Chat
from router.frontend.http.body import Body


class Model(Struct):
    """A model under one of its served names, or a LoRA adapter, whose `parent` is its model."""

    id: str
    created: int
    max_model_len: int
    object: Literal["model"] = "model"
    owned_by: str = "clusterctl"
    parent: str | None = None
    input_modalities: Sequence[Literal["text", "image"]] = ("text",)
    max_images: int = 0  # in one request


class ModelList(Struct):
    """The served names of each model, followed by its adapters."""

    data: list[Model]
    object: Literal["list"] = "list"


class TokenizeRequest(Body, kw_only=True):
    """A request for the token ids of a prompt or of a conversation."""

    prompt: str | None = None
    messages: list[Message] | None = None
    tools: list[Tool] = field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def text_or_chat(self) -> str | Chat:
        if self.messages is None and self.prompt is not None:
            return self.prompt
        if self.messages is None or self.prompt is not None:
            raise RequestError("invalid_request", "send either prompt or messages", "prompt")
        return Chat(
            self.messages,
            self.tools,
            template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class Tokenized(Struct):
    """The token ids of a prompt."""

    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(Body, kw_only=True):
    """A request for the text of token ids."""

    tokens: list[int]


class Detokenized(Struct):
    """The text of token ids."""

    prompt: str


class Liveness(Struct):
    """The answer of a router that runs."""

    status: Literal["live"] = "live"


class Readiness(Struct):
    """Whether requests can be served, and what is degraded."""

    status: Literal["ready", "degraded", "not_ready"]
    degraded: list[str]
