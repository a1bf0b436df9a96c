"""What the router and a worker say to each other.

A *lane* is one request's stay on one worker. The router opens it, and always releases it. What a
worker says of a lane after that is ignored.
"""

from typing import NamedTuple

from msgspec import Struct

from kv_store.buffer import Failure
from kv_store.keys import Chunk
from llm_engine.spec.errors import ErrorCode
from llm_engine.spec.layout import Roi
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Output, Token


class Transfer(NamedTuple):
    tier: int  # an index into the cluster's stores
    chunk: Chunk
    urgent: bool = True  # a request waits for it; else it only fills the cache


class Moved(NamedTuple):
    transfer: Transfer
    failure: Failure | None


class Message(Struct, tag=True, frozen=True, array_like=True):
    pass


class LaneMessage(Message, frozen=True):
    lane: int


# From the router.


class Open(LaneMessage, frozen=True):
    request: EngineRequest
    output_token_ids: list[int]  # of a sample that moves here: all but its last token
    order: float
    isolated_until: int


class Reserve(LaneMessage, frozen=True):
    """Set aside blocks for the KV of the first `length` tokens. Answered by `Reserved`."""

    length: int


class Load(LaneMessage, frozen=True):
    """These chunks of the reservation are in the store now."""

    transfers: list[Transfer]


class Prefill(LaneMessage, frozen=True):
    """Compute the prompt, publishing on the way. Answered by `Prefilled`, and by `Published` for every transfer."""

    keep: bool  # the samples will resume on this lane
    publish: list[Transfer]  # earliest first


class Resume(LaneMessage, frozen=True):
    """Go on from the lane's tokens, with one more for each sample."""

    samples: list[tuple[int, int]]  # (sample, token id)


class Publish(LaneMessage, frozen=True):
    sample: int
    transfers: list[Transfer]


class Suspend(LaneMessage, frozen=True):
    """Stop every sample, and keep its KV for `Publish`. Answered by `Suspended`."""


class Stop(LaneMessage, frozen=True):
    sample: int


class Release(LaneMessage, frozen=True):
    pass


class ClearCache(Message, frozen=True):
    pass


# From the worker.


class Reserved(LaneMessage, frozen=True):
    granted: bool  # else it waits for blocks when the lane is ready to run
    lacks: list[Roi]


class Loaded(LaneMessage, frozen=True):
    """The lane has all the KV that it is going to get from the store."""

    tokens: dict[int, int]  # by tier
    moved: list[Moved]
    seconds: float  # spent on loading


class Started(LaneMessage, frozen=True):
    samples: tuple[int, ...]
    found_tokens: int
    recomputed_tokens: int


class Preempted(LaneMessage, frozen=True):
    samples: tuple[int, ...]


class Prefilled(LaneMessage, frozen=True):
    tokens: list[Token]
    prompt_logprobs: list[Token]


class Published(LaneMessage, frozen=True):
    """Comes even after the lane's release: the ledger must learn of every chunk that landed."""

    moved: list[Moved]


class Suspended(LaneMessage, frozen=True):
    pass


class Failed(LaneMessage, frozen=True):
    code: ErrorCode
    message: str


class SteppingAlone(LaneMessage, frozen=True):
    """Until the next `Stepped`, this lane is the only thing that the model computes."""


class Stepped(Message, frozen=True):
    outputs: list[tuple[int, Output]]  # (lane, output)
    tokens: int
    sequences: int
    seconds: float


class Report(Message, frozen=True):
    """Ends every frame, and by itself is the heartbeat."""

    running: int
    waiting: int
    blocks_held: int
    stalled_s: float  # how long the current step has gone without progress
    cached: list[int]  # short digests of the first group's blocks that entered the prefix index
    evicted: list[int]


ToWorker = Open | Reserve | Load | Prefill | Resume | Publish | Suspend | Stop | Release | ClearCache
ToRouter = (
    Reserved
    | Loaded
    | Started
    | Preempted
    | Prefilled
    | Published
    | Suspended
    | Failed
    | SteppingAlone
    | Stepped
    | Report
)
