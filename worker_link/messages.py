"""The messages between the routing process and a worker, and the tokens that a worker sends to a frontend.

The router opens a request on a worker under a `remote_id`, and always releases it. A request that moves, or is handed
off, has another such id on each worker. What a worker says of a released request is ignored.
"""

from math import inf
from typing import NamedTuple

from msgspec import Struct

from kv_store.connector import Failure
from kv_store.keys import Chunk
from llm_engine.cache.layout import CHUNK_TOKENS, Roi
from llm_engine.spec.costs import WorkerCosts
from llm_engine.spec.errors import ErrorCode
from llm_engine.spec.images import PromptImage
from llm_engine.spec.precedence import Precedence
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Output, Token


class Transfer(NamedTuple):
    """One chunk that is to be published to a store, or loaded from it."""

    tier: int  # an index into the cluster's stores
    chunk: Chunk
    urgent: bool = True  # a request waits for it; else it only fills the cache


class TransferResult(NamedTuple):
    """How one transfer ended."""

    transfer: Transfer
    failure: Failure | None


class PromptResult(NamedTuple):
    """What a prefill gives besides the first tokens."""

    cached_tokens: int  # The route has them too, but a stream's opening event does not wait for it.
    logprobs: list[Token]
    embedding: bytes  # from an embedding model: little-endian float32 values


