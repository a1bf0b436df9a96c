"""The latency objectives of a cluster, or of one request."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Objectives:
    """The times that a request should keep within. None sets no limit."""

    ttft_s: float | None = None  # the time to the first token
    tpot_s: float | None = None  # the mean gap between its tokens
    itl_s: float | None = None  # the mean of its slowest tenth of gaps

    @property
    def limits_gaps(self) -> bool:
        return bool(self.tpot_s or self.itl_s)

    def over(self, defaults: "Objectives") -> "Objectives":
        """Fill in what is not set. The two limits on gaps are taken together, from one side or the other."""
        gaps = self if self.limits_gaps else defaults
        return Objectives(self.ttft_s or defaults.ttft_s, gaps.tpot_s, gaps.itl_s)
