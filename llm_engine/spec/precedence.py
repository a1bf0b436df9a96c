"""A request's place among the others, which the router gives it and a worker's scheduler follows."""

from typing import NamedTuple


class Precedence(NamedTuple):
    """Among tenants, the one with the least load goes first. Within a tenant, the lowest `order` does."""

    priority: int = 0
    due_s: float = 0.0  # when its first token is due, on the router's clock
    tenant: str = ""
    weight: float = 1.0  # the tenant's
    load: float = 0.0  # what the tenant had open when the request was placed, over its weight; infinite in a flood
    urgent: bool = False  # Its prompt takes whole steps, which the streams of other tenants sit out.

    @property
    def order(self) -> tuple[int, float]:
        return self.priority, self.due_s

    def goes_before(self, other: "Precedence") -> bool:
        return self.order < other.order if self.tenant == other.tenant else self.load < other.load
