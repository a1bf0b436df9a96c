"""The work that each tenant and each of its fairness ids has had done, and what each has open.

Work is counted in weighted tokens, as in the virtual token counter of arXiv 2401.00588.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from llm_engine.spec.request import EngineRequest
from router.dispatch.tenants.limits import ClusterLimits, TenantLimits

OUTPUT_WEIGHT = 2
"""An output token counts as this many prompt tokens."""
OPEN_OUTPUT_TOKENS = 64
"""A request counts towards its tenant's load with at most this much output for each sample."""
LIGHTER_BY = 4.0
"""A tenant is lighter than one that has this many times its load."""
FAR_AHEAD_TOKENS = 8192
SMOOTHING = 0.1
PRESENT_S = 30.0
"""A tenant is expected back for this long after its last request has ended."""
STREAMS_WAIT_S = 2.0
"""Streams that have given way to it wait no longer than this for its return."""


def count_out(by_priority: Counter[int], priority: int) -> None:
    """Count one request less, and forget a priority that has none left."""
    by_priority[priority] -= 1
    if not by_priority[priority]:
        del by_priority[priority]


@dataclass(eq=False)
class Holding:
    """One batch slot of a request, and the KV blocks that go with it."""

    claim: "Claim"
    since_s: float
    blocks: int = field(default=0, init=False)
    coming_tokens: int = field(default=0, init=False)  # the output that is expected of it soon


@dataclass(eq=False)
class Share:
    """A tenant, or one fairness id of a tenant."""

    name: str
    weight: float = 1.0
    work: float = 0.0  # the weighted tokens done for it, over its weight
    open_tokens: int = 0  # the expected weighted tokens of its open requests
    open: Counter[int] = field(default_factory=Counter)  # its requests, running or waiting, by priority
    queued: Counter[int] = field(default_factory=Counter)  # those that wait to be admitted at all, by priority
    num_waiting: int = 0  # its entries in the queue, preempted streams too
    waiting_since_s: float = 0.0  # since when it has always had some
    holdings: dict[Holding, None] = field(default_factory=dict, repr=False)
    blocks: int = 0  # of those holdings
    coming_tokens: int = 0  # of those holdings too

    @property
    def expected_work(self) -> float:
        """Its work, with what its running streams will soon add. Turns that ignored those would overshoot."""
        return self.work + OUTPUT_WEIGHT * self.coming_tokens / self.weight

    @property
    def load(self) -> float:
        """All that it has open, over its weight."""
        return self.open_tokens / self.weight

    def is_lighter_than(self, other: "Share") -> bool:
        """Tell whether it has far less open, and has not had far more done."""
        return LIGHTER_BY * self.load <= other.load and not self.is_far_ahead_of(other)

    def is_far_ahead_of(self, other: "Share") -> bool:
        return (self.work - other.work) * self.weight > FAR_AHEAD_TOKENS


class Peers:
    """Shares that take turns with each other: all the tenants, or the fairness ids of one."""

    def __init__(self) -> None:
        self.active: dict[str, Share] = {}  # those with open requests
        self.waiting: dict[Share, None] = {}
        self._most_work = 0.0

    def charge(self, share: Share, weighted_tokens: int) -> None:
        share.work += weighted_tokens / share.weight
        self._most_work = max(self._most_work, share.work)

    def add_waiting(self, share: Share, now_s: float) -> None:
        """Count an entry in the queue. A share earns no credit while it does not wait, and no debt while none does."""
        if not share.num_waiting:
            share.work = max(share.work, min((each.work for each in self.waiting), default=self._most_work))
            share.waiting_since_s = now_s
            self.waiting[share] = None
        share.num_waiting += 1

    def remove_waiting(self, share: Share) -> None:
        share.num_waiting -= 1
        if not share.num_waiting:
            del self.waiting[share]


@dataclass(eq=False, kw_only=True)
class Tenant(Share):
    """A tenant's share. Its fairness ids divide it, and each is forgotten with its last open request."""

    limits: TenantLimits
    ids: Peers = field(default_factory=Peers)
    prompt_tokens: float = 0.0  # the usual length of its recent prompts
    idle_since_s: float = 0.0
    next_search_s: float = 0.0  # It has searched for streams to preempt in vain, and pauses until then.


