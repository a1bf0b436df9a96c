"""From objectives to the longest step that meets them, and from measured costs to the default objectives."""

from math import inf

from llm_engine.spec.costs import StepCosts
from llm_engine.spec.objectives import Objectives

TYPICAL_OUTPUT_TOKENS = 128
"""An answer may end long before its `max_tokens`, so no more than this many are counted on."""
MARGIN = 0.98

EFFICIENT_STEPS = 10
"""A step that takes this many times its fixed cost is within a tenth of the worker's highest throughput."""
DEFAULT_PROMPTS, DEFAULT_PROMPT_TOKENS = 5, 2048
LEAST_DEFAULTS = Objectives(ttft_s=1.0, itl_s=0.05)
"""Nobody notices less, so the defaults give up no throughput for it."""


def default_objectives(costs: StepCosts) -> Objectives:
    """Return the objectives for a user who gave none: five lone prompts of 2,048 tokens, and ten lone steps."""
    ttft_s = DEFAULT_PROMPTS * (costs.step_s + costs.prompt_s(0, DEFAULT_PROMPT_TOKENS))
    itl_s = EFFICIENT_STEPS * costs.decode_s(1, 0)
    return Objectives(_rounded(ttft_s, LEAST_DEFAULTS.ttft_s), itl_s=_rounded(itl_s, LEAST_DEFAULTS.itl_s))


def step_limit_s(objectives: Objectives, output_tokens: int, slowdown: float, handoff_s: float | None) -> float:
    """Return the longest predicted step with which a stream meets its objectives.

    After a hand-off the first gap also holds the transfer and the rest of a step, which the other gaps make up for.
    """

    def limit_s(mean_s: float | None, gaps: int) -> float:
        if mean_s is None:
            return inf
        return mean_s if handoff_s is None else (gaps * mean_s - handoff_s) / (gaps + 1)

    gaps = max(1, min(output_tokens, TYPICAL_OUTPUT_TOKENS) - 1)
    return MARGIN * min(limit_s(objectives.tpot_s, gaps), limit_s(objectives.itl_s, max(1, gaps // 10)) / slowdown)


def _rounded(seconds: float, least_s: float | None) -> float:
    return max(float(f"{seconds:.2g}"), least_s or 0.0)
