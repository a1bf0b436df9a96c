"""How many drafted tokens pay, from their chances and the measured cost of a row. It has no I/O and no clock."""

import math
from collections.abc import Sequence
from statistics import fmean

_OCTAVES = 32  # of the number of rows
_PRIOR_KNEE_ROWS = 16  # Until it has measured, the cost takes a step to be bound by memory up to about this many rows.
_TIMING_NOISE = 0.08  # The log of the ratio of two equal steps' times has about this standard deviation.
_PRIOR_VARIANCE = 0.02
_FORGETTING = 0.003
_MIN_SLOPE = 0.01
_MAX_SLOWDOWN = 0.6  # of a lone stream's step, by drafts. In a batch it is less, as they delay the others.


class StepCost:
    """How a step's time grows with its rows, learnt as one slope of log time for each doubling of the rows.

    A slope of 0 is a step bound by memory, and 1 is one bound by compute. Only the ratio of two consecutive steps is
    used, so that a change of the machine's speed, of the cores or of the contexts teaches nothing.
    """

    def __init__(self) -> None:
        middles = [2 ** (octave + 0.5) for octave in range(_OCTAVES)]
        self._priors = [max(_MIN_SLOPE, rows**2 / (rows**2 + _PRIOR_KNEE_ROWS**2)) for rows in middles]
        self._slopes = self._priors.copy()
        self._variances = [_PRIOR_VARIANCE] * _OCTAVES
        self._last = (0, 0, 0.0)  # the last step's rows without drafts, its rows with them, and its time

    def growth(self, rows: int) -> float:
        """Return by what factor one more row lengthens a step of `rows` rows."""
        return math.pow(1 + 1 / rows, self._slopes[rows.bit_length() - 1])

    def ratio(self, rows: int, other_rows: int) -> float:
        """Return the time of a step of `rows` rows, in steps of `other_rows` rows."""
        return math.exp(sum(self._slopes[octave] * width for octave, width in _log_widths(other_rows, rows).items()))

    def observe(self, plain_rows: int, rows: int, seconds: float) -> None:
        """Take the time of a step that had `plain_rows` rows before its drafts, by a Kalman filter for each slope."""
        last_plain_rows, last_rows, last_s = self._last
        self._last = plain_rows, rows, seconds
        octave = plain_rows.bit_length() - 1
        # A slope that seems too steep stops the drafts that would correct it, so it drifts back to its prior.
        self._slopes[octave] -= _FORGETTING / 3 * max(0.0, self._slopes[octave] - self._priors[octave])
        if plain_rows != last_plain_rows or rows == last_rows or min(seconds, last_s) <= 0:
            return
        widths = _log_widths(last_rows, rows)
        variance = _TIMING_NOISE**2 + sum(self._variances[octave] * width**2 for octave, width in widths.items())
        limit = 1.5 * math.sqrt(variance)  # A step that the system interrupted must not count for much.
        error = max(-limit, min(math.log(seconds / last_s / self.ratio(rows, last_rows)), limit))
        for octave, width in widths.items():
            gain = self._variances[octave] * width / variance
            self._slopes[octave] = max(_MIN_SLOPE, min(self._slopes[octave] + gain * error, 1.0))
            settled = self._variances[octave] * (1 - gain * width)
            self._variances[octave] = settled + _FORGETTING * (_PRIOR_VARIANCE - settled)


def _log_widths(from_rows: int, to_rows: int) -> dict[int, float]:
    """Split the log of `to_rows / from_rows` among the octaves that lie between the two."""
    low, high = sorted((math.log2(from_rows), math.log2(to_rows)))
    unit = math.log(2) if to_rows > from_rows else -math.log(2)
    return {octave: unit * (min(high, octave + 1) - max(low, octave)) for octave in range(int(low), math.ceil(high))}


def break_even_chance(cost: StepCost, plain_rows: int) -> float:
    """Return the chance below which no drafted token pays, in a step that has `plain_rows` rows already."""
    return plain_rows * (cost.growth(plain_rows) - 1)


def draft_lengths(chances: Sequence[Sequence[float]], cost: StepCost, plain_rows: int, spare_rows: int) -> list[int]:
    """Return how many tokens of each proposal give the most expected tokens for the step's time."""
    likeliest = sorted(((chance, index) for index, own in enumerate(chances) for chance in own), reverse=True)
    max_time = 1 + _MAX_SLOWDOWN / math.sqrt(plain_rows)
    tokens, time = float(plain_rows), 1.0  # of the step so far, whose time without drafts is 1
    best_rate, best_count = tokens, 0
    for count, (chance, _) in enumerate(likeliest[:spare_rows], 1):
        tokens += chance
        time *= cost.growth(plain_rows + count - 1)
        if time > max_time:
            break
        if tokens / time > best_rate:
            best_rate, best_count = tokens / time, count
    lengths = [0] * len(chances)
    for _, index in likeliest[:best_count]:
        lengths[index] += 1
    return lengths


class DraftModelCost:
    """The learnt cost of a pass of the draft model, and the speed-up that one more pass must beat."""

    def __init__(self, relative_size: float) -> None:
        """`relative_size` is the size of the draft model's weights, as a fraction of the served model's."""
        self._prior = self._pass_time = 1.2 * relative_size  # the time of a pass, in steps without drafts
        self._tokens = self._time = 1.0  # of a recent step, in those of a step without drafts

    def prices(self, cost: StepCost, plain_rows: int) -> tuple[float, float]:
        """Return the tokens that could be had in the time of one more verified row, and in that of one pass."""
        speed_up = max(1.0, self._tokens / self._time)
        return break_even_chance(cost, plain_rows) * speed_up, plain_rows * self._pass_time * speed_up

    def observe(self, tokens: float, seconds: float, plain_s: float, pass_s: list[float]) -> None:
        """Take a step's tokens for each plain row, its time with and without drafts, and the times of its passes."""
        if plain_s <= 0:
            return
        if pass_s:
            self._pass_time += (min(fmean(pass_s) / plain_s, 2 * self._pass_time) - self._pass_time) / 10
        else:  # A cost that seems too high stops the passes that would correct it.
            self._pass_time -= max(0.0, self._pass_time - self._prior) / 100
        self._tokens += (tokens - self._tokens) / 30
        self._time += ((seconds + sum(pass_s)) / plain_s - self._time) / 30
