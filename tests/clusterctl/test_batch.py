"""`clusterctl batch` runs against a scripted server for what no cluster does on demand, and against a real cluster."""

import json
import shutil
import signal
import ssl
import subprocess
import threading
import time
import tracemalloc
from collections import Counter
from contextlib import closing, contextmanager
from itertools import groupby

import httpx
import psutil
import pytest
import xxhash
from openai.types.chat import ChatCompletion

from clusterctl.batch import lines, runner
from clusterctl.batch.backlog import Backlog
from clusterctl.batch.results import open_results
from clusterctl.batch.session import run_batch
from clusterctl.bench.client import Server
from clusterctl.bench.target import cluster_server
from clusterctl.errors import UsageError
from clusterctl.launch.processes import ProcessId
from clusterctl.launch.state import ClusterState, Serving, StateFolder
from llm_engine.weights_id import WEIGHTS_HEADER
from tests.support.clusters import COMMAND, run_cli, wait_until
from tests.support.doc_examples import run_examples
from tests.support.scripted_server import scripted_server


def request(custom_id, prompt=None, **body):
    body = {"prompt": prompt or custom_id} | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body})


def echo(body):
    return 200, json.dumps({"choices": [{"text": body["prompt"]}], "usage": {"completion_tokens": 1}})


def refusal(status, code):
    return status, json.dumps({"error": {"code": code, "message": f"it was {code}"}})


