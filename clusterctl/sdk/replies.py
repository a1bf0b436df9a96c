"""What a Python caller gets back: deltas as they stream, or the reply that they add up to."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from llm_engine.text.result import ToolCall as ToolCall
from llm_engine.text.result import Usage as Usage
from llm_engine.text.result import join_tool_calls


@dataclass(frozen=True)
class TokenLogprob:
    """A token and the model's own logprob of it, before temperature, penalties or a grammar."""

    token_id: int
    text: str
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: list["TokenLogprob"] = field(default_factory=list)  # the likeliest tokens at this place, best first


@dataclass(frozen=True)
class RouteEvent:
    """An interruption of a sample on one worker, after which the sample went on."""

    kind: str  # "migration", "preemption" or "recompute"
    worker: str
    cause: str


@dataclass(frozen=True)
class Route:
    """Where one sample ran in a cluster, and what that cost."""

    prefill_worker: str | None
    decode_worker: str | None
    disaggregated: bool
    reason: str
    cached_tokens: int
    transferred_tokens: int
    transferred_bytes: int
    recomputed_tokens: int
    queue_ms: float
    prefill_ms: float
    handoff_ms: float
    events: list[RouteEvent]
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted
    system_fingerprint: str = ""
    image_workers: list[str] = field(default_factory=list)  # for each image that had to be encoded, where that was


@dataclass(frozen=True)
class Delta:
    """What one step adds to the sample `index`."""

    index: int
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    prompt_logprobs: list[TokenLogprob]  # in a stream's first delta
    finish_reason: str | None  # in a sample's last delta, with its route
    stop_reason: str | int | None
    route: Route | None
    usage: Usage | None  # in a stream's last delta
    request_id: str
    system_fingerprint: str = ""  # in a stream's first delta


@dataclass(frozen=True)
class Sample:
    """One of the `n` answers to a prompt."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    finish_reason: str  # "stop", "length" or "tool_calls"
    stop_reason: str | int | None  # the request's stop string or stop token, if one ended the sample
    route: Route | None  # None from `LLM`, which has no cluster


@dataclass(frozen=True)
class Reply(Sample):
    """The whole answer to one prompt. The fields that it has as a `Sample` are those of `samples[0]`."""

    samples: list[Sample] = field(repr=False)
    prompt_logprobs: list[TokenLogprob]
    usage: Usage
    request_id: str  # as in the cluster's logs; empty from `LLM`
    system_fingerprint: str = ""  # It changes when the weights, the adapter or the arithmetic do.


@dataclass(frozen=True)
class Embeddings:
    """The answer to one call of `embed`."""

    vectors: list[list[float]] = field(repr=False)  # one for each input, in order
    routes: list[Route]  # likewise; empty from `LLM`, which has no cluster
    usage: Usage
    request_id: str  # empty from `LLM`
    system_fingerprint: str = ""


@dataclass(frozen=True)
class RankedDocument:
    """A document with its score."""

    index: int  # its place in the call's documents
    relevance_score: float
    document: str
    route: Route | None = field(default=None, repr=False)  # None from `LLM`, which has no cluster


@dataclass(frozen=True)
class Ranking:
    """The answer to one call of `rerank`."""

    results: list[RankedDocument]  # the most relevant first
    usage: Usage
    request_id: str  # empty from `LLM`
    system_fingerprint: str = ""


@dataclass(frozen=True)
class ModelInfo:
    """A model that a cluster serves."""

    name: str
    max_model_len: int
    vocab_size: int
    dtype: str
    eos_token_ids: list[int]
    has_chat_template: bool
    embedding_dimensions: int = 0  # the size of an embedding model's vectors; 0 for any other model
    task: str = ""  # "generate", "embed" or "rerank"
    max_images: int = 0  # of one request that the model is shown; 0 if it reads only text


def join_deltas(stream: Iterable[Delta]) -> Reply:
    """Add up the deltas of a whole stream to its reply."""
    deltas = list(stream)
    by_sample = defaultdict(list)
    for delta in deltas:
        by_sample[delta.index].append(delta)
    samples = [_join_sample(by_sample[index]) for index in sorted(by_sample)]
    first, last = deltas[0], deltas[-1]
    assert last.usage, "a stream that ends without an error ends with its usage"
    return Reply(
        **vars(samples[0]),
        samples=samples,
        prompt_logprobs=first.prompt_logprobs,
        usage=last.usage,
        request_id=first.request_id,
        system_fingerprint=first.system_fingerprint,
    )


def _join_sample(deltas: list[Delta]) -> Sample:
    return Sample(
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=join_tool_calls(piece for delta in deltas for piece in delta.tool_calls),
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        logprobs=[logprob for delta in deltas for logprob in delta.logprobs],
        finish_reason=deltas[-1].finish_reason or "",
        stop_reason=deltas[-1].stop_reason,
        route=deltas[-1].route,
    )
