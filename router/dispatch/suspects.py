"""This module finds a request that kills workers, at little cost to the innocent requests in its batch.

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
    """This class remembers the workers that died while they computed one request."""

    def __init__(self) -> None:
        self._deaths: dict[AttachedWorker, bool] = {}  # whether it was computing this request alone

    def note(self, remote: RemoteRequest) -> int:
        """Count the death of `remote`'s worker, and return how many tokens the request must now make alone.

        Raises RequestError if the request looks like the cause of the deaths.
        """
        worker = remote.worker
        if not remote.working or worker.stepping_alone not in (None, remote.id):
            return 0  # it was not in the step that was under way
        self._deaths[worker] = self._deaths.get(worker, False) or worker.stepping_alone == remote.id
        deaths = len(self._deaths)
        if sum(self._deaths.values()) >= DEATHS_ALONE_TO_END or deaths >= DEATHS_TO_END:
            message = f"{deaths} workers died while computing this request, so it is not tried again"
            raise RequestError("request_kills_workers", message)
        return PROBATION_TOKENS ** (deaths - DEATHS_TO_SUSPECT + 1) if deaths >= DEATHS_TO_SUSPECT else 0
