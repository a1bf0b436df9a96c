"""Adapters are added and removed on a real cluster while it serves, and reach every frontend."""

import json
import shutil

import httpx
import pytest

from llm_engine.spec.errors import RequestError
from tests.support.adapters import EVERY_LAYER, QUERY_AND_VALUE, adapter_files, peft_adapter, peft_greedy
from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import wait_until

PROMPT = list(range(30, 170))
GREEDY = {"temperature": 0, "ignore_eos": True}


def test_an_adapter_is_added_used_on_every_frontend_replaced_and_removed(tiny_cluster, tmp_path):
    base = tiny_checkpoint()
    # A removal deletes the adapter's copy, so these seeds are no other test's.
    first, second = (peft_adapter(base, **each | {"seed": 103}) for each in (EVERY_LAYER, QUERY_AND_VALUE))
    shutil.copytree(first, tmp_path / "mine")
    assert "serving tuned, of rank 16" in tiny_cluster.cli("lora", "add", "tuned=mine", cwd=tmp_path).stdout
    shutil.rmtree(tmp_path / "mine")
    with tiny_cluster.client() as client, httpx.Client(base_url=tiny_cluster.http_url, timeout=120) as http:
        models = http.get("/v1/models").json()["data"]
        assert [(each["id"], each["parent"]) for each in models] == [(str(base), None), ("tuned", str(base))]
        plain, tuned = (client.generate(PROMPT, model=name, max_tokens=5, **GREEDY) for name in (None, "tuned"))
        assert [plain.token_ids, tuned.token_ids] == [peft_greedy(base, each, PROMPT, 5) for each in (None, first)]
        assert (tuned.route.cached_tokens, tuned.route.transferred_tokens, tuned.route.recomputed_tokens) == (0, 140, 0)

        chat = [{"role": "user", "content": "why is the sky blue"}]
        answer = client.chat(chat, model="tuned", max_tokens=16, temperature=0).text
        assert answer != client.chat(chat, max_tokens=16, temperature=0).text
        for path, body, read in [
            ("chat/completions", {"messages": chat, "max_tokens": 16}, lambda r: r["choices"][0]["message"]["content"]),
            ("messages", {"messages": chat, "max_tokens": 16}, lambda r: r["content"][0]["text"]),
            ("responses", {"input": chat, "max_output_tokens": 16}, lambda r: r["output"][0]["content"][0]["text"]),
        ]:
            reply = http.post(f"/v1/{path}", json=body | {"model": "tuned", "temperature": 0}).json()
            assert (reply["model"], read(reply)) == ("tuned", answer)

        pids = [pid for worker in tiny_cluster.status()["workers"] for pid in worker["pids"]]
        (replaced,) = json.loads(tiny_cluster.call("lora", "list", "--json").stdout)
        assert adapter_files(replaced["id"], *pids)
        tiny_cluster.add_lora("tuned", second)
        wait_until(lambda: not adapter_files(replaced["id"], *pids))
        assert client.generate(PROMPT, model="tuned", max_tokens=5, **GREEDY).token_ids == peft_greedy(
            base, second, PROMPT, 5
        )
        (listed,) = json.loads(tiny_cluster.call("lora", "list", "--json").stdout)
        assert listed["source"] == str(second)

        whole = client.generate(PROMPT, model="tuned", max_tokens=1500, cache_salt="no draft", **GREEDY).token_ids
        stream = iter(client.stream(PROMPT, model="tuned", max_tokens=1500, **GREEDY))
        begun = next(stream).token_ids
        tiny_cluster.remove_lora("tuned")
        assert [*begun, *(token for delta in stream for token in delta.token_ids)] == whole
        assert http.post("/v1/completions", json={"model": "tuned", "prompt": "hello"}).status_code == 404
        assert len(http.get("/v1/models").json()["data"]) == 1
        wait_until(lambda: not adapter_files(listed["id"], *pids))


def test_a_refused_change_says_why(tiny_cluster, tmp_path):
    with pytest.raises(RequestError, match=r"no adapter_config\.json"):
        tiny_cluster.add_lora("empty", tmp_path)
    with pytest.raises(RequestError, match="cannot be named"):
        tiny_cluster.add_lora("a\nb", tmp_path)
    with pytest.raises(RequestError, match="there is no adapter 'empty'"):
        tiny_cluster.remove_lora("empty")
