"""A frontend keeps one record for each call, so that it is counted and logged once, under its caller's name."""

import json
import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.text.limits import MAX_LABEL_CHARS
from router.frontend.access import Caller
from router.stats.totals import Totals

request_log = logging.getLogger("clusterctl.requests")
_OUR_PARAMETER = re.compile(r"[a-z_]{1,40}(\[\d{1,9}\])?")  # What follows it may be a key of the client's own.


class ClientCall:
    """One HTTP or gRPC request. `label` is the client's own id for it."""

    def __init__(self, label: str | None) -> None:
        self.id = secrets.token_hex(12)
        self.label = label[:MAX_LABEL_CHARS] if label else None
        self.caller = Caller()  # It is known once the key has been checked.
        self.submitted = False  # From then on, its `FrontendRequest`s count and log how it ends.

    def own(self, request: EngineRequest, place: int | None, cache_tenant: str) -> EngineRequest:
        """Name a request after this call. `place` tells apart the prompts of a call that has several."""
        own_id = self.id if place is None else f"{self.id}-{place}"
        return replace(
            request,
            id=own_id,
            label=self.label,
            key_name=self.caller.name,
            cache_tenant=cache_tenant,
            tenant=self.caller.tenant,
        )

    @contextmanager
    def recording_rejection(self, totals: Totals) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            if not self.submitted:
                self.record_rejection(error, totals)
            raise

    def record_rejection(self, error: RequestError, totals: Totals) -> None:
        """Count and log an error. Its message may quote the prompt, so that is left out."""
        totals.meters.rejections[error.code] += 1
        totals.save()
        param = _OUR_PARAMETER.match(error.param or "")
        line = {"id": self.id, "label": self.label, "key": self.caller.name, "error": error.code}
        request_log.info("%s", json.dumps(line | {"param": param and param[0]}))
