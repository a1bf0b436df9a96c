"""Translate between the Python API's records and the gRPC messages."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from numbers import Integral
from typing import Any, TypeVar, cast

from clusterctl_api.v1 import inference_pb2 as pb
from clusterctl_api.v1.admin_pb2 import CachePrefixRequest

from clusterctl.sdk.replies import (
    Delta,
    Embeddings,
    ModelInfo,
    RankedDocument,
    Ranking,
    Route,
    RouteEvent,
    TokenLogprob,
    ToolCall,
    Usage,
)
from clusterctl.sdk.requests import Messages, chat_request
from llm_engine.spec.errors import RequestError
from llm_engine.text.limits import check_unicode
from llm_engine.text.messages import ContentPart, Message, NamedToolChoice, Tool, ToolChoice, convert, read_messages
from llm_engine.text.prediction import prediction_text
from llm_engine.text.request import (
    REQUEST_OPTIONS,
    Chat,
    EmbeddingRequest,
    Prompt,
    Request,
    RerankRequest,
    StructuredOutputs,
)
from llm_engine.text.surrogates import replace_lone_surrogates

T = TypeVar("T")


@contextmanager
def _well_formed(param: str) -> Iterator[None]:
    """Turn what protobuf refuses as a message is built, a wrong type or range, into a bad request."""
    try:
        yield
    except UnicodeEncodeError:
        raise RequestError("invalid_request", f"{param} is not valid Unicode; check its encoding", param) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError("invalid_request", f"{param} has a wrong type or value: {error}", param) from None


def generate_request(request: Request) -> pb.GenerateRequest:
    """Encode a request. Each field of `SamplingParams` goes to the proto field of the same name."""
    sampling = vars(request.params) | {"structured_outputs": _structured_outputs(request.params.structured_outputs)}
    if isinstance(request.params.stop, str):
        sampling["stop"] = [request.params.stop]
    # The proto's seed is signed, and the router takes a seed modulo 2**64. Only -1 has another meaning.
    if isinstance(request.params.seed, Integral) and 2**63 <= int(request.params.seed) < 2**64 - 1:
        sampling["seed"] = int(request.params.seed) - 2**64
    prompt, encoded = _prompt(request.prompt), build(pb.Sampling, **sampling)
    options = {name: getattr(request, name) for name in REQUEST_OPTIONS}
    options["prediction"] = prediction_text(request.prediction)
    return build(pb.GenerateRequest, **prompt, sampling=encoded, **options)


def embed_request(request: EmbeddingRequest) -> pb.EmbedRequest:
    """Encode a request for embeddings, each field under its own name."""
    inputs = [pb.EmbedRequest.Input(**_prompt(each)) for each in request.inputs]
    return build(pb.EmbedRequest, **vars(request) | {"inputs": inputs})


def rerank_request(request: RerankRequest) -> pb.RerankRequest:
    return build(pb.RerankRequest, **vars(request))


def prefix_request(request: Request) -> CachePrefixRequest:
    return build(CachePrefixRequest, **_prompt(request.prompt), cache_salt=request.cache_salt, model=request.model)


def tokenize_request(prompt: str | Messages, model: str) -> pb.TokenizeRequest:
    given = prompt if isinstance(prompt, str) else chat_request(prompt, None, {}).prompt
    return build(pb.TokenizeRequest, **_prompt(given), model=model)


def detokenize_request(token_ids: Sequence[int], model: str) -> pb.DetokenizeRequest:
    return build(pb.DetokenizeRequest, token_ids=token_ids, model=model)


def build(kind: type[Any], **values: Any) -> Any:
    """Make a message one field at a time, so that an error can name its field."""
    message = kind()
    for name, value in values.items():
        with _well_formed(name):
            message.MergeFrom(kind(**{name: value}))
    return message


def _prompt(prompt: Prompt) -> dict[str, Any]:
    """Return the field of a request's `oneof` that holds this kind of prompt."""
    if isinstance(prompt, str):
        check_unicode(prompt, "prompt")
        return {"text": prompt}
    with _well_formed("messages" if isinstance(prompt, Chat) else "prompt"):
        return {"chat": _chat(prompt)} if isinstance(prompt, Chat) else {"token_ids": pb.TokenIds(ids=prompt)}


def _structured_outputs(wanted: StructuredOutputs | None) -> pb.StructuredOutputs | None:
    if wanted is None:
        return None
    with _well_formed("structured_outputs"):
        kinds: dict[str, Any] = {
            "json_schema": _json_text(wanted.json),
            "json_object": wanted.json_object or None,
            "regex": wanted.regex,
            "choice": None if wanted.choice is None else {"options": convert(wanted.choice, list[str], "choice")},
            "grammar": wanted.grammar,
        }
        if sum(value is not None for value in kinds.values()) != 1:
            raise ValueError("set exactly one of its fields")
        return pb.StructuredOutputs(**kinds)


