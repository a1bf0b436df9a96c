"""The translation of gRPC messages into the request path's records. That path checks their values."""

import json
from typing import Any

from clusterctl_api.v1 import inference_pb2 as pb
from google.protobuf.message import Message

from llm_engine.spec.errors import RequestError
from llm_engine.text import limits
from llm_engine.text.messages import PART_SEPARATOR, attached_image
from llm_engine.text.request import (
    REQUEST_OPTIONS,
    Chat,
    EmbeddingRequest,
    Prompt,
    Request,
    RerankRequest,
    SamplingParams,
    StructuredOutputs,
)
from router.frontend.generation import AnswerSoFar


def read_request(request: pb.GenerateRequest) -> Request:
    """Translate a request, or refuse it if it has fields that this version does not know."""
    _refuse_unknown_fields(request)
    sampling = _set_fields(request.sampling)
    if "structured_outputs" in sampling:
        sampling["structured_outputs"] = _structured_outputs(request.sampling.structured_outputs)
    options = {name: value for name, value in _set_fields(request).items() if name in REQUEST_OPTIONS}
    return Request(read_prompt(request, "prompt"), SamplingParams(**sampling), **options)


def read_resume(request: pb.GenerateRequest, max_model_len: int) -> AnswerSoFar | None:
    """Return the part of the answer that the client has already, if it resumes a stream."""
    if not request.HasField("resume"):
        return None
    limits.check_count(len(request.resume.samples), limits.MAX_CHOICES, "samples to resume", "resume")
    limits.check_count(len(request.resume.finished), limits.MAX_CHOICES, "finished samples", "resume")
    for sample in request.resume.samples:  # Making millions of Python objects would hold up every thread.
        limits.check_count(len(sample.ids), max_model_len, "tokens of one sample", "resume")
    token_ids = [list(sample.ids) for sample in request.resume.samples]
    return AnswerSoFar(token_ids, sorted(set(request.resume.finished)), request.resume.weights_id)


def read_embedding_request(request: pb.EmbedRequest) -> EmbeddingRequest:
    """Translate a request for embeddings, whose fields have the names of the record's."""
    _refuse_unknown_fields(request)
    limits.check_count(len(request.inputs), limits.MAX_INPUTS, "inputs", "input")
    given = _set_fields(request)
    given["inputs"] = [read_prompt(each, "input") for each in request.inputs]
    return EmbeddingRequest(**given)


def read_rerank_request(request: pb.RerankRequest) -> RerankRequest:
    """Translate a request for reranking, whose fields have the names of the record's."""
    _refuse_unknown_fields(request)
    given = _set_fields(request)
    given.update(query=request.query, documents=list(request.documents))
    return RerankRequest(**given)


def read_prompt(request: Any, oneof: str) -> Prompt:
    """Return the text, the token ids or the chat that the request's `oneof` holds."""
    match request.WhichOneof(oneof):
        case "text":
            return request.text
        case "token_ids":
            return request.token_ids.ids
        case "chat":
            return _chat(request.chat)
    names = ", ".join(field.name for field in request.DESCRIPTOR.oneofs_by_name[oneof].fields)
    raise RequestError("invalid_request", f"the request has no {oneof}; set one of {names}", oneof)


def _refuse_unknown_fields(request: Message) -> None:
    size = request.ByteSize()
    request.DiscardUnknownFields()
    if request.ByteSize() != size:
        message = "the request has fields that this cluster does not know; leave them out, or upgrade the cluster"
        raise RequestError("invalid_request", message)


def _set_fields(message: Message) -> dict[str, Any]:
    """Return the fields that the client set, by name."""
    return {field.name: value for field, value in message.ListFields()}


def _structured_outputs(wanted: pb.StructuredOutputs) -> StructuredOutputs:
    given = _set_fields(wanted)
    if "choice" in given:
        given["choice"] = list(wanted.choice.options)
    return StructuredOutputs(json=given.pop("json_schema", None), **given)


def _chat(chat: pb.Chat) -> Chat:
    limits.check_count(len(chat.messages), limits.MAX_MESSAGES, "messages", "messages")
    limits.check_count(len(chat.tools), limits.MAX_TOOLS, "tools", "tools")
    _check_parts(chat)
    named = {"type": "function", "function": {"name": chat.tool_name}}
    given = _set_fields(chat)
    files: dict[str, bytes] = {}
    return Chat(
        messages=[_message(message, files, f"messages[{index}]") for index, message in enumerate(chat.messages)],
        files=files,
        tools=[_tool(tool) for tool in chat.tools],
        tool_choice=named if "tool_name" in given else given.get("tool_choice"),
        parallel_tool_calls=given.get("parallel_tool_calls", True),
        template_kwargs=_json_object(chat.template_kwargs_json, "template_kwargs_json") or {},
        add_generation_prompt=given.get("add_generation_prompt", not chat.continue_final_message),
        continue_final_message=chat.continue_final_message,
        reasoning_effort=given.get("reasoning_effort"),
    )


def _check_parts(chat: pb.Chat) -> None:
    """Refuse a chat with too many parts, because making millions of Python objects holds up every thread."""
    parts = sum(len(message.tool_calls) + len(message.parts) for message in chat.messages)
    if parts <= limits.MAX_JSON_PARTS:
        texts = [chat.template_kwargs_json, *(tool.parameters_json for tool in chat.tools)]
        texts += (call.arguments_json for message in chat.messages for call in message.tool_calls)
        parts += sum(map("".join(texts).count, ("[", "{", '":')))
    if parts > limits.MAX_JSON_PARTS:
        message = f"the chat has more than {limits.MAX_JSON_PARTS:,} parts, tool calls, brackets and keys; send less"
        raise RequestError("request_too_large", message, "chat")


def _message(message: pb.Message, files: dict[str, bytes], param: str) -> dict[str, Any]:
    calls = [
        {"id": call.id or None, "function": {"name": call.name, "arguments": call.arguments_json}}
        for call in message.tool_calls
    ]
    return _set_fields(message) | {"content": _content(message, files, param), "tool_calls": calls}


def _content(message: pb.Message, files: dict[str, bytes], param: str) -> str | list[dict[str, Any]]:
    """Return a message's text or, if it has images, its parts. Images that come as bytes are added to `files`."""
    if message.content and message.parts:
        raise RequestError("invalid_request", f"{param} has both content and parts; set one of them", param)
    parts = []
    for part in message.parts:
        match part.WhichOneof("part"):
            case "image":
                parts.append(attached_image(part.image, files))
            case "image_url":
                parts.append({"type": "image_url", "image_url": part.image_url})
            case _:
                parts.append({"type": "text", "text": part.text})
    if any(part["type"] != "text" for part in parts):
        return parts
    return message.content or PART_SEPARATOR.join(part["text"] for part in parts)


def _tool(tool: pb.Tool) -> dict[str, Any]:
    parameters = _json_object(tool.parameters_json, "parameters_json")
    function = {"name": tool.name, "description": tool.description or None, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": tool.strict}}


def _json_object(text: str, param: str) -> dict[str, Any] | None:
    if not text:
        return None
    try:
        value = json.loads(text)
    except RecursionError:
        raise limits.too_deep(param) from None
    except ValueError as error:
        raise RequestError("invalid_request", f"{param} is not JSON ({error})", param) from None
    if not isinstance(value, dict):
        raise RequestError("invalid_request", f"{param} must be a JSON object", param)
    return value
