"""The requests that have lately ended on one frontend."""

import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from heapq import nlargest

from router.frontend.progress import Progress
from router.stats.requests import RequestList, RequestQuery, RequestRecord, merge_lists, num_held_back

MAX_KEPT = 1000
"""So many are kept of each model, so that a flood of embeddings leaves a chat model's requests in sight."""
KEPT_S = 15 * 60.0


class RequestHistory:
    """The last records of each model. Nothing is sorted or sent until an operator asks."""

    def __init__(self) -> None:
        self._by_model: dict[str, deque[RequestRecord]] = defaultdict(lambda: deque(maxlen=MAX_KEPT))

    def add(self, record: RequestRecord) -> None:
        self._by_model[record.model].append(record)

    def keep_only(self, models: Collection[str]) -> None:
        for model in self._by_model.keys() - set(models):
            del self._by_model[model]

    def list(self, active: Iterable[Progress], query: RequestQuery) -> RequestList:
        """Return what the query asks for, of these requests and of those that have ended."""
        active = [each for each in active if query.tenant in (None, each.request.tenant)]
        shown = nlargest(query.max_active, active, key=lambda each: (each.state == "running", each.age_s))
        since = time.time() - KEPT_S
        kept = (record for records in self._by_model.values() for record in records)
        ended = [each for each in kept if each.arrived_at + each.age_s >= since and query.tenant in (None, each.tenant)]
        counts = len(active), num_held_back(each.request for each in active)
        return merge_lists([RequestList([each.record() for each in shown], ended, ended, *counts)], query)
