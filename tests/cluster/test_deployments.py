"""One real cluster serves several models, and they change while it does. Each test leaves `a` and `b` as they were."""

import json
import shutil
from contextlib import closing

import httpx
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from clusterctl import Client, RequestError
from tests.support.adapters import QUERY_AND_VALUE, peft_adapter, peft_greedy
from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import TestCluster, wait_until
from tests.support.embedding_models import embedding_checkpoint
from tests.support.ray_dashboard import RayDashboard

pytestmark = pytest.mark.cluster
PROMPT = list(range(30, 170))
GREEDY = {"temperature": 0, "ignore_eos": True}
CHAT = [{"role": "user", "content": "why is the sky blue"}]
ONE_WORKER = {"prefill": 0, "decode": 1}


def weights(name):
    return tiny_checkpoint(seed="abc".index(name))


def expected(name, count=6):
    return peft_greedy(weights(name), None, PROMPT, count)


def write_config(home, b=None, more_models=(), **changes):
    models = [{"served-model-name": "a", "model": str(weights("a")), "disaggregate": "always"}]
    models += [{"served-model-name": "b", "model": str(weights("b")), **ONE_WORKER} | (b or {}), *more_models]
    config = {"dtype": "float32", "speculate": "off", "frontends": 2, "api-key-file": "keys", "models": models}
    (home / "cluster.yaml").write_text(yaml.safe_dump(config | {"tenants": {"few": {"models": ["b"]}}} | changes))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    (home / "keys").write_text("all: all-key\nfew: few-key\n")
    write_config(home)
    with TestCluster(home, config=home / "cluster.yaml") as running:
        yield running


@pytest.fixture
def client(served):
    with Client(served.grpc_address, api_key="all-key") as opened:
        yield opened


def http_client(served, key="all-key"):
    return httpx.Client(base_url=served.http_url, headers={"authorization": f"Bearer {key}"}, timeout=120)


def generate(client, model, **options):
    return client.generate(PROMPT, model=model, max_tokens=6, **GREEDY, **options)


def described(served, name):
    return next(model for model in served.list_models() if model["name"] == name)


def workers_of(served, name):
    return [worker for worker in served.status()["workers"] if worker["model"] == name]


def test_every_api_picks_its_model_and_gives_the_fingerprint(served, client):
    assert [generate(client, name).token_ids for name in (None, "a", "b")] == [*map(expected, "aab")]
    assert generate(client, "a", cache_salt="hand-off").route.transferred_tokens == len(PROMPT)
    assert generate(client, "b", cache_salt="hand-off").route.cached_tokens == 0
    with http_client(served) as http:
        assert [each["id"] for each in http.get("/v1/models").json()["data"]] == ["a", "b"]
        for name in "ab":
            answer = client.chat(CHAT, model=name, max_tokens=16, temperature=0)
            assert answer.system_fingerprint == described(served, name)["system_fingerprint"]
            for path, body, read in [
                ("chat/completions", {"messages": CHAT}, lambda reply: reply["choices"][0]["message"]["content"]),
                ("messages", {"messages": CHAT}, lambda reply: reply["content"][0]["text"]),
                ("responses", {"input": CHAT}, lambda reply: reply["output"][0]["content"][0]["text"]),
            ]:
                body |= {"model": name, "temperature": 0, "max_output_tokens" if "input" in body else "max_tokens": 16}
                reply = http.post(f"/v1/{path}", json=body).json()
                assert (reply["model"], read(reply)) == (name, answer.text)
                assert reply["system_fingerprint"] == answer.system_fingerprint
                assert answer.system_fingerprint in http.post(f"/v1/{path}", json=body | {"stream": True}).text
    assert len({model["system_fingerprint"] for model in served.list_models()}) == 2


def test_a_tenant_sees_and_gets_only_its_models(served):
    with http_client(served, "few-key") as http, Client(served.grpc_address, api_key="few-key") as client:
        assert [each["id"] for each in http.get("/v1/models").json()["data"]] == ["b"]
        assert generate(client, None).token_ids == expected("b")
        for path, body in [
            ("/v1/chat/completions", {"messages": CHAT}),
            ("/v1/messages", {"messages": CHAT, "max_tokens": 1}),
            ("/v1/responses", {"input": "x"}),
            ("/v1/embeddings", {"input": "x"}),
            ("/v1/rerank", {"query": "x", "documents": ["x"]}),
            ("/tokenize", {"prompt": "x"}),
        ]:
            assert http.post(path, json=body | {"model": "a"}).status_code == 403, path
        with pytest.raises(RequestError, match="may not use the model 'a'"):
            generate(client, "a")


def test_rays_dashboard_names_the_model_of_each_actor(served):
    wanted = {each["pids"][0]: f"{each['model']}, started as {each['id']}" for each in served.status()["workers"]}
    assert {pid: actor["reprName"] for pid, actor in RayDashboard.of(served).actors().items()} == wanted


