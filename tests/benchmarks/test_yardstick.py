import asyncio
import json
import shutil
import sys
import time

import psutil
import pytest

from benchmarks.yardstick import report, servers, workloads
from benchmarks.yardstick.__main__ import parse, prepare, prepare_peak, run_rounds
from benchmarks.yardstick.clusterctl_engine import engine_options, sizes
from benchmarks.yardstick.model import Model
from benchmarks.yardstick.peers import Peers
from benchmarks.yardstick.report import Results, Run
from benchmarks.yardstick.servers import HttpServer, InProcess, Round
from llm_engine.planning.plan import plan_engine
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

    figures, bodies = measure(paced, [*workloads.FIXED.values(), mixed])

    shapes = [(len(body["prompt"]), body["max_tokens"]) for body in bodies]
    assert shapes[:84] == [(128, 64)] * 3 + [(128, 128)] * 64 + [(32, 4000)] * 8 + [(1536, 4)] * 5 + [(1560, 4)] * 4
    assert shapes[84] == (7680, 64)
    assert sorted(shapes[85:]) == [(128, 128)] * 45 + [(1536, 32)] * 15
    assert len({tuple(body["prompt"][:32]) for body in bodies}) == len(bodies) - 3  # Only `prefix` shares one.
    assert figures["mixed.met_percent"] == 100
    assert set(figures) == {
        name for name in report.ROWS if not name.startswith(("divergence", "memory", "peak", "share"))
    }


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


def peak_run(integer_gop_per_s, read_gb_per_s):
    return Run("peak", 1, {"peak.integer_gop_per_s": integer_gop_per_s, "peak.read_gb_per_s": read_gb_per_s})


def test_a_share_is_taken_of_the_peak_rates_on_either_side_of_its_turn():
    model_sizes = {"memory.active_weights_mb": 1000, "memory.token_kv_bytes": 100_000}
    times = {"single.token_ms": 25, "long.token_ms": 89, "prefix.cold_first_token_ms": 4000}
    runs = [peak_run(1, 1), Run("ours", 1, model_sizes), peak_run(1, 1), Run("peer", 1, times)]
    runs += [peak_run(1500, 40), Run("ours", 2, times), peak_run(2500, 60)]
    results = Results("tiny", "two cores", "", runs, cold_prompt_operations=6e12)

    assert results.median("ours", "share.prefill_percent") == pytest.approx(75)  # 1,500 of 2,000 GOP/s
    assert results.median("ours", "share.decode_percent") == pytest.approx(80)  # 40 of 50 GB/s
    assert results.median("ours", "share.attention_percent") == pytest.approx(24)  # 768 MB in 64 ms is 12 GB/s.
    assert results.median("peer", "share.decode_percent") is None


def test_attention_has_no_share_if_the_long_context_was_no_slower():
    figures = {"memory.token_kv_bytes": 100_000, "single.token_ms": 25, "long.token_ms": 25}
    results = Results("tiny", "two cores", "", [peak_run(1500, 40), Run("ours", 1, figures)])
    assert results.median("ours", "share.attention_percent") is None


@pytest.fixture
def tiny(tmp_path):
    """A Llama of two layers, whose output head is not its embedding table."""
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=2, tie_word_embeddings=False, **shape)
    llama = LlamaForCausalLM(config)
    llama.save_pretrained(tmp_path / "tiny")
    return Model.fetch(str(tmp_path / "tiny")), llama


def test_a_prompts_operations_are_those_of_the_layers_matrices_and_of_causal_attention(tiny):
    model, llama = tiny
    weights = sum(weight.numel() for weight in llama.model.layers.parameters() if weight.dim() == 2)
    pairs, operations_per_pair = 100 * 100 / 2, 2 * 2 * 64  # A score and a weighted value, over all heads
    assert model.prefill_operations(100) == 2 * 100 * weights + 2 * pairs * operations_per_pair


