"""The messages about requests between a frontend and the routing process. No token travels in them to a client.

A frontend submits a request under a `ticket` of its own choice. To submit the request again, it takes a new one,
so whatever is still on its way under the old ticket is ignored.
"""

from typing import NamedTuple

from llm_engine.spec.errors import ErrorCode
from llm_engine.spec.objectives import Objectives
from llm_engine.spec.request import EngineRequest
from router.route import Route
from worker_link.messages import LinkMessage
from worker_link.rpc import RpcMessage


class TicketMessage(LinkMessage, frozen=True):
    """A message about one request."""

    ticket: int


class EarlierSubmission(NamedTuple):
    """The submission that a new one replaces. The request keeps its place, and a full queue does not refuse it."""

    ticket: int
    routes: list[Route]  # for a routing process that has not seen the request
    cause: str  # empty after `Interrupted`, whose cause the routing process knows
    charged: list[int]  # The samples that had ended there. Their tokens are charged already, even if they were lost.


# A frontend sends these.


class Hello(LinkMessage, frozen=True):
    """The first message names the frontend, as the workers know it. A frontend that replaces another has a new name."""

    frontend: str


class Submit(TicketMessage, frozen=True):
    """Run a request from the tokens that its frontend has."""

    request: EngineRequest
    output_token_ids: list[list[int]]  # for each sample
    finished: list[int]  # the samples that need no more
    age_s: float = 0.0  # since it arrived at the frontend
    earlier: EarlierSubmission | None = None

    @property
    def input_tokens(self) -> int:
        """The prompt's tokens, and those that it goes on from."""
        return len(self.request.prompt_token_ids) + sum(map(len, self.output_token_ids))


class FinishSample(TicketMessage, frozen=True):
    """End one sample, because its text has met a stop string."""

    sample: int
    tokens: int = 0  # how many it has made, which its tenant is charged for


class Cancel(TicketMessage, frozen=True):
    """End the request, and free all that it holds."""

    tokens: tuple[int, ...] = ()  # how many each sample has made


class ImageFile(TicketMessage, frozen=True):
    """The answer to `ImageFileWanted`."""

    digest: bytes
    file: bytes


# The routing process sends these.


class Refusal(NamedTuple):
    """The new requests of one tenant that a full queue refuses."""

    priority: int  # Any lower priority is refused.
    fairness_ids: list[str] | None  # At that very priority these are refused, or all if None.

    def applies_to(self, fairness_id: str, priority: int) -> bool:
        if priority != self.priority:
            return priority > self.priority
        return self.fairness_ids is None or fairness_id in self.fairness_ids


class QueueState(NamedTuple):
    """How one deployment's queue stands."""

    refusals: dict[str, Refusal]  # by tenant; empty unless the queue is full
    objectives: Objectives  # those in force: the user's, and for the rest those from measured costs


EMPTY_QUEUE = QueueState({}, Objectives())


class Announcement(LinkMessage, frozen=True):
    """Every frontend is told this when it connects, and whenever it changes."""

    ready: bool
    degraded: list[str]
    workers: list[tuple[str, int]]  # A frontend dials these addresses for its tokens.
    queues: dict[str, QueueState]  # by deployment


class RouteUpdate(TicketMessage, frozen=True):
    """The routes of the request's samples by now."""

    routes: list[Route]
    finished: list[int]  # the samples that have ended, whose routes are final


class ImageFileWanted(TicketMessage, frozen=True):
    """Send the file of one of the request's images, since neither its KV nor its embeddings are anywhere."""

    digest: bytes


class Interrupted(TicketMessage, frozen=True):
    """A worker of the request is lost. Submit the request again."""


class RequestFailed(TicketMessage, frozen=True):
    """The request has ended with this error."""

    code: ErrorCode
    message: str
    retry_after_s: float | None = None


FromFrontend = Hello | Submit | FinishSample | Cancel | ImageFile | RpcMessage
ToFrontend = Announcement | RouteUpdate | ImageFileWanted | Interrupted | RequestFailed | RpcMessage
