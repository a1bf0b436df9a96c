"""Turn the arguments of a call into a request, for the clients and `LLM` alike."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from clusterctl.sdk.images import with_attached_images
from llm_engine.spec.errors import RequestError
from llm_engine.text.request import (
    PARAMETERS,
    REQUEST_OPTIONS,
    Chat,
    EmbeddingRequest,
    Request,
    RerankRequest,
    SamplingParams,
    StructuredOutputs,
    split_inputs,
)

Prompt = str | Sequence[int]
"""A prompt is text, which is continued as it stands, or token ids."""

Messages = Sequence[Mapping[str, Any]]
"""Messages are a conversation in OpenAI's form: `[{"role": "user", "content": "Hello"}]`."""

CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "add_generation_prompt",
    "continue_final_message",
    "reasoning_effort",
)
_VLLM_REMEDIES = {
    "sampling_params": "it is another name for params, so give only one",
    "lora_request": "name the adapter as model",
    "prompt_token_ids": "give the list of ids as the prompt",
    "guided_decoding": "its counterpart here is structured_outputs",
    "chat_template": "give it to LLM or to the cluster",
}


def prompt_request(prompt: Prompt, params: SamplingParams | None, options: Mapping[str, Any]) -> Request:
    """Return the request of a `generate` call."""
    if isinstance(prompt, bytes | Mapping) or not hasattr(prompt, "__len__") or _holds_texts(prompt):
        raise RequestError("invalid_request", "a prompt is one text or one list of token ids", "prompt")
    return _request(prompt, params, _given(options))


def chat_request(messages: Messages, params: SamplingParams | None, options: Mapping[str, Any]) -> Request:
    """Return the request of a `chat` call."""
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise RequestError("invalid_request", 'messages must be a list: [{"role": "user", "content": ...}]', "messages")
    options = _given(options)
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    template_kwargs = options.pop("chat_template_kwargs", {})
    turns, files = with_attached_images(messages)
    chat = Chat(turns, template_kwargs=template_kwargs, files=files, **_take(options, CHAT_OPTIONS))
    return _request(chat, params, options)


def embedding_request(inputs: Prompt | Sequence[Prompt], options: Mapping[str, Any]) -> EmbeddingRequest:
    """Return the request of an `embed` call."""
    options = _given(options)
    _check_names(options, [field.name for field in fields(EmbeddingRequest) if field.name != "inputs"])
    return EmbeddingRequest(split_inputs(inputs), **options)


def rerank_request(query: str, documents: Iterable[str], options: Mapping[str, Any]) -> RerankRequest:
    """Return the request of a `rerank` call."""
    options = _given(options)
    _check_names(options, [field.name for field in fields(RerankRequest) if field.name not in ("query", "documents")])
    texts = [] if isinstance(documents, str | Mapping) or not isinstance(documents, Iterable) else list(documents)
    if not texts or not all(isinstance(each, str) for each in texts):
        raise RequestError("invalid_request", "documents must be a list of one or more texts", "documents")
    return RerankRequest(query, texts, **options)


def _holds_texts(prompt: Prompt) -> bool:
    return not isinstance(prompt, str) and any(isinstance(item, str) for item in prompt)


def _request(prompt: Prompt | Chat, params: SamplingParams | None, options: dict[str, Any]) -> Request:
    """Return a request whose sampling parameters are `params`, overridden by the rest of `options`."""
    own = _take(options, REQUEST_OPTIONS)
    params = params or options.pop("sampling_params", SamplingParams())
    if not isinstance(params, SamplingParams):
        raise TypeError(f"params must be a clusterctl.SamplingParams, not {type(params)}")
    _check_names(options, PARAMETERS)
    params = replace(params, **options)
    if isinstance(params.structured_outputs, Mapping):
        params = replace(params, structured_outputs=StructuredOutputs(**params.structured_outputs))
    if not isinstance(params.structured_outputs, StructuredOutputs | None):
        raise RequestError("invalid_request", "structured_outputs must be a StructuredOutputs", "structured_outputs")
    return Request(prompt, params, **own)


def _check_names(options: Mapping[str, Any], known: Collection[str]) -> None:
    for name in options:
        if name not in known:
            remedy = _VLLM_REMEDIES.get(name, "see the method's help")
            raise TypeError(f"this call takes no keyword {name!r}; {remedy}")


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keywords that are None. They count as left out, as a null does over HTTP."""
    return {name: value for name, value in options.items() if value is not None}


def _take(options: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Remove the named options, and return them."""
    return {name: options.pop(name) for name in names if name in options}
