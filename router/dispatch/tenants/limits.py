"""A tenant's limits on concurrency and on tokens a minute. They count calls, and a call may have several requests."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping

from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from router.settings import TenantSettings

REMEMBERED_CALLS = 1024
SMOOTHING = 0.2


class TenantLimits:
    """One tenant's open calls, and a token bucket that holds a minute's tokens.

    A prompt must fit the bucket. Outputs are taken out as they are made, and may leave a debt.
    """

    def __init__(self, settings: TenantSettings, now_s: float) -> None:
        self.settings = settings
        self._tokens, self._filled_at_s = float(settings.tokens_per_minute or 0), now_s
        self._open_calls: Counter[Hashable] = Counter()  # the open requests of each
        self._call_s = 0.0  # how long recent calls took
        self._verdicts: OrderedDict[str, RequestError | None] = OrderedDict()  # of calls with several requests

    def configure(self, settings: TenantSettings) -> None:
        """Take other limits. A tenant that had no limit on tokens starts with a full bucket."""
        if not self.settings.tokens_per_minute:
            self._tokens = float(settings.tokens_per_minute or 0)
        self.settings = settings

    def check(self, request: EngineRequest, input_tokens: int, now_s: float) -> None:
        """Raise RequestError if a new request is over a limit. All requests of a call get the verdict of its first."""
        if request.call_id in self._verdicts:
            self._verdicts.move_to_end(request.call_id)
            refusal = self._verdicts[request.call_id]
        else:
            refusal = self._refusal(max(input_tokens, request.call_tokens), now_s)
            if request.call_id:
                self._verdicts[request.call_id] = refusal
            if len(self._verdicts) > REMEMBERED_CALLS:
                self._verdicts.popitem(last=False)
        if refusal:
            raise RequestError(refusal.code, refusal.message, retry_after_s=refusal.retry_after_s)

    def open(self, call: Hashable) -> None:
        self._open_calls[call] += 1

    def close(self, call: Hashable, open_s: float) -> None:
        """End one request of a call, which was open for this long."""
        self._open_calls[call] -= 1
        if not self._open_calls[call]:
            del self._open_calls[call]
            self._call_s += (SMOOTHING if self._call_s else 1) * (open_s - self._call_s)

    def spend(self, tokens: int, now_s: float) -> None:
        """Fill the bucket for the time that has passed, and take tokens out. A negative number puts them back."""
        if capacity := self.settings.tokens_per_minute:
            filled = min(capacity, self._tokens + (now_s - self._filled_at_s) * capacity / 60)
            self._tokens, self._filled_at_s = min(capacity, filled - tokens), now_s

    def _refusal(self, input_tokens: int, now_s: float) -> RequestError | None:
        self.spend(0, now_s)
        limit, max_calls = self.settings.tokens_per_minute, self.settings.max_concurrency
        if limit and input_tokens > limit:
            message = (
                f"the request has {input_tokens:,} prompt tokens but this key may use {limit:,} a minute; "
                "send less, or have its tokens-per-minute raised"
            )
            return RequestError("request_too_large", message)
        if limit and input_tokens > self._tokens:
            wait_s = (input_tokens - self._tokens) * 60 / limit
            message = f"this key has used up its {limit:,} tokens a minute; retry in {wait_s:.1f} s"
            return RequestError("rate_limited", message, retry_after_s=wait_s)
        if max_calls and len(self._open_calls) >= max_calls:
            message = f"this key is at its max-concurrency of {max_calls:,}; retry when a request has ended"
            return RequestError("rate_limited", message, retry_after_s=self._call_s / len(self._open_calls) or 1.0)
        return None


class ClusterLimits:
    """Each tenant's limits, which count its calls to all the models together."""

    def __init__(self, settings: Mapping[str, TenantSettings] | None = None) -> None:
        self._settings = settings or {}
        self._limits: dict[str, TenantLimits] = {}

    def configure(self, settings: Mapping[str, TenantSettings]) -> None:
        self._settings = settings
        for name, limits in self._limits.items():
            limits.configure(settings.get(name, TenantSettings()))

    def of(self, name: str, now_s: float) -> TenantLimits:
        if name not in self._limits:
            self._limits[name] = TenantLimits(self._settings.get(name, TenantSettings()), now_s)
        return self._limits[name]