class Tenants(Peers):
    """Every tenant that has sent a request to one deployment. The keys bound their number."""

    def __init__(self, limits: ClusterLimits) -> None:
        super().__init__()
        self._limits = limits
        self._known: dict[str, Tenant] = {}
        self._present: dict[str, Tenant] = {}  # those that are active, or were until lately

    def get(self, name: str, now_s: float) -> Tenant:
        if name not in self._known:
            limits = self._limits.of(name, now_s)
            self._known[name] = Tenant(name, limits.settings.weight, limits=limits)
        self._present[name] = self._known[name]
        return self._known[name]

    def follow_settings(self) -> None:
        """Take each tenant's weight anew."""
        for tenant in self._known.values():
            tenant.weight = tenant.limits.settings.weight

    def is_under_share(self, tenant: Tenant) -> bool:
        """Tell whether another tenant floods the queue, and this one is lighter."""
        return any(tenant.is_lighter_than(other) for other in self.waiting if other is not tenant)

    def others(self, tenant: Tenant, now_s: float) -> list[Tenant]:
        """List the other tenants that have open requests, or had some until lately."""
        for gone in [each for each in self._present.values() if not each.open]:
            if now_s - gone.idle_since_s > PRESENT_S:
                del self._present[gone.name]
        return [other for other in self._present.values() if other is not tenant]

    def is_contended(self, tenant: Tenant, now_s: float, has_begun: bool) -> bool:
        """Tell whether a request, or a stream that `has_begun`, must leave time in the steps for other tenants."""
        expected_s = STREAMS_WAIT_S if has_begun else PRESENT_S
        return any(other.open or now_s - other.idle_since_s <= expected_s for other in self.others(tenant, now_s))

    def lighter_prompt_tokens(self, tenant: Tenant, now_s: float) -> int | None:
        """Return the usual prompt of the lighter tenants, if more of this one's wait than the request being placed."""
        others = self.others(tenant, now_s) if tenant.num_waiting > 1 else []
        return min((round(other.prompt_tokens) for other in others if other.is_lighter_than(tenant)), default=None)


class Claim:
    """One request's part in its tenant's share and limits, from its arrival until its last token."""

    def __init__(self, tenants: Tenants, request: EngineRequest, arrived_at_s: float, now_s: float) -> None:
        self.tenant = tenants.get(request.tenant, now_s)
        self.part = self.tenant.ids.active.get(request.fairness_id) or Share(request.fairness_id)
        self.priority, self.arrived_at_s = request.priority, arrived_at_s
        self.due_s = arrived_at_s  # Within a priority, the earliest goes first.
        self.waiting_since_s = now_s  # when it last joined the queue
        self.is_closed = False
        self.levels = ((tenants, self.tenant), (self.tenant.ids, self.part))
        self._tenants = tenants
        self._call: Hashable = request.call_id or object()
        output_tokens = request.n * min(request.sampling.max_tokens, OPEN_OUTPUT_TOKENS)
        self._open_tokens = len(request.prompt_token_ids) + OUTPUT_WEIGHT * output_tokens
        self.tenant.limits.open(self._call)
        usual_tokens = self.tenant.prompt_tokens or len(request.prompt_token_ids)
        self.tenant.prompt_tokens = usual_tokens + SMOOTHING * (len(request.prompt_token_ids) - usual_tokens)
        for peers, share in self.levels:
            peers.active[share.name] = share
            share.open[self.priority] += 1
            share.open_tokens += self._open_tokens

    @property
    def has_other_tenants(self) -> bool:
        """Whether another tenant has open requests."""
        return len(self._tenants.active) > 1

    @property
    def has_rivals(self) -> bool:
        """Whether any open request might have to give way to this one."""
        return self.has_other_tenants or len(self.tenant.ids.active) > 1 or max(self.tenant.open) > self.priority

    def charge_prompt(self, tokens: int) -> None:
        """Count prompt tokens that are about to be computed. The limits have counted the prompt at its arrival."""
        for peers, share in self.levels:
            peers.charge(share, tokens)

    def charge_output(self, tokens: int, now_s: float) -> None:
        self.tenant.limits.spend(tokens, now_s)
        for peers, share in self.levels:
            peers.charge(share, OUTPUT_WEIGHT * tokens)

    def hold(self, holding: Holding, blocks: int, coming_tokens: int = 0) -> None:
        """Count a holding, or change its figures."""
        for _, share in self.levels:
            share.coming_tokens += coming_tokens - holding.coming_tokens
            share.holdings[holding] = None
            share.blocks += blocks - holding.blocks
        holding.blocks, holding.coming_tokens = blocks, coming_tokens

    def release(self, holding: Holding) -> None:
        self.hold(holding, blocks=0)
        for _, share in self.levels:
            del share.holdings[holding]

    def close(self, now_s: float) -> None:
        """Stop counting the request as open. A second call does nothing."""
        if self.is_closed:
            return
        self.is_closed, self.tenant.idle_since_s = True, now_s
        self.tenant.limits.close(self._call, now_s - self.arrived_at_s)
        for peers, share in self.levels:
            count_out(share.open, self.priority)
            share.open_tokens -= self._open_tokens
            if not share.open:
                del peers.active[share.name]
