import asyncio
import sys
import time

import psutil
import pytest

from benchmarks.yardstick import report, workloads
from benchmarks.yardstick.__main__ import parse, run_rounds
from benchmarks.yardstick.clusterctl_engine import engine_options
from benchmarks.yardstick.report import Results, Run
from benchmarks.yardstick.servers import HttpServer, InProcess
from tests.support.scripted_server import scripted_server, whole_answer

SERVE = """
import http.server, os, sys
print(os.getpid(), flush=True)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "refuses"}]}')

    def log_message(self, *_):
        pass

http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def measure(script, chosen):
    figures = {}
    with scripted_server(script) as (url, received):
        asyncio.run(workloads.measure(url, chosen, 0, figures.update))
    return figures, [body for _, _, body in received[4:]]


def paced(body):
    for event in whole_answer(body):
        time.sleep(0.01 if body["max_tokens"] == 4000 else 0)
        yield event


@pytest.mark.slow
def test_the_workloads_send_their_fixed_requests_and_fill_the_tables_rows():
    def mixed(client):
        return workloads.mixed(client, rate=1000, first_token_ms=1e9, gap_ms=1e9)

    figures, bodies = measure(paced, [*workloads.USUAL.values(), mixed])

    shapes = [(len(body["prompt"]), body["max_tokens"]) for body in bodies]
    assert shapes[:84] == [(128, 64)] * 3 + [(128, 128)] * 64 + [(32, 4000)] * 8 + [(1536, 4)] * 5 + [(1560, 4)] * 4
    assert sorted(shapes[84:]) == [(128, 128)] * 45 + [(1536, 32)] * 15
    assert len({tuple(body["prompt"][:32]) for body in bodies}) == len(bodies) - 3  # Only `prefix` shares one.
    assert figures["mixed.met_percent"] == 100
    assert set(figures) == {name for name in report.ROWS if not name.startswith(("divergence", "memory"))}


def test_a_short_stream_is_an_error_and_not_a_fast_run():
    with pytest.raises(RuntimeError, match="asked for 64 tokens, got 8"):
        measure(lambda body: whole_answer(body | {"max_tokens": 8}), [workloads.single])


def test_the_table_holds_medians_and_names_failures():
    runs = [Run("ours", n, {"single.token_ms": ms}) for n, ms in enumerate([9, 2000, 1234.56], 1)]
    runs += [Run("peer", 1, {"divergence.kl": 0.00421}), Run("peer", 2, error="it broke")]
    assert report.markdown(Results("tiny", "two cores", "", runs)).splitlines() == [
        "These are medians for tiny on two cores.",
        "",
        "| Workload | Figure | ours | peer |",
        "| --- | --- | --- | --- |",
        "| single | ms per token | 1,234.6 |  |",
        "| divergence | KL divergence from float32 |  | 0.0042 |",
        "|  | runs | 3 | 1 |",
        "",
        "peer failed in round 2: it broke",
    ]


def test_the_time_to_read_a_mixtures_active_weights_follows_from_the_machines_median_rate():
    runs = [Run("limit", n, {"memory.read_gb_per_s": rate}) for n, rate in enumerate([20, 25, 60], 1)]
    runs += [Run("ours", 1, {"memory.active_weights_mb": 240})]
    assert "| memory | time to read those, ms |  | 9.6 |" in report.markdown(Results("tiny", "two cores", "", runs))


def test_the_divergence_is_measured_with_the_flags_of_up():
    options = engine_options(["--model", "some/model", "--quantization", "int4", "--prefill-tp", "2"])
    assert (options.model, options.quantization, options.prefill_tp) == ("some/model", "int4", 1)


def test_rounds_alternate_and_a_failing_server_is_stopped_and_costs_only_its_turn(tmp_path):
    output = tmp_path / "results.json"
    limit = InProcess(lambda turn: [sys.executable, "-c", f"print('{{\"single.token_ms\": {turn.number}}}')"])
    chosen = {"limit": limit, "refuses": HttpServer([sys.executable, "-c", SERVE], "/ready")}

    run_rounds(parse(["--rounds", "2", "--output", str(output)]), chosen, Results("tiny", "two cores", ""))

    saved = report.load(output)
    assert [run.server for run in saved.runs] == ["limit", "refuses", "limit", "refuses", "limit"]
    assert [bool(run.error) for run in saved.runs] == [False, True, False, True, False]
    assert saved.median("limit", "single.token_ms") == 2
    assert not psutil.pid_exists(int((tmp_path / "results.logs/refuses-2.log").read_text().split()[0]))