def test_metrics_logs_pins_and_adapters_know_their_model(served, client, tmp_path):
    def finished():
        with http_client(served) as http:
            families = text_string_to_metric_families(http.get("/metrics").text)
        samples = [each for family in families for each in family.samples]
        counted = (each for each in samples if each.name == "vllm:generation_tokens_total")
        return {each.labels["model_name"]: each.value for each in counted}

    before, reply = finished(), generate(client, "b")
    wait_until(lambda: finished() == before | {"b": before["b"] + 6})
    assert '"model": "b"' in wait_until(lambda: served.call("logs", "--request", reply.request_id).stdout)

    (tmp_path / "prefix.txt").write_text("some text " * 40)
    served.call("cache", "pin", "--model", "b", "--as", "text", tmp_path / "prefix.txt")
    [pin] = json.loads(served.call("cache", "pins", "--json").stdout)
    assert pin["model"] == "b"
    served.call("cache", "unpin", "--id", pin["id"])

    adapter = peft_adapter(weights("b"), **QUERY_AND_VALUE)
    with pytest.raises(RequestError, match="several models"):
        served.add_lora("tuned", adapter)
    with pytest.raises(RequestError, match="name of another model"):
        served.add_lora("a", adapter, model="b")
    served.add_lora("tuned", adapter, model="b")
    assert generate(client, "tuned").token_ids == peft_greedy(weights("b"), adapter, PROMPT, 6)
    served.remove_lora("tuned")


def test_a_stream_keeps_its_weights_through_an_update_and_the_death_of_its_worker(served, client):
    options = {"model": "b", "max_tokens": 900, **GREEDY}
    undisturbed, [old] = client.generate(PROMPT, **options), workers_of(served, "b")
    worker = psutil.Process(old["pids"][0])
    with closing(client.stream(PROMPT, cache_salt="update", **options)) as stream:
        first = next(stream)
        worker.suspend()  # so that the stream outlasts the update
        updated = served.update_model("b", weights("c"))
        after = generate(client, "b")
        worker.kill()
        token_ids = [token for delta in (first, *stream) for token in delta.token_ids]
    assert (token_ids, first.system_fingerprint) == (undisturbed.token_ids, undisturbed.system_fingerprint)
    assert (after.token_ids, after.route.cached_tokens) == (expected("c"), 0)
    assert after.system_fingerprint == updated["system_fingerprint"] != first.system_fingerprint
    wait_until(lambda: len(workers_of(served, "b")) == 1)

    assert first.system_fingerprint in served.call("model", "rollback", "b").stdout
    assert generate(client, "b").token_ids == expected("b")
    wait_until(lambda: len(workers_of(served, "b")) == 1)


def test_a_change_that_cannot_start_changes_nothing(served, client, tmp_path):
    broken = shutil.copytree(weights("c"), tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"")
    before = served.list_models(), [worker["pids"] for worker in served.status()["workers"]]
    for arguments, said in [
        (["update", f"b={broken}"], "model.safetensors"),
        (["update", f"b={weights('c')}", "--max-model-len", "99999999"], "max-model-len"),
        (["update", f"d={weights('c')}"], "there is no model 'd'"),
        (["update", f"b={embedding_checkpoint()}"], "b is asked to generate"),
        (["add", f"a={weights('c')}"], "served already"),
        (["add", f"c={weights('c')}", "--served-model-name", "b"], "name of another model"),
        (["rollback", "a"], "nothing to go back to"),
    ]:
        done = served.call("model", *arguments, check=False)
        assert done.returncode and said in done.stderr, done.stderr
    assert (served.list_models(), [worker["pids"] for worker in served.status()["workers"]]) == before
    assert generate(client, "b").token_ids == expected("b")


def test_an_added_model_sleeps_wakes_with_its_kv_and_is_removed(served, client):
    served.call("model", "add", f"c={weights('c')}", "--prefill=0", "--idle-timeout=1s")
    first = generate(client, "c", cache_salt="sleep")
    worker = psutil.Process(wait_until(lambda: workers_of(served, "c"))[0]["pids"][0])
    wait_until(lambda: described(served, "c")["state"] == "sleeping" and not worker.is_running())
    assert (served.status()["state"], served.status()["degraded"]) == ("serving", [])
    woken = generate(client, "c", cache_salt="sleep")
    assert woken.token_ids == first.token_ids == expected("c")
    assert woken.route.cached_tokens >= 128
    assert served.update_model("c", idle_timeout=0)["idle_timeout_s"] == 0
    assert generate(client, "c").token_ids == expected("c")
    served.remove_model("c")
    with pytest.raises(RequestError, match="'c' is not served here; ask for 'a', 'b'"):
        generate(client, "c")
    wait_until(lambda: not workers_of(served, "c"))


def test_reload_applies_a_good_file_and_nothing_of_a_bad_one(served, client, tmp_path):
    third = {"served-model-name": "c", "model": str(weights("c")), **ONE_WORKER}
    before = served.list_models(), [worker["pids"] for worker in served.status()["workers"]]
    missing = {"served-model-name": "d", "model": str(tmp_path)}
    for bad, said in [({"decoed": 1}, "did you mean decode"), ({"more_models": [third, missing]}, "config.json")]:
        write_config(served.home, b={"ttft-slo": "7s"}, tenants={}, **bad)
        done = served.call("reload", check=False)
        assert done.returncode and said in done.stderr, done.stderr
    assert (served.list_models(), [worker["pids"] for worker in served.status()["workers"]]) == before

    write_config(served.home, {"queue-timeout": "7m"}, [third], tenants={"few": {"models": ["c"]}}, frontends=3)
    assert served.reload() == {
        "changes": ["added c", "changed queue-timeout of b", "changed the tenants"],
        "notes": [],
        "needs_restart": ["frontends"],
    }
    assert [worker["pids"] for worker in served.status()["workers"]][:3] == before[1]
    with Client(served.grpc_address, api_key="few-key") as few:
        assert generate(few, None).token_ids == expected("c")
    served.remove_model("b")
    assert served.call("reload").stdout.startswith("no model or tenant has changed\nb was removed, and stays so")
    write_config(served.home)
    assert served.call("reload").stdout.startswith("added b\nremoved c\n")
    assert [model["name"] for model in served.list_models()] == ["a", "b"]
