"""Draw line and dot plots as inline SVG."""

import math
from collections.abc import Sequence
from functools import partial
from html import escape
from typing import Literal, NamedTuple

_WIDTH, _HEIGHT = 520, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 496, 12, 254


class Series(NamedTuple):
    """One set of points, and how they are drawn."""

    points: Sequence[tuple[float, float]]
    color: str
    style: Literal["line", "dots", "both"]


class Axis(NamedTuple):
    """One axis of a plot."""

    label: str
    log: bool = False
    top: float | None = None  # of a linear axis; None fits the values
    objective: float | None = None  # drawn as a dashed line


def _position(marks: Sequence[float], log: bool, start: float, end: float, value: float) -> float:
    """Return where a value lies along an axis that has these ticks, and runs from `start` to `end`."""
    low, high = marks[0], marks[-1]
    share = math.log(max(value, low) / low, high / low) if log else value / high
    return round(start + share * (end - start), 1)


def ticks(axis: Axis, values: Sequence[float]) -> list[float]:
    """Choose a few round numbers that span the values and the objective."""
    positive = [value for value in (*values, axis.objective) if value] or [1.0]
    low, high = min(positive), axis.top or max(positive)
    if not axis.log:
        step = next(number for number in _round_numbers(high / 10, high, (1, 2, 5)) if number * 6 >= high)
        return [step * index for index in range(math.ceil(high / step) + 1)]
    numbers = _round_numbers(low, high, (1, 2, 5) if high / low < 100 else (1,))
    first = max(number for number in numbers if number <= low)
    last = min(number for number in numbers if number >= high and number > first)
    return [number for number in numbers if first <= number <= last]


def _round_numbers(low: float, high: float, leads: Sequence[int]) -> list[float]:
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    return [lead * 10.0**power for power in powers for lead in leads]


def plot(series: Sequence[Series], x_axis: Axis, y_axis: Axis) -> str:
    points = [point for one in series for point in one.points]
    x_ticks = ticks(x_axis, [point[0] for point in points])
    y_ticks = ticks(y_axis, [point[1] for point in points])
    x = partial(_position, x_ticks, x_axis.log, _LEFT, _RIGHT)
    y = partial(_position, y_ticks, y_axis.log, _BOTTOM, _TOP)
    x_label, y_label = escape(x_axis.label), escape(y_axis.label)
    marks = [
        f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 8}">{x_label}</text>',
        f'<text transform="translate(12 {(_TOP + _BOTTOM) / 2}) rotate(-90)">{y_label}</text>',
    ]
    for tick in x_ticks:
        marks.append(f'<path class="grid" d="M{x(tick)} {_TOP}V{_BOTTOM}"/>')
        marks.append(f'<text x="{x(tick)}" y="{_BOTTOM + 17}">{tick:,.7g}</text>')
    for tick in y_ticks:
        marks.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_RIGHT}"/>')
        marks.append(f'<text class="left" x="{_LEFT - 6}" y="{y(tick) + 4}">{tick:,.7g}</text>')
    if x_axis.objective:
        marks.append(f'<path class="objective" d="M{x(x_axis.objective)} {_TOP}V{_BOTTOM}"/>')
    if y_axis.objective:
        marks.append(f'<path class="objective" d="M{_LEFT} {y(y_axis.objective)}H{_RIGHT}"/>')
    for one in series:
        places = [(x(across), y(up)) for across, up in one.points]
        if one.style != "dots":
            marks.append(f'<polyline stroke="{one.color}" points="{" ".join(f"{a},{b}" for a, b in places)}"/>')
        if one.style != "line":
            marks += [f'<circle fill="{one.color}" cx="{a}" cy="{b}" r="3"/>' for a, b in places]
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{y_label} by {x_label}">{"".join(marks)}</svg>'
    )