class StreamedToken(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One output on its way to a frontend, on the link that the frontend has dialled."""

    ticket: int
    position: int  # how many tokens of its sample's output come before it
    output: Output
    draft: tuple[int, int] | None = None  # What it adds to the counts of drafted and of accepted tokens.
    prompt: PromptResult | None = None  # comes with a prefill's first output


class LinkMessage(Struct, tag=True, frozen=True, array_like=True):
    """Every message is encoded as an array that begins with the name of its class."""


class RequestMessage(LinkMessage, frozen=True):
    """A message about one request on the worker."""

    remote_id: int


# The router sends these.


class Open(RequestMessage, frozen=True):
    """Make the request known to the worker. Nothing is computed or reserved yet."""

    request: EngineRequest
    output_token_ids: list[int]  # of a sample that moves here: all but its last token
    precedence: Precedence
    isolated_until: int  # its sequences share no step until they have this many tokens
    frontend: str  # the id of the frontend that takes its tokens; empty if it only fills the cache
    ticket: int  # what that frontend knows it by
    step_limit_s: float = inf  # on the predicted time of steps, once its job starts or its hand-off is near
    min_slice: int = 1  # As a step's first prompt, it gets this many tokens whatever the limits.


class Reserve(RequestMessage, frozen=True):
    """Set aside blocks for the KV of the first `length` tokens. The worker answers with `Reserved`."""

    length: int


class LoadChunks(RequestMessage, frozen=True):
    """Load these chunks of the reservation, which are in the store now."""

    transfers: list[Transfer]


class Prefill(RequestMessage, frozen=True):
    """Compute the prompt, and publish on the way. The worker answers with `Prefilled`, and with `Published`."""

    staying: list[int]  # These samples resume on this worker with the next step, and need no `Resume`.
    publish: list[Transfer]
    stream_limit_s: float = inf  # the request's limit on steps once its prompt is computed


class Resume(RequestMessage, frozen=True):
    """Decode from the request's tokens, with one more for each sample."""

    samples: list[tuple[int, int]]  # (sample, token id)


class Publish(RequestMessage, frozen=True):
    """Publish these chunks of a resumed sample. The worker answers with `Published`."""

    sample: int
    transfers: list[Transfer]


class Suspend(RequestMessage, frozen=True):
    """Stop every resumed sample, and keep its KV for `Publish`. The worker answers with `Suspended`."""


class StopSample(RequestMessage, frozen=True):
    """End one resumed sample, for a stop string or a preemption. The worker answers with `Stopped`."""

    sample: int


class Encode(RequestMessage, frozen=True):
    """Make an image's embeddings, under a `remote_id` of its own. The worker answers with `Published` and `Encoded`."""

    image: PromptImage
    file: bytes
    publish: list[Transfer]
    sends_back: bool  # The embeddings come with `Encoded` too, as they do if a publish fails.


class LoadImage(RequestMessage, frozen=True):
    """The embeddings of a wanted image, or their chunk. The worker answers a chunk with `ImageLoaded`."""

    digest: bytes
    source: bytes | Transfer


class Release(RequestMessage, frozen=True):
    """End the request on this worker, and free all that it holds."""


class ClearCache(LinkMessage, frozen=True):
    """Empty the worker's prefix cache."""


class KeepAdapters(LinkMessage, frozen=True):
    """Keep these LoRA adapters on the worker's host, and free those that an earlier list had besides."""

    ids: list[str]


# The worker sends these.


class Reserved(RequestMessage, frozen=True):
    """The worker tells which parts of the reserved KV its own prefix cache lacks."""

    granted: bool  # else it waits for blocks when the request is ready to run
    lacks: list[Roi]


class Loaded(RequestMessage, frozen=True):
    """The request has all the KV that it is going to get from the store."""

    tokens: dict[int, int]  # by tier
    results: list[TransferResult]
    seconds: float  # spent on loading


class Started(RequestMessage, frozen=True):
    """A sequence has joined the batch."""

    samples: tuple[int, ...]
    found_tokens: int
    recomputed_tokens: int


class ImagesWanted(RequestMessage, frozen=True):
    """A sequence that has started needs the embeddings of these images, in this order."""

    images: list[PromptImage]


class ImageLoaded(RequestMessage, frozen=True):
    """The load of an image's chunk has ended. If it has failed, the image is still wanted."""

    digest: bytes
    result: TransferResult


class Encoded(RequestMessage, frozen=True):
    """The image is encoded."""

    embeddings: bytes  # empty if they can be loaded from a store


class Preempted(RequestMessage, frozen=True):
    """A sequence has given up its KV blocks, and waits to start again."""

    samples: tuple[int, ...]


class Computed(RequestMessage, frozen=True):
    """The prompt is computed up to here. This comes once for each chunk at most."""

    tokens: int


class Prefilled(RequestMessage, frozen=True):
    """The prompt is computed, and each sample has its first token."""

    token_ids: list[int]


class Decoded(RequestMessage, frozen=True):
    """The sample's tokens since the last report. They complete a chunk, or it has ended or left the batch."""

    sample: int
    token_ids: list[int]
    finished: bool


class Published(RequestMessage, frozen=True):
    """These publishes have ended. This comes even after a release, since the ledger must learn of every chunk."""

    results: list[TransferResult]
    seconds: float = 0.0  # spent on them


class Suspended(RequestMessage, frozen=True):
    """The request's samples make no more tokens here."""


class Stopped(RequestMessage, frozen=True):
    """The sample makes no more tokens here, and all that it has made are reported."""

    sample: int


class Failed(RequestMessage, frozen=True):
    """The request cannot go on, and ends with this error."""

    code: ErrorCode
    message: str


class SteppingAlone(RequestMessage, frozen=True):
    """Until the next `Stepped`, this request is the only thing that the model computes."""


class Stepped(LinkMessage, frozen=True):
    """A step has ended. These are its time, and the parts of that which its prompts and its streams added."""

    seconds: float
    prompts_s: float
    streams_s: float


class WorkerReport(LinkMessage, frozen=True):
    """The worker's load ends every frame, and by itself is the heartbeat."""

    running: int
    waiting: int
    blocks_held: int
    stalled_s: float  # how long the current step has gone without progress
    cached: list[int]  # short digests of the first group's blocks that entered the prefix index
    evicted: list[int]
    blocks_total: int = 0  # the size of its pool
    costs: WorkerCosts | None = None  # in the first report, and then whenever they may have changed


class Crashed(LinkMessage, frozen=True):
    """The worker cannot go on, and says why before it closes the link."""

    cause: str


ToWorker = (
    Open
    | Reserve
    | LoadChunks
    | Prefill
    | Resume
    | Publish
    | Suspend
    | StopSample
    | Encode
    | LoadImage
    | Release
    | ClearCache
    | KeepAdapters
)
ToRouter = (
    Reserved
    | Loaded
    | Started
    | ImagesWanted
    | ImageLoaded
    | Encoded
    | Preempted
    | Computed
    | Prefilled
    | Decoded
    | Published
    | Suspended
    | Stopped
    | Failed
    | SteppingAlone
    | Stepped
    | WorkerReport
    | Crashed
)


def near_handoff_tokens(token_budget: int) -> int:
    """Return how many tokens before its end a hand-off is near: one step of the target, and one that reports it."""
    return 2 * token_budget + CHUNK_TOKENS


def can_wait(message: ToRouter) -> bool:
    """Tell whether a message may wait for the next frame. So a step that only decodes does not wake the router."""
    return isinstance(message, Stepped) or (isinstance(message, Started) and not message.recomputed_tokens)
