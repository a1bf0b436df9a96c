"""How quickly KV moves to or from a store, as the workers have timed it."""

_KEPT = 0.7  # of the earlier transfers' weight, with each new one
_HALF_LIFE_S = 60.0
_PRIOR_BYTES = 1 << 16
_CONCLUSIVE_S = 0.5
"""A shorter transfer may only have been interrupted, so it counts as no slower than the one before it."""


class TransferSpeed:
    """A mean that favours recent transfers. Without any it tends to no time, so a store that was slow is retried."""

    def __init__(self) -> None:
        self._seconds = self._bytes = self._at_s = self._last_byte_s = 0.0

    def observe(self, size_bytes: int, seconds: float, now_s: float) -> None:
        counted_s = seconds if seconds > _CONCLUSIVE_S else min(seconds, size_bytes * self._last_byte_s)
        self._last_byte_s = seconds / size_bytes
        self._seconds = _KEPT * self._seconds * self._freshness(now_s) + counted_s
        self._bytes = _KEPT * self._bytes + size_bytes
        self._at_s = now_s

    def byte_s(self, now_s: float) -> float:
        return self._seconds * self._freshness(now_s) / (self._bytes + _PRIOR_BYTES)

    def _freshness(self, now_s: float) -> float:
        return float(0.5 ** ((now_s - self._at_s) / _HALF_LIFE_S))