class Batch:
    def __init__(self, folder):
        self.source, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, *texts):
        self.source.write_text("\n".join(texts) + "\n", errors="surrogateescape")

    def run(self, script=echo, concurrency=None, weights=lambda body: "base"):
        """Returns the bodies that were sent."""
        with scripted_server(script, headers=lambda body: {WEIGHTS_HEADER: weights(body)}) as (url, received):
            run_batch(self.source, self.output, Server(url), concurrency, 60)
        return [body for _, _, body in received]

    def results(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def answers(self):
        return sorted((each["custom_id"], each["response"]["body"]["choices"][0]["text"]) for each in self.results())


@pytest.fixture
def batch(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "POLL_S", 0.005)
    monkeypatch.setattr(runner, "RETRY_S", 0.005)
    return Batch(tmp_path)


def test_lines_go_unstreamed_and_below_interactive_priority(batch, capsys):
    batch.write(request("a", stream=True, stream_options={}), request("b", "é\u2028", priority=-1))
    assert batch.run(concurrency=1) == [{"prompt": "a", "priority": 100}, {"prompt": "é\u2028", "priority": -1}]
    assert batch.answers() == [("a", "a"), ("b", "é\u2028")]
    assert "2/2 lines done, 0 failed" in capsys.readouterr().err
    assert batch.run() == []
    assert capsys.readouterr().err == "2/2 lines done, 0 failed\n"


def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing(batch):
    batch.source.write_text(f"\ufeff{request('a')}\r\n \r\n\ufeff{request('b')}")
    batch.run()
    assert batch.answers() == [("a", "a"), ("b", "b")]


def test_half_a_surrogate_pair_is_replaced_and_a_stored_refusal_of_it_is_still_its_result(batch):
    batch.write(line := request("a", "cut \ud83d"))
    assert [body["prompt"] for body in batch.run()] == ["cut \ufffd"]
    refused = {"id": f"batch_req_1_{xxhash.xxh3_64_hexdigest(line.encode())}", "custom_id": "a", "response": None}
    batch.output.write_text(json.dumps(refused | {"error": {"code": "invalid_request"}}) + "\n")
    assert batch.run() == []


def test_each_bad_line_gets_its_own_error_once(batch, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARS", 5000)
    monkeypatch.setattr(lines, "MAX_IMAGE_BODY_BYTES", 1000)
    bad = [
        ("words", None, "not valid JSON"),
        ("words", None, "not valid JSON"),
        ("[1]", None, "must be a JSON object"),
        ("[" * 4000, None, "line 4"),
        (request(7), None, "custom_id must be a string"),
        (request("cut")[:-9], "cut", "not valid JSON"),
        (request("get").replace("POST", "GET"), "get", "method must be POST"),
        (request("url").replace("/v1", "@127.0.0.1:1/v1"), "url", "url must be one of"),
        ('{"custom_id": "bare", "url": "/v1/completions"}', "bare", "body must be"),
        (request("latin", "X").replace("X", "\udce9"), "latin", "UTF-8"),
        (request("nan", temperature=float("nan")), "nan", "not JSON compliant"),
        (request("large", "x" * 2000), "large", "over the limit"),
        (request("long", "x" * 20_000), "long", "more than 5,000 characters"),
    ]
    batch.write(*(text for text, _, _ in bad), request("refused"), request("good"))
    batch.run(lambda body: echo(body) if body["prompt"] == "good" else refusal(400, "invalid_request"), concurrency=1)
    *errors, refused, good = batch.results()
    for result, (_, custom_id, cause) in zip(errors, bad, strict=True):
        assert (result["custom_id"], result["response"], cause in result["error"]["message"]) == (custom_id, None, True)
    assert (refused["response"]["status_code"], refused["error"]["code"], good["error"]) == (
        400,
        "invalid_request",
        None,
    )
    assert (batch.run(), len(batch.results())) == ([], 15)


def test_overload_is_retried_without_end_and_a_fault_three_times(batch):
    busy = [refusal(429, "overloaded"), refusal(429, "queue_timeout"), refusal(503, "shutting_down"), (502, "<p>")] * 3
    scripts = {"busy": busy, "cut": [(200, '{"cho')] * 2, "broken": [refusal(500, "internal_error")] * 3}
    batch.write(*map(request, scripts))
    batch.run(lambda body: scripts[body["prompt"]].pop() if scripts[body["prompt"]] else echo(body))
    codes = {each["custom_id"]: each["error"] and each["error"]["code"] for each in batch.results()}
    assert (codes, any(scripts.values())) == ({"busy": None, "cut": None, "broken": "internal_error"}, False)


def test_a_batch_keeps_to_its_tenants_concurrency_and_waits_as_long_as_it_is_told(batch):
    places, refused_at, waits_s = threading.Semaphore(3), {}, []

    def limited(body):
        if (since := refused_at.pop(body["prompt"], None)) is not None:
            waits_s.append(time.monotonic() - since)
        if not places.acquire(blocking=False):
            refused_at[body["prompt"]] = time.monotonic()
            return refusal(429, "rate_limited")
        time.sleep(0.01)
        places.release()
        return echo(body)

    batch.write(*(request(f"r{index}") for index in range(100)))
    with scripted_server(limited, headers=lambda body: {"Retry-After": "1"}) as (url, _):
        run_batch(batch.source, batch.output, Server(url), None, 60)
    assert [each["error"] for each in batch.results()] == [None] * 100
    assert all(wait_s >= 1 for wait_s in waits_s) and len(waits_s) <= 2 * runner.FIRST_CONCURRENCY


def test_concurrency_grows_until_the_cluster_is_full(batch):
    together = threading.Barrier(100, timeout=60)
    batch.write(*(request(f"r{index}") for index in range(100)))
    batch.run(lambda body: (together.wait(), echo(body))[1])
    assert [each["error"] for each in batch.results()] == [None] * 100


@pytest.mark.parametrize("slots", [1, 10, 64, 1000])
def test_concurrency_settles_just_above_the_clusters_slots(slots):
    concurrency = runner.FIRST_CONCURRENCY
    for _ in range(30):
        concurrency = runner.next_concurrency(concurrency, concurrency, max(0, concurrency - slots))
    assert slots < concurrency <= slots + runner.SPARE_REQUESTS
    assert runner.next_concurrency(concurrency, concurrency, queued=5000) == 1


def test_lines_that_share_a_prefix_go_one_after_another(batch):
    batch.write(*(request(f"r{n}", "system " * 500 + f"document{n % 5} " * 40 + f"question {n}") for n in range(30)))
    documents = [body["prompt"].split()[500] for body in batch.run(concurrency=1)]
    assert [len(list(run)) for _, run in groupby(documents)] == [6] * 5


def test_an_output_that_is_cut_at_any_place_is_completed(batch):
    batch.write(request("a", "é"), request("b"))
    batch.run(concurrency=1)
    whole = batch.output.read_bytes()
    end = whole.index(b"\n")
    for length in (0, 1, 18, 25, 44, whole.index("é".encode()) + 1, end - 1, end, end + 1, end + 9, len(whole) - 1):
        batch.output.write_bytes(whole[:length])
        sent = batch.run(concurrency=1)
        assert (batch.output.read_bytes(), len(sent)) == (whole, 2 - whole[: length + 1].count(b"\n"))
    for length in (end + 1, end + 9, end + 90):  # as after a power failure
        batch.output.write_bytes(whole[:length] + bytes(100))
        assert (len(batch.run()), batch.output.read_bytes()) == (1, whole)


def test_lines_may_be_added_and_reordered_between_runs(batch):
    batch.write(request("a"), request("b"))
    batch.run()
    batch.write(request("c"), request("b"), request("a"))
    assert [body["prompt"] for body in batch.run()] == ["c"]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([request("a"), request("b"), request("a")], "lines 1 and 3 .* duplicate custom_id 'a'"),
        ([request("b")], "another input: its line 1 answers 'a', which .* does not hold"),
        ([request("a", "changed")], "another input: its line 1 answers another request"),
        ([""], "it is empty"),
        (["id,prompt", "a,b"], "holds no request .* line 1: it is not valid JSON"),
        (["[", request("a"), "]"], "one JSON document"),
        ([f"[{request('a')}, {request('b')}]"], "one JSON document"),
        (["", f" [ {request('a')},", f"{request('b')},", f"{request('c')}]"], "one JSON document"),
        (['{"requests": [', f"{request('a')},", request("b"), "]}"], "one JSON document"),
        ([json.dumps(json.loads(request("a")), indent=2)], "one JSON document"),
        (["\udcff\udcfe{\0"], "UTF-16"),
    ],
)
def test_an_input_that_does_not_fit_is_refused_and_the_output_is_kept(batch, texts, message):
    batch.write(request("a"))
    batch.run()
    batch.output.write_bytes(before := batch.output.read_bytes() + b'{"id')
    batch.write(*texts)
    with pytest.raises(UsageError, match=message):
        batch.run()
    assert batch.output.read_bytes() == before


