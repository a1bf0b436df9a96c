"""Find a request that kills workers, at little cost to the innocent requests in its batch.

A request that was being computed when two workers died is a suspect: it gets steps of its own, in turns with the other
suspects, so that the next death can be blamed on one request. After a few good tokens it joins the batch again.
"""

from llm_engine.spec.errors import RequestError
from router.dispatch.worker import AttachedWorker, RemoteRequest

DEATHS_TO_SUSPECT = 2
DEATHS_ALONE_TO_END = 2
DEATHS_TO_END = 10
PROBATION_TOKENS = 4
"""A suspect must make this many tokens alone. Each further death multiplies that by as much again, so a request that
kills only now and then is caught too."""


class DeathRecord:
    """The workers that died while they computed one request."""

    def __init__(self) -> None:
        self._deaths: dict[AttachedWorker, bool] = {}  # whether it was computing this request alone
        self._probation_due = False

    def note(self, remote: RemoteRequest) -> None:
        """Count the death of `remote`'s worker, if the request was in the step that was under way."""
        worker = remote.worker
        if remote.working and worker.stepping_alone in (None, remote.id):
            self._deaths[worker] = self._deaths.get(worker, False) or worker.stepping_alone == remote.id
            self._probation_due = len(self._deaths) >= DEATHS_TO_SUSPECT

    def note_encoder(self, worker: AttachedWorker) -> None:
        """Count the death of a worker that was encoding an image of the request, and so of no other."""
        self._deaths[worker] = self._deaths.get(worker, False) or len(self._deaths) >= DEATHS_TO_SUSPECT

    def error(self) -> RequestError | None:
        """Return the error that ends the request, if it looks like the cause of the deaths."""
        if sum(self._deaths.values()) < DEATHS_ALONE_TO_END and len(self._deaths) < DEATHS_TO_END:
            return None
        message = f"{len(self._deaths)} workers died while computing this request, so it is not tried again"
        return RequestError("request_kills_workers", message)

    def take_probation(self) -> int:
        """Return how many tokens the request must make alone for the latest death, once for each death."""
        due, self._probation_due = self._probation_due, False
        return PROBATION_TOKENS ** (len(self._deaths) - DEATHS_TO_SUSPECT + 1) if due else 0
