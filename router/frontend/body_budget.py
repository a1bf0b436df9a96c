"""One budget bounds the request bodies that a frontend holds, over HTTP and gRPC together."""

from collections import Counter
from collections.abc import Callable

from llm_engine.spec.errors import RequestError
from llm_engine.text.limits import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES

BUDGET_BYTES = 128 * 2**20
TENANT_TO_FREE = 3
"""A tenant may hold this many times what it leaves free, so one alone leaves a quarter to the others."""
BODY_TIMEOUT_S = 60.0


class BodyBudget:
    """The bytes that are left. Only those that have arrived count, not a length that is merely declared."""

    def __init__(self, takes_images: Callable[[], bool] = lambda: False) -> None:
        """`takes_images` tells whether any model does, since a body names its model only once it has been read."""
        self.takes_images = takes_images
        self.free_bytes = BUDGET_BYTES
        self.held_bytes: Counter[str] = Counter()  # by tenant


class BodyShare:
    """What one request holds of the budget. It lasts as long as the request, as its parsed body does."""

    def __init__(self, budget: BodyBudget, tenant: str = "") -> None:
        self.tenant = tenant  # It may be set until the first bytes are taken.
        self._budget, self._held_bytes = budget, 0

    def __enter__(self) -> "BodyShare":
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.free_bytes += self._held_bytes
        self._budget.held_bytes[self.tenant] -= self._held_bytes
        self._held_bytes = 0

    @property
    def max_bytes(self) -> int:
        """The size of the largest body."""
        return MAX_IMAGE_BODY_BYTES if self._budget.takes_images() else MAX_BODY_BYTES

    def check_size(self, body_bytes: int) -> None:
        if body_bytes > self.max_bytes:
            message = f"the body is over the limit of {self.max_bytes:,} bytes; send less"
            raise RequestError("request_too_large", message)

    def check(self, more_bytes: int) -> None:
        """Raise RequestError unless the request may grow by this much.

        It must leave as much free as it holds. So large bodies are refused first, and cannot keep small ones out.
        """
        free_bytes = self._budget.free_bytes - more_bytes
        tenant_bytes = self._budget.held_bytes[self.tenant] + more_bytes
        if self._held_bytes + more_bytes > free_bytes or (self.tenant and tenant_bytes > TENANT_TO_FREE * free_bytes):
            raise RequestError("overloaded", "too many large requests are under way; retry later")

    def take(self, size_bytes: int) -> None:
        self.check(size_bytes)
        self._budget.free_bytes -= size_bytes
        self._budget.held_bytes[self.tenant] += size_bytes
        self._held_bytes += size_bytes
