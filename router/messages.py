"""A frontend and the routing process exchange these messages.

A frontend submits a request under a `ticket` of its own choice. To submit the request again, it takes a new one,
so whatever is still on its way under the old ticket is ignored.
"""

from llm_engine.spec.errors import ErrorCode
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Output, Token
from router.frontend.generation import AnswerSoFar
from router.route import Route
from worker_link.messages import LinkMessage, Streamed
from worker_link.rpc import RpcMessage


class RequestMessage(LinkMessage, frozen=True):
    """A message of this kind concerns one request."""

    ticket: int


# A frontend sends these.


class Hello(LinkMessage, frozen=True):
    """The first message names the frontend, as the workers know it. A frontend that replaces another has a new name."""

    frontend: str


class Submit(RequestMessage, frozen=True):
    """Run a request, from its start or from the answer that it has so far."""

    request: EngineRequest
    age_s: float = 0.0  # since it arrived at the frontend
    so_far: AnswerSoFar | None = None
    routes: list[Route] | None = None  # It has these only if it was submitted before, and then it is not refused.


class Stop(RequestMessage, frozen=True):
    """End one sample, because its text has met a stop string."""

    sample: int


class Cancel(RequestMessage, frozen=True):
    """End the request, and free all that it holds."""


class Recalled(RequestMessage, frozen=True):
    """These are all the tokens that the frontend has of each sample that it was asked about."""

    token_ids: dict[int, list[int]]


# The routing process sends these.


class Announcement(LinkMessage, frozen=True):
    """Every frontend is told this when it connects, and whenever it changes."""

    ready: bool
    degraded: list[str]
    full: bool  # A new request would be refused.
    workers: list[tuple[str, int]]  # A frontend dials these addresses for its tokens.


class Routed(RequestMessage, frozen=True):
    """These are the routes of the request's samples by now."""

    routes: list[Route]


class Prefilled(RequestMessage, frozen=True):
    """The prompt is computed, and these are the first outputs."""

    outputs: list[Output]
    prompt_logprobs: list[Token]
    embedding: bytes


class Relayed(RequestMessage, frozen=True):
    """Output that did not go straight to the frontend: it is a sample's last, or the worker had no link to it."""

    streamed: Streamed


class Recall(RequestMessage, frozen=True):
    """These samples have lost their worker. Take no more of its tokens, and answer with `Recalled`."""

    samples: list[int]


class Failed(RequestMessage, frozen=True):
    """The request has ended with this error."""

    code: ErrorCode
    message: str


FromFrontend = Hello | Submit | Stop | Cancel | Recalled | RpcMessage
ToFrontend = Announcement | Routed | Prefilled | Relayed | Recall | Failed | RpcMessage
