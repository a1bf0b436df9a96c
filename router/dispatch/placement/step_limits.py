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
LEAST_TTFT_S, LEAST_ITL_S = 1.0, 0.05
"""Nobody notices less, so the defaults give up no throughput for it."""


def default_objectives(costs: StepCosts, earlier: Objectives) -> Objectives:
    """Return the objectives for a user who gave none: five lone prompts of 2,048 tokens, and ten lone steps."""
    ttft_s = DEFAULT_PROMPTS * (costs.step_s + costs.prompt_s(0, DEFAULT_PROMPT_TOKENS))
    itl_s = EFFICIENT_STEPS * costs.decode_s(1, 0)
    return Objectives(
        _settled(max(ttft_s, LEAST_TTFT_S), earlier.ttft_s), itl_s=_settled(max(itl_s, LEAST_ITL_S), earlier.itl_s)
    )


def step_limit_s(
    objectives: Objectives, output_tokens: int, slowdown: float, handoff_s: float | None, awaited_steps: float = 1.0
) -> float:
    """Return the longest predicted step with which a stream meets its objectives.

    After a hand-off the first gap also holds the transfer, and `awaited_steps` of the step that is under way. The
    other gaps make up for that.
    """

    def limit_s(mean_s: float | None, gaps: int) -> float:
        if mean_s is None:
            return inf
        return mean_s if handoff_s is None else (gaps * mean_s - handoff_s) / (gaps + awaited_steps)

    gaps = max(1, min(output_tokens, TYPICAL_OUTPUT_TOKENS) - 1)
    return MARGIN * min(limit_s(objectives.tpot_s, gaps), limit_s(objectives.itl_s, max(1, gaps // 10)) / slowdown)


def _settled(seconds: float, earlier_s: float | None) -> float:
    """Round a default, or keep the earlier one unless the costs have changed by half."""
    return earlier_s if earlier_s and 2 / 3 < seconds / earlier_s < 3 / 2 else float(f"{seconds:.2g}")