def test_an_output_that_is_something_else_or_is_in_use_is_refused(batch):
    batch.write(request("a"))
    of_another_input = '{"id":"batch_req_1_0123456789abcdef","custom_id":"a","resp'
    for text in (
        "my notes",
        request("a"),
        request("a")[:-9],
        "{my notes",
        '{"id":7',
        "\0\0ftyp",
        "\0",
        of_another_input,
    ):
        batch.output.write_text(text)
        with pytest.raises(UsageError, match=r"line 1 of .* is not a batch result"):
            batch.run()
        assert batch.output.read_text() == text
    with open_results(batch.output), pytest.raises(UsageError, match="another `batch` is writing"):
        batch.run()
    batch.output.unlink()
    batch.output.symlink_to(batch.source)
    with pytest.raises(UsageError, match="same file as the input"):
        batch.run()


def replace_by_copy(path):
    shutil.copy(path, path.with_name("copy")).replace(path)


@pytest.mark.parametrize(
    "change",
    [
        replace_by_copy,
        lambda path: path.unlink(),
        lambda path: path.write_text(""),
        lambda path: path.write_text("\n" * 999),
    ],
)
def test_an_output_that_changes_under_the_run_stops_it_and_is_left_alone(batch, change):
    def content():
        return batch.output.exists() and batch.output.read_bytes()

    def change_before_the_third(body):
        if body["prompt"] == "c":
            change(batch.output)
            changed.append(content())
        return echo(body)

    changed = []
    batch.write(*map(request, "abcd"))
    with pytest.raises(UsageError, match=r"out\.jsonl.* during the run"):
        batch.run(change_before_the_third, concurrency=1)
    assert [content()] == changed
    batch.run()
    assert sorted(json.loads(line)["custom_id"] for line in batch.output.read_text().split("\n") if line) == list(
        "abcd"
    )


@pytest.mark.parametrize(("model", "weights"), [("x", "base+other"), ("x", "other+x"), (None, "base")])
def test_each_name_keeps_its_weights_in_this_run_and_a_later_one(batch, model, weights):
    batch.write(request("a", model="x"), request("b", model=None), request("c", model=model))
    by_prompt = {"a": "base+x", "b": "second", "c": weights}
    for _ in range(2):
        with pytest.raises(UsageError, match=r"the cluster has other weights.*another --output$"):
            batch.run(concurrency=1, weights=lambda body: by_prompt[body["prompt"]])
        assert [each["response"]["weights_id"] for each in batch.results()] == ["base+x", "second"]
    batch.run(weights=lambda _: "base+x" if model else "second")
    assert batch.answers() == [(name, name) for name in "abc"]


def test_a_refused_key_stops_the_run_and_records_nothing(batch):
    batch.write(request("a"))
    with pytest.raises(UsageError, match="refuses the key"):
        batch.run(lambda _: refusal(401, "invalid_api_key"))
    assert batch.results() == []


def test_the_lines_of_a_large_file_are_not_held_in_memory(batch):
    batch.write(*(request(f"r{index}", "x" * 20_000) for index in range(500)))
    tracemalloc.start()
    try:
        with closing(Backlog(batch.source)) as backlog:
            assert sum(len(line.body) for line in backlog.pending()) > 10**7
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


