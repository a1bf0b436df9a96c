"""Read a call's own objectives and its fairness id from llm-d's HTTP headers, or gRPC metadata of the same names."""

from collections.abc import Iterable
from typing import NamedTuple

from llm_engine.spec.errors import RequestError
from llm_engine.spec.objectives import Objectives

TTFT_HEADER = "x-llm-d-slo-ttft-ms"
TPOT_HEADER = "x-llm-d-slo-tpot-ms"
FAIRNESS_HEADER = "x-llm-d-inference-fairness-id"
MAX_OBJECTIVE_MS = 10**10  # as long as any time of `up`
MAX_FAIRNESS_ID_BYTES = 256  # A header is read with one character for each byte.


class SchedulingHeaders(NamedTuple):
    objectives: Objectives
    fairness_id: str


def read_headers(headers: Iterable[tuple[str, str]]) -> SchedulingHeaders:
    """Read pairs of a lower-case name and a value, or raise RequestError. An empty value counts as left out."""
    given = dict.fromkeys((TTFT_HEADER, TPOT_HEADER, FAIRNESS_HEADER), "")
    for name, value in headers:
        if name in given and (value := value.strip()):
            # A gateway that adds a header beside the client's must not have the client's win.
            if given[name] not in ("", value):
                raise RequestError("invalid_request", f"{name} is given twice, with different values; send one", name)
            given[name] = value
    if len(given[FAIRNESS_HEADER]) > MAX_FAIRNESS_ID_BYTES:
        message = f"{FAIRNESS_HEADER} is over the limit of {MAX_FAIRNESS_ID_BYTES} bytes; shorten it"
        raise RequestError("invalid_request", message, FAIRNESS_HEADER)
    objectives = Objectives(_seconds(TTFT_HEADER, given[TTFT_HEADER]), _seconds(TPOT_HEADER, given[TPOT_HEADER]))
    return SchedulingHeaders(objectives, given[FAIRNESS_HEADER])


def _seconds(name: str, text: str) -> float | None:
    """Return an objective in seconds. As in llm-d, 0 sets none."""
    try:
        if (time_ms := float(text or 0)) == 0:
            return None
        if 1 <= time_ms <= MAX_OBJECTIVE_MS:
            return time_ms / 1e3
    except ValueError:
        pass
    remedy = f"give milliseconds from 1 to {MAX_OBJECTIVE_MS:,} without a unit, such as 200, or 0 for none"
    raise RequestError("invalid_request", f"{name} cannot be {text!r:.80}; {remedy}", name)