def test_a_token_reads_every_weight_but_the_embedding_table(tiny):
    model, llama = tiny
    figures = sizes(plan_engine(engine_options(["--model", str(model.folder), "--dtype", "float32"])))
    assert figures["memory.active_weights_mb"] == 4 * llama.num_parameters(exclude_embeddings=True) / 1e6
    assert figures["memory.token_kv_bytes"] == 2 * 2 * 32 * 4  # layers, K and V, channels, bytes


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in report.instruction_sets() or not shutil.which("cc"), reason="needs AVX2 and cc")
def test_the_peak_program_gives_both_rates(tmp_path):
    figures = {}
    servers.peak(tmp_path).run(Round(1, {}), tmp_path / "log", figures.update)
    assert set(figures) == {name for name in report.ROWS if name.startswith("peak")}
    assert min(figures.values()) > 0


def test_without_a_compiler_the_peak_rates_are_left_out_with_a_reason(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert prepare_peak(tmp_path) is None
    assert "there is no C compiler" in capsys.readouterr().err


def test_baselines_take_names_and_flags_and_a_bare_python_is_called_baseline(tiny, tmp_path):
    model, _ = tiny
    bare, old = tmp_path / "a=b c", tmp_path / "old"
    bare.touch()
    old.touch()
    flags = ["--baseline", str(bare), "--baseline", f"old={old} --speculate off --dtype=float32"]

    chosen = prepare(parse([*flags, "--servers", "baseline,old", "--no-limits"]), model)

    up = ["-m", "clusterctl", "up", "--model", model.folder]
    assert chosen["baseline"].command[:7] == [bare, *up, "--grpc-port"]
    assert chosen["old"].command[:9] == [old, *up, "--speculate", "off", "--dtype=float32"]


@pytest.mark.parametrize(
    "flags",
    [["--baseline", "/a", "--baseline", "/b"], ["--baseline", "a=/a", "--variant", "a="], ["--baseline", "peak=/a"]],
)
def test_two_servers_cannot_share_a_name(flags, capsys):
    with pytest.raises(SystemExit):
        parse(flags)
    assert "is taken" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"), [("x=", "lacks a Python"), ('"a', "a closing quote"), ("old=/a", "add that name to --servers")]
)
def test_a_baseline_that_cannot_run_is_refused_with_the_cause(text, cause, capsys):
    with pytest.raises(SystemExit):
        parse(["--baseline", text])
    assert cause in capsys.readouterr().err


def test_a_gguf_file_that_exists_is_served_without_llama_cpp(tiny, tmp_path):
    model, _ = tiny
    file = tmp_path / "peers/gguf/tiny-Q4_K_M.gguf"
    file.parent.mkdir(parents=True)
    file.touch()
    assert file in servers.named("clusterctl-Q4_K_M", model, Peers(tmp_path / "peers"), None).server.command


def test_the_divergence_is_measured_with_the_flags_of_up():
    options = engine_options(["--model", "some/model", "--quantization", "int4", "--prefill-tp", "2"])
    assert (options.model, options.quantization, options.prefill_tp) == ("some/model", "int4", 1)


def test_rounds_alternate_and_a_failing_server_is_stopped_and_costs_only_its_turn(tmp_path):
    output = tmp_path / "results.json"

    def printing(figures):
        return [sys.executable, "-c", f"print({json.dumps(figures)!r})"]

    peak = InProcess(lambda turn: printing(peak_run(1000, 10 * turn.number).figures))
    limit = InProcess(lambda turn: printing({"single.token_ms": 40 / turn.read_gb_per_s}))
    chosen = {"limit": limit, "refuses": HttpServer([sys.executable, "-c", SERVE], "/ready")}

    run_rounds(parse(["--rounds", "2", "--output", str(output)]), chosen, peak, Results("tiny", "two cores", ""))

    saved = report.load(output)
    assert [run.server for run in saved.runs[::2]] == ["peak"] * 6
    assert [run.server for run in saved.runs[1::2]] == ["limit", "refuses", "limit", "refuses", "limit"]
    assert [bool(run.error) for run in saved.runs[1::2]] == [False, True, False, True, False]
    assert saved.median("limit", "single.token_ms") == 2
    assert not psutil.pid_exists(int((tmp_path / "results.logs/refuses-2.log").read_text().split()[0]))
