"""Between the Python API's records and the gRPC messages, for both clients."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

from clusterctl_api.v1 import inference_pb2 as pb
from clusterctl_api.v1.admin_pb2 import CachePrefixRequest

from clusterctl.replies import Delta, Route, RouteEvent, TokenLogprob, ToolCall, Usage
from clusterctl.sampling_params import Messages, Prompt, SamplingParams, merge_params
from llm_engine.spec.errors import RequestError


@dataclass(frozen=True)
class ModelInfo:
    name: str
    max_model_len: int
    vocab_size: int
    dtype: str
    eos_token_ids: list[int]
    has_chat_template: bool


@contextmanager
def _well_formed(what: str) -> Iterator[None]:
    """Protobuf checks types and ranges as a message is built. What it refuses is a bad request like any other."""
    try:
        yield
    except KeyError as error:
        raise RequestError("invalid_request", f"{what}: the key {error} is missing", what) from None
    except (AttributeError, TypeError, ValueError) as error:
        raise RequestError("invalid_request", f"{what} has a wrong type or value: {error}", what) from None


def prompt_request(prompt: Prompt, params: SamplingParams | None, overrides: Mapping[str, Any]) -> pb.GenerateRequest:
    request = _request(merge_params(params, overrides, chat=False))
    with _well_formed("prompt"):
        if isinstance(prompt, str):
            request.text = prompt
        else:
            request.token_ids.CopyFrom(pb.TokenIds(ids=prompt))
    return request


def chat_request(messages: Messages, params: SamplingParams | None, overrides: Mapping[str, Any]) -> pb.GenerateRequest:
    params = merge_params(params, overrides, chat=True)
    request = _request(params)
    request.chat.CopyFrom(_chat(messages, params))
    return request


def tokenize_request(prompt: str | Messages) -> pb.TokenizeRequest:
    with _well_formed("prompt"):
        if isinstance(prompt, str):
            return pb.TokenizeRequest(text=prompt)
        return pb.TokenizeRequest(chat=_chat(prompt, SamplingParams()))


def detokenize_request(token_ids: Sequence[int]) -> pb.DetokenizeRequest:
    with _well_formed("token_ids"):
        return pb.DetokenizeRequest(token_ids=token_ids)


def prefix_request(prefix: str | Messages, params: SamplingParams) -> CachePrefixRequest:
    with _well_formed("cache_salt"):
        request = CachePrefixRequest(cache_salt=params.cache_salt)
    if isinstance(prefix, str):
        request.text = prefix
    else:
        request.chat.CopyFrom(_chat(prefix, params))
    return request


def _request(params: SamplingParams) -> pb.GenerateRequest:
    request = pb.GenerateRequest()
    for name, value in vars(params).items():
        with _well_formed(name):
            if value is None:
                continue
            if name in ("cache_salt", "priority"):
                setattr(request, name, value)
            elif name in pb.Sampling.DESCRIPTOR.fields_by_name:
                request.sampling.MergeFrom(pb.Sampling(**{name: value}))
            elif name == "json_schema":
                request.sampling.structured_output.json_schema = json.dumps(value)
            elif name == "choice":
                request.sampling.structured_output.choice.CopyFrom(pb.StructuredOutput.Choice(options=value))
            elif name in pb.StructuredOutput.DESCRIPTOR.fields_by_name and value is not False:
                setattr(request.sampling.structured_output, name, value)
    return request


def _chat(messages: Messages, params: SamplingParams) -> pb.Chat:
    if isinstance(messages, str | Mapping):
        raise RequestError("invalid_request", 'messages must be a list: [{"role": "user", "content": ...}]', "messages")
    with _well_formed("messages"):
        result = pb.Chat(messages=map(_message, messages))
    with _well_formed("tools"):
        result.tools.extend(_tool(tool["function"]) for tool in params.tools or ())
    with _well_formed("tool_choice"):
        if isinstance(params.tool_choice, str):
            result.tool_choice = params.tool_choice
        elif params.tool_choice is not None:
            result.tool_name = params.tool_choice["function"]["name"]
    with _well_formed("parallel_tool_calls"):
        if params.parallel_tool_calls is not None:
            result.parallel_tool_calls = params.parallel_tool_calls
    with _well_formed("chat_template_kwargs"):
        if params.chat_template_kwargs:
            result.template_kwargs_json = json.dumps(params.chat_template_kwargs)
    return result


def _message(message: Mapping[str, Any]) -> pb.Message:
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content)
    calls = [
        pb.ToolCall(id=call.get("id"), name=call["function"]["name"], arguments_json=call["function"]["arguments"])
        for call in message.get("tool_calls") or ()
    ]
    return pb.Message(
        role=message["role"],
        content=content,
        name=message.get("name"),
        reasoning=message.get("reasoning") or message.get("reasoning_content"),
        tool_calls=calls,
        tool_call_id=message.get("tool_call_id"),
    )


def _tool(function: Mapping[str, Any]) -> pb.Tool:
    parameters = json.dumps(function["parameters"]) if function.get("parameters") is not None else None
    return pb.Tool(name=function["name"], description=function.get("description"), parameters_json=parameters)


def read_delta(response: pb.GenerateResponse) -> Delta:
    usage = response.usage
    return Delta(
        index=response.index,
        text=response.text,
        reasoning=response.reasoning,
        tool_calls=[ToolCall(call.index, call.id, call.name, call.arguments_json) for call in response.tool_calls],
        token_ids=list(response.token_ids),
        logprobs=[_read_logprob(entry) for entry in response.logprobs],
        prompt_logprobs=[_read_logprob(entry) for entry in response.prompt_logprobs],
        finish_reason=response.finish_reason or None,
        route=_read_route(response.route) if response.HasField("route") else None,
        usage=Usage(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)
        if response.HasField("usage")
        else None,
        request_id=response.request_id,
    )


def _read_logprob(entry: pb.TokenLogprob) -> TokenLogprob:
    logprob = entry.logprob if entry.HasField("logprob") else None
    return TokenLogprob(entry.token_id, entry.text, logprob, [_read_logprob(other) for other in entry.top])


def _read_route(route: pb.Route) -> Route:
    values = {field.name: getattr(route, field.name) for field in fields(Route)}
    values["prefill_worker"] = route.prefill_worker or None
    values["decode_worker"] = route.decode_worker or None
    values["events"] = [RouteEvent(event.kind, event.worker, event.cause) for event in route.events]
    return Route(**values)


def read_model(model: pb.GetModelResponse) -> ModelInfo:
    eos_token_ids = list(model.eos_token_ids)
    return ModelInfo(
        model.name, model.max_model_len, model.vocab_size, model.dtype, eos_token_ids, model.has_chat_template
    )
