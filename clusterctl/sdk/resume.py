"""A client repeats a call that its tenant's limit refused, and one whose frontend died.

It resumes a stream from the tokens that it has.
"""

import time
from dataclasses import replace
from math import inf
from typing import Any

from clusterctl_api.v1 import inference_pb2 as pb

from clusterctl.sdk import wire
from clusterctl.sdk.connection import Connection
from clusterctl.sdk.replies import Delta

RETRY_EVERY_S = 0.1
PATIENCE_S = 20.0
"""After a connection has broken, calls wait this long for a frontend to come back."""
MAX_BREAKS = 3
"""A call is given up after this many broken connections with no progress between them, since it may be their cause."""


class Attempts:
    """The attempts at one call, which share one deadline."""

    def __init__(self, connection: Connection, timeout_s: float | None, max_retries: int = 0) -> None:
        self._connection, self._retries_left = connection, max_retries
        self._deadline = inf if timeout_s is None else time.monotonic() + timeout_s
        self._breaks = 0

    @property
    def options(self) -> dict[str, Any]:
        """Return the keywords of the next attempt."""
        left_s = None if self._deadline == inf else self._deadline - time.monotonic()
        return {"timeout": left_s, "metadata": self._connection.metadata}

    def failed(self, failure: Any) -> float:
        """Return how long to wait before the call is made again, or raise its RequestError."""
        connection, now = self._connection, time.monotonic()
        error = connection.explain(failure)
        if connection.has_broken(failure):
            connection.broken_at = now
            self._breaks += 1
            again = self._breaks <= MAX_BREAKS
        else:
            # The dead frontend's requests hold their places for a moment, and others have resumed beside this one.
            may_pass = connection.is_unreached(failure) or (
                self._breaks and error.code in ("overloaded", "rate_limited")
            )
            again = bool(may_pass) and now < connection.broken_at + PATIENCE_S
        wait_s = RETRY_EVERY_S
        if error.code == "rate_limited":
            wait_s = error.retry_after_s or wait_s
            self._retries_left -= 1
            again = (again or self._retries_left >= 0) and now + wait_s < self._deadline
        if not again:
            raise error from None
        return wait_s


class ResumableStream(Attempts):
    """The attempts at one stream. Its `request` is always ready to go on from the last message."""

    def __init__(
        self, connection: Connection, timeout_s: float | None, request: pb.GenerateRequest, max_retries: int = 0
    ) -> None:
        super().__init__(connection, timeout_s, max_retries)
        self.request = request
        self.complete = False
        self._id = ""

    def read(self, response: pb.GenerateResponse) -> Delta:
        """Return a message's delta, under the id that the stream began with."""
        request = self.request
        if not self._id:
            self._id = response.request_id
            if response.HasField("seed"):  # The only seed that is not sent back is one that the request has.
                request.sampling.seed = response.seed
            request.resume.weights_id = response.weights_id
            request.resume.system_fingerprint = response.system_fingerprint
            request.sampling.ClearField("prompt_logprobs")
            request.resume.samples.extend(pb.TokenIds() for _ in range(request.sampling.n or 1))
        request.resume.samples[response.index].ids.extend(response.token_ids)
        if response.finish_reason:
            request.resume.finished.append(response.index)
        self.complete = response.HasField("usage")
        self._breaks = 0
        delta = wire.read_delta(response)
        return delta if delta.request_id == self._id else replace(delta, request_id=self._id)