@contextmanager
def scripted_cluster(script, tls=None, cert=None):
    """Makes a scripted server the cluster called `scripted`."""
    folder = StateFolder("scripted")
    folder.path.mkdir(exist_ok=True)
    folder.admin_key_file.write_text("key")
    with scripted_server(script, tls=tls) as (url, received):
        folder.write(ClusterState(ProcessId.of(psutil.Process()), "", 0, Serving("", url, "", cert)))
        yield received
    shutil.rmtree(folder.path)


@pytest.mark.parametrize(("interruption", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9), (None, 1)])
@pytest.mark.slow
def test_after_ctrl_c_a_kill_or_the_loss_of_the_cluster_the_rest_is_done_once(batch, interruption, status):
    names, over = [f"r{index:02}" for index in range(30)], threading.Event()
    batch.write(*map(request, names))
    arguments = ["batch", batch.source, "--output", batch.output, "--name", "scripted"]

    def first_ten(body):
        if body["prompt"] in names[:10]:
            return echo(body)
        over.wait(120)
        raise ConnectionError

    with scripted_cluster(first_ten):
        run = subprocess.Popen(
            [*COMMAND, *arguments, f"--reconnect-timeout={60 if interruption else 0}"],
            stderr=subprocess.PIPE,
            text=True,
        )
        wait_until(lambda: run.poll() or (batch.output.exists() and batch.output.read_text().count("\n") == 10))
        if interruption:
            run.send_signal(interruption)
            run.wait()
    over.set()
    shown = run.communicate()[1]
    assert (run.returncode, "Traceback" in shown, "goes on from here" in shown) == (status, False, status > 0)
    with scripted_cluster(echo) as received:
        run_cli(*arguments)
    assert Counter(body["prompt"] for _, _, body in received) == Counter(names[10:])
    assert batch.answers() == [(name, name) for name in names]


def test_a_local_cluster_is_known_by_its_own_certificate_whatever_its_names(batch, tmp_path):
    for name in ("own", "other"):
        command = f"openssl req -x509 -newkey ed25519 -nodes -subj /CN=llm.test -out {name}.pem -keyout {name}.key"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "own.pem", tmp_path / "own.key")
    batch.write(request("a"))
    with scripted_cluster(echo, tls, str(tmp_path / "other.pem")) as received, pytest.raises(UsageError):
        run_batch(batch.source, batch.output, cluster_server("scripted", None, None), None, 0)
    assert (received, batch.results()) == ([], [])
    with scripted_cluster(echo, tls, str(tmp_path / "own.pem")) as received:
        run_batch(batch.source, batch.output, cluster_server("scripted", None, None), None, 60)
    assert (received[0][1]["Authorization"], batch.answers()) == ("Bearer key", [("a", "a")])


def test_a_real_cluster_answers_as_it_does_over_http_and_prefixes_hit(tiny_cluster, batch):
    def body(index):
        messages = [{"role": "user", "content": f"{index % 2} the sky is blue " * 30 + str(index)}]
        return {"messages": messages, "max_tokens": 4, "temperature": 0, "cache_salt": str(batch.source)}

    bodies = {str(index): body(index) for index in range(8)} | {"bad": body(0) | {"temperature": -1}}
    url = "/v1/chat/completions"
    batch.write(*(json.dumps({"custom_id": name, "url": url, "body": body}) for name, body in bodies.items()))
    tiny_cluster.cli("batch", batch.source, "--output", batch.output, "--concurrency", 2)
    responses = {each["custom_id"]: each["response"] for each in batch.results()}
    assert responses.pop("bad")["body"]["error"]["param"] == "temperature"
    replies = {name: ChatCompletion.model_validate(response["body"]) for name, response in responses.items()}
    assert sum(reply.usage.prompt_tokens_details.cached_tokens > 64 for reply in replies.values()) >= 4
    for name in map(str, range(8)):
        answer = httpx.post(tiny_cluster.http_url + url, json=bodies[name], trust_env=False, timeout=120)
        assert replies[name].choices[0].message.content == answer.json()["choices"][0]["message"]["content"]
    assert {each["weights_id"] for each in responses.values()} == {answer.headers[WEIGHTS_HEADER]}
    metrics = httpx.get(f"{tiny_cluster.http_url}/metrics", trust_env=False, timeout=120).content
    assert runner._QUEUED.findall(metrics) == [b"0.0"]


def test_the_examples_of_the_batch_page_run(cluster, tmp_path):
    assert "Paris" in run_examples("docs/batch.md", tmp_path, env=cluster.env)
    assert (tmp_path / "results.jsonl").read_text().count("\n") == 2