def _chat(chat: Chat) -> pb.Chat:
    choice = convert(chat.tool_choice, ToolChoice | None, "tool_choice")
    return pb.Chat(
        messages=[_message(message, chat.files) for message in read_messages(chat, takes_images=True)],
        tools=[_tool(tool) for tool in convert(chat.tools, list[Tool], "tools")],
        tool_choice=choice if isinstance(choice, str) else None,
        tool_name=choice.function.name if isinstance(choice, NamedToolChoice) else None,
        parallel_tool_calls=chat.parallel_tool_calls,
        template_kwargs_json=_json_text(chat.template_kwargs or None),
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        reasoning_effort=chat.reasoning_effort,
    )


def _message(message: Message, files: Mapping[str, bytes]) -> pb.Message:
    if message.content is None and message.role != "assistant":
        raise ValueError(f"a {message.role} message needs content")
    return pb.Message(
        role=message.role,
        content="" if message.has_images else replace_lone_surrogates(message.text),
        parts=[_part(part, files) for part in message.parts] if message.has_images else [],
        name=message.name,
        reasoning=replace_lone_surrogates(message.reasoning or message.reasoning_content or ""),
        tool_calls=[
            pb.ToolCall(id=call.id, name=call.function.name, arguments_json=_json_text(call.function.arguments))
            for call in message.tool_calls or ()
        ],
        tool_call_id=message.tool_call_id,
    )


def _part(part: ContentPart, files: Mapping[str, bytes]) -> pb.ContentPart:
    if not part.is_image:
        return pb.ContentPart(text=replace_lone_surrogates(part.shown_text))
    return pb.ContentPart(image=files[part.url]) if part.url in files else pb.ContentPart(image_url=part.url)


def _tool(tool: Tool) -> pb.Tool:
    function = tool.function
    return pb.Tool(
        name=function.name,
        description=replace_lone_surrogates(function.description or ""),
        parameters_json=_json_text(function.parameters),
        strict=function.strict,
    )


def _json_text(value: object) -> str | None:
    if isinstance(value, str):
        return replace_lone_surrogates(value)
    return None if value is None else json.dumps(value)


def read_delta(response: pb.GenerateResponse) -> Delta:
    return Delta(
        index=response.index,
        text=response.text,
        reasoning=response.reasoning,
        tool_calls=[ToolCall(call.index, call.id, call.name, call.arguments_json) for call in response.tool_calls],
        token_ids=list(response.token_ids),
        logprobs=[_read_logprob(entry) for entry in response.logprobs],
        prompt_logprobs=[_read_logprob(entry) for entry in response.prompt_logprobs],
        finish_reason=response.finish_reason or None,
        stop_reason=getattr(response, reason) if (reason := response.WhichOneof("stop_reason")) else None,
        route=_read_route(response.route) if response.HasField("route") else None,
        usage=_read(Usage, response.usage) if response.HasField("usage") else None,
        request_id=response.request_id,
        system_fingerprint=response.system_fingerprint,
    )


def read_embeddings(response: pb.EmbedResponse) -> Embeddings:
    return Embeddings(
        vectors=[list(each.values) for each in response.embeddings],
        routes=[_read_route(each.route) for each in response.embeddings],
        usage=_read(Usage, response.usage),
        request_id=response.request_id,
        system_fingerprint=response.system_fingerprint,
    )


def read_ranking(response: pb.RerankResponse, request: pb.RerankRequest) -> Ranking:
    results = [
        RankedDocument(each.index, each.relevance_score, request.documents[each.index], _read_route(each.route))
        for each in response.results
    ]
    return _read(Ranking, response, results=results, usage=_read(Usage, response.usage))


def _read(record: type[T], message: Any, **converted: Any) -> T:
    """Return a dataclass with the message's fields of the same names, but for those that are given `converted`."""
    return record(**{field.name: getattr(message, field.name) for field in fields(cast(Any, record))} | converted)


def _read_logprob(entry: pb.TokenLogprob) -> TokenLogprob:
    logprob = entry.logprob if entry.HasField("logprob") else None
    return TokenLogprob(entry.token_id, entry.text, logprob, [_read_logprob(other) for other in entry.top])


def _read_route(route: pb.Route) -> Route:
    workers = {"prefill_worker": route.prefill_worker or None, "decode_worker": route.decode_worker or None}
    events = [_read(RouteEvent, event) for event in route.events]
    return _read(Route, route, events=events, image_workers=list(route.image_workers), **workers)


def read_model(model: pb.GetModelResponse) -> ModelInfo:
    return _read(ModelInfo, model, eos_token_ids=list(model.eos_token_ids))
