"""Render the HTML report, which is one file with no script and nothing to fetch."""

from collections.abc import Sequence
from itertools import cycle

from jinja2 import Environment

from clusterctl.bench.plot import Axis, Series, plot
from clusterctl.bench.results import BenchReport, LatencySlos, Result, Run
from clusterctl.bench.search import GOOD_SHARE
from clusterctl.bench.summary import details, overview

_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7b3294", "#8c6d31", "#555555", "#b5b500", "#00c0b0")
_FAILED_COLOR = "#d62728"

_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>clusterctl bench: {{ overview.title }}</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; border-top: 1px solid #ccd2dc; margin-top: 2em; padding-top: 1em }
h1, h2, p { overflow-wrap: anywhere } p { margin: .3em 0 } .aside { color: #5b6575 }
.wide { overflow-x: auto } table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums }
th, td { text-align: right; padding: .25em .7em; border-bottom: 1px solid #e3e7ee }
th:first-child, td:first-child { text-align: left; padding-left: 0; white-space: nowrap }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); gap: 1em 2em }
figure { margin: 0 } figcaption { font-weight: 600 }
.legend { columns: 480px; list-style: none; padding: 0 }
svg text { font-size: 12px; fill: #5b6575; text-anchor: middle } svg .left { text-anchor: end }
.grid { stroke: #e3e7ee } .objective { stroke: #1c2330; stroke-dasharray: 5 4 }
polyline { fill: none; stroke-width: 2 } circle { fill-opacity: .75 }
</style>
{% macro body(section) %}
{% for line in section.lines %}<p>{{ line }}</p>{% endfor %}
{% for table in section.tables %}<div class="wide"><table>
<tr>{% for cell in table.head %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in table.rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</table></div>{% endfor %}
{% endmacro %}
{% macro grid(figures) %}<div class="plots">
{% for caption, svg in figures %}
<figure><figcaption>{{ caption }}</figcaption>{{ svg|safe }}</figure>{% endfor %}
</div>{% endmacro %}
<h1>{{ overview.title }}</h1>
<p class="aside">clusterctl bench, {{ report.started }}, seed {{ report.seed }}.
{% if report.objectives %}Dashed lines are the objectives.{% endif %}</p>
{{ body(overview) }}
{% if sections|length > 1 %}
<ul class="legend">{% for result, color in colored %}
<li><span style="color: {{ color }}">&#9632;</span> {{ result.name }}</li>{% endfor %}</ul>
{{ grid(shared) }}
{% endif %}
{% for section, figures in sections %}
<h2>{{ section.title }}</h2>
{{ body(section) }}
{{ grid(figures if sections|length > 1 else shared + figures) }}
{% endfor %}
</html>
"""


_Figure = tuple[str, str]  # its caption and its SVG


def render_page(report: BenchReport) -> str:
    objectives = report.objectives or LatencySlos()
    colored = list(zip(report.results, cycle(_COLORS)))
    sections = [
        (details(result), _timelines(result.shown, color, objectives) if result.runs else [])
        for result, color in colored
    ]
    shared = _shared_figures([(result, color) for result, color in colored if result.runs], objectives)
    template = Environment(autoescape=True, trim_blocks=True).from_string(_TEMPLATE)
    return template.render(report=report, overview=overview(report), colored=colored, shared=shared, sections=sections)


def _shared_figures(colored: Sequence[tuple[Result, str]], objectives: LatencySlos) -> list[_Figure]:
    """Draw the plots that have a line for each result."""
    figures, searched = [], any(result.goodput for result, _ in colored)
    for caption, figure, limit_ms in _timings(objectives):
        series = [Series(_cumulative(result.shown, figure), color, "line") for result, color in colored]
        svg = plot(series, Axis("ms", log=True, objective=limit_ms), Axis("% of requests, at most this", top=100))
        figures.append((caption + (", at the goodput" if searched else ""), svg))
    if searched:
        series = [
            Series(sorted((run.load.rate or 0, 100 * (run.met_share or 0)) for run in result.runs), color, "both")
            for result, color in colored
        ]
        svg = plot(series, Axis("requests/s", log=True), Axis("% of requests", top=100, objective=100 * GOOD_SHARE))
        figures.insert(0, ("Requests that met the objectives", svg))
    return figures


def _timelines(run: Run, color: str, objectives: LatencySlos) -> list[_Figure]:
    """Draw each request's times against the moment at which it was sent."""
    figures = []
    failed = Series([(record.sent_s, 0) for record in run.records if record.error], _FAILED_COLOR, "dots")
    for caption, figure, limit_ms in _timings(objectives):
        points = [(record.sent_s, ms) for record in run.records if (ms := getattr(record, figure)) is not None]
        svg = plot([Series(points, color, "dots"), failed], Axis("sent at, s"), Axis("ms", objective=limit_ms))
        figures.append((f"{caption}, request by request" + (" (red: failed)" if run.failed else ""), svg))
    return figures


def _timings(objectives: LatencySlos) -> list[tuple[str, str, float | None]]:
    """List each plotted time: its caption, its field in a record and its objective."""
    return [
        ("Time to first token (TTFT)", "ttft_ms", objectives.ttft_ms),
        ("Time per output token (TPOT)", "token_ms", objectives.tpot_ms),
        ("Inter-token latency (ITL), slowest tenth", "slow_gap_ms", objectives.itl_ms),
    ]


def _cumulative(run: Run, figure: str) -> list[tuple[float, float]]:
    """Return the points of a cumulative distribution, which stops short of 100% by the requests that failed."""
    times_ms = sorted(ms for record in run.records if (ms := getattr(record, figure)) is not None)
    total = len(times_ms) + run.failed
    return [(ms, 100 * (rank + step) / total) for rank, ms in enumerate(times_ms) for step in (0, 1)]
