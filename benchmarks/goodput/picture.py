"""Draw the grid's goodput against the ITL objective, with a panel for each workload."""

from collections.abc import Callable

from benchmarks.goodput.grid import ITL_STEPS, WORKLOADS, Cell
from clusterctl.bench.plot import Axis, ticks
from router.settings import Disaggregate

WIDTH, HEIGHT = 920, 310
PANEL_WIDTH, PANEL_GAP, LEFT, TOP, BOTTOM = 174, 48, 62, 66, 258
MODES: dict[Disaggregate, str] = {  # `auto` is drawn last, and so on top.
    "never": "never, at its best token budget",
    "always": "always, at its best split",
    "auto": "auto, from an even split",
}
# The picture has its own background, so it is legible on any page. Dashes tell the lines apart without their colours.
STYLE = """
rect { fill: #fff } .grid { stroke: #d8dee4 }
text { font-family: system-ui, sans-serif; font-size: 13px; fill: #1f2328; text-anchor: middle }
.start { text-anchor: start } .end { text-anchor: end } .title { font-weight: 600 }
polyline { fill: none; stroke: currentColor; stroke-width: 2 } circle { fill: currentColor }
.never { color: #b35c00; stroke-dasharray: 7 4 } .always { color: #00805c; stroke-dasharray: 2 3 }
.auto { color: #0969da }
@media (prefers-color-scheme: dark) {
  rect { fill: #0d1117 } .grid { stroke: #30363d } text { fill: #e6edf3 }
  .never { color: #f0a43c } .always { color: #3fcf9a } .auto { color: #58a6ff }
}
"""


def draw(goodput: Callable[[Cell, Disaggregate], float], workers: int, ttft_prompts: int) -> str:
    """Return an SVG file."""
    x_label = f"ITL objective, in decode steps of a lone stream ({workers} simulated workers; "
    x_label += f"TTFT objective of {ttft_prompts} lone prompts)"
    marks = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" rx="6"/>',
        f'<text x="{WIDTH / 2}" y="{HEIGHT - 12}">{x_label}</text>',
        f'<text transform="translate(20 {(TOP + BOTTOM) / 2}) rotate(-90)">Goodput, requests/s</text>',
    ]
    for index, (mode, label) in enumerate(reversed(MODES.items())):
        left = 110 + 240 * index
        marks.append(f'<polyline class="{mode}" points="{left},20 {left + 30},20"/>')
        marks.append(f'<text class="start" x="{left + 38}" y="24">{label}</text>')
    for index, workload in enumerate(WORKLOADS):
        cells = [Cell(workers, workload, steps, ttft_prompts) for steps in sorted(ITL_STEPS)]
        rates = {mode: [goodput(cell, mode) for cell in cells] for mode in MODES}
        marks += _panel(workload, rates, LEFT + index * (PANEL_WIDTH + PANEL_GAP))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" role="img">'
    title = "<title>The goodput of auto, always and never against the ITL objective</title>"
    return "\n".join([head, title, f"<style>{STYLE}</style>", *marks, "</svg>\n"])


def _panel(title: str, rates: dict[Disaggregate, list[float]], left: int) -> list[str]:
    steps = sorted(ITL_STEPS)
    y_ticks = ticks(Axis(""), [rate for line in rates.values() for rate in line])
    xs = [round(left + PANEL_WIDTH * (each - steps[0]) / (steps[-1] - steps[0]), 1) for each in steps]

    def y(rate: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * rate / y_ticks[-1], 1)

    marks = [f'<text class="title" x="{left + PANEL_WIDTH / 2}" y="{TOP - 12}">{title}</text>']
    for tick in y_ticks:
        marks.append(f'<path class="grid" d="M{left} {y(tick)}h{PANEL_WIDTH}"/>')
        marks.append(f'<text class="end" x="{left - 8}" y="{y(tick) + 4}">{tick:g}</text>')
    marks += [f'<text x="{x}" y="{BOTTOM + 18}">{each}</text>' for x, each in zip(xs, steps, strict=True)]
    for mode, line in rates.items():
        places = [(x, y(rate)) for x, rate in zip(xs, line, strict=True)]
        marks.append(f'<polyline class="{mode}" points="{" ".join(f"{a},{b}" for a, b in places)}"/>')
        marks += [f'<circle class="{mode}" cx="{a}" cy="{b}" r="3"/>' for a, b in places]
    return marks
