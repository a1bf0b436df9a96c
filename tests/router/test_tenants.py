"""A tenant learns nothing of another's prompts, answers or usage, and the operator's prefixes serve them all."""

import asyncio
from contextlib import contextmanager
from itertools import count

import grpc
import pytest
from clusterctl_api.v1 import inference_pb2 as pb
from clusterctl_api.v1.inference_pb2_grpc import InferenceStub
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from llm_engine.spec.chain import TokenChain
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from router.calls import ClearAllCaches, GetCacheStats, GetStatus, PinPrefix, UnpinPrefix, WarmPrefix
from router.dispatch.cache_control import CacheControl
from router.frontend.access import Access
from tests.support.checkpoints import tiny_checkpoint
from tests.support.embedding_models import embedding_checkpoint
from tests.support.frontends import running_frontends
from tests.support.local_cluster import LocalCluster, random_prompt
from tests.support.stores import running_store

KEY_FILE = "red: red-old\nred: red-new\nblue: blue-key\nunnamed-1\nunnamed-2\n"
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_seeds = count()


def new_prompt(length):
    return random_prompt(length, f"tenants {next(_seeds)}")


@contextmanager
def keyed_frontends(local, folder, **options):
    (folder / "keys").write_text(KEY_FILE)
    keys = {"api_key_file": str(folder / "keys"), "admin_keys": ("admin-key",)}
    with running_frontends(local.config, local.router, local.loop, **keys, **options) as served:
        yield served


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    pins_file = str(tmp_path_factory.mktemp("state") / "pins.json")
    with (
        running_store("file") as store,
        LocalCluster(tiny_checkpoint(), decode=2, stores=[store.spec], pins_file=pins_file) as own,
    ):
        yield own


@pytest.fixture(scope="module")
def served(local, tmp_path_factory):
    with keyed_frontends(local, tmp_path_factory.mktemp("keys"), chat_template=TEMPLATE) as frontends:
        yield frontends


def post(served, key, path, **body):
    return served.http.post(path, json=body, headers={"authorization": f"Bearer {key}"}).raise_for_status().json()


def complete(served, key, prompt, **fields):
    body = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True} | fields
    choice = post(served, key, "/v1/completions", prompt=prompt, **body)["choices"][0]
    assert choice["route"]["recomputed_tokens"] == 0
    return choice


def cached(served, key, prompt, **fields):
    return complete(served, key, prompt, **fields)["route"]["cached_tokens"]


def test_keys_share_a_prefix_only_under_one_name(served):
    prompt = new_prompt(150)
    keys = "red-old", "blue-key", "unnamed-1", "unnamed-2", "admin-key"
    assert [cached(served, key, prompt) for key in keys] == [0] * 5
    assert [cached(served, key, prompt) for key in ("red-new", *keys)] == [144] * 6


def test_a_hand_off_moves_a_tenants_whole_prompt_and_the_store_keeps_it_apart(local, served):
    prompt = new_prompt(150)
    red = complete(served, "red-old", prompt)
    local.forget_on_workers()
    blue = complete(served, "blue-key", prompt)
    assert [(each["route"]["cached_tokens"], each["route"]["transferred_tokens"]) for each in (red, blue)] == [
        (0, 150)
    ] * 2
    assert red["token_ids"] == blue["token_ids"] == local.generate(prompt, 4, temperature=0).token_ids
    assert cached(served, "red-new", prompt) >= 128


def test_an_answer_is_cached_for_its_tenant_alone(local, served):
    prompt = new_prompt(10)
    next_turn = prompt + complete(served, "red-old", prompt, max_tokens=130)["token_ids"]
    local.forget_on_workers()
    assert (cached(served, "blue-key", next_turn), cached(served, "red-old", next_turn)) == (0, 128)


@pytest.mark.parametrize("api", ["chat", "responses", "messages", "grpc"])
def test_every_api_keeps_tenants_apart(served, api):
    text = f"{api} " + " ".join(map(str, new_prompt(40)))
    messages = [{"role": "user", "content": text}]

    def hit(key):
        if api == "chat":
            usage = post(served, key, "/v1/chat/completions", messages=messages, max_tokens=1)["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]
        if api == "responses":
            usage = post(served, key, "/v1/responses", input=text, max_output_tokens=1)["usage"]
            return usage["input_tokens_details"]["cached_tokens"]
        if api == "messages":
            return post(served, key, "/v1/messages", messages=messages, max_tokens=1)["usage"][
                "cache_read_input_tokens"
            ]
        request = pb.GenerateRequest(text=text, sampling=pb.Sampling(max_tokens=1))
        with grpc.insecure_channel(
            f"127.0.0.1:{served.frontends.grpc_port}", [("grpc.enable_http_proxy", 0)]
        ) as channel:
            (response,) = InferenceStub(channel).Generate(request, metadata=[("authorization", f"Bearer {key}")])
        return response.usage.cached_tokens

    assert (hit("red-old"), hit("blue-key")) == (0, 0)
    assert hit("red-new") >= 64


def test_embeddings_keep_tenants_apart(tmp_path):
    with (
        running_store("file") as store,
        LocalCluster(embedding_checkpoint(), stores=[store.spec], disaggregate="auto", decode=0) as local,
        keyed_frontends(local, tmp_path) as served,
    ):
        prompt = new_prompt(150)
        answers = [post(served, key, "/v1/embeddings", input=prompt) for key in ("red-old", "blue-key", "red-new")]
    assert [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers] == [0, 0, 144]


def test_a_salt_cannot_stand_for_a_tenant(served):
    prompt = new_prompt(150)
    complete(served, "red-old", prompt)
    assert [cached(served, "blue-key", prompt, cache_salt=salt) for salt in ("red", ":red", "red:")] == [0, 0, 0]


def test_a_shared_cache_serves_every_key_with_the_kv_of_a_keyless_cluster(local, tmp_path):
    prompt = new_prompt(150)
    local.generate(prompt)
    with keyed_frontends(local, tmp_path, share_cache=True) as sharing:
        assert [cached(sharing, key, prompt) for key in ("red-old", "blue-key")] == [144, 144]


@pytest.mark.parametrize("action", [PinPrefix, WarmPrefix])
def test_the_operators_prefix_serves_every_tenant_and_what_follows_it_does_not(local, served, action):
    prefix = new_prompt(140)
    assert local.call(local.frontend.call(action(prefix))) == 128
    local.forget_on_workers()
    prompt = prefix + new_prompt(100)
    assert [cached(served, key, prompt) for key in ("red-old", "blue-key", "red-new")] == [128, 128, 224]
    assert cached(served, "blue-key", prefix[:127] + new_prompt(20)) == 0
    assert cached(served, "blue-key", prompt, cache_salt="another") == 0


def test_the_longest_pin_counts_until_it_is_removed(local, served):
    prefix = new_prompt(192)
    for length in (192, 64):
        local.call(local.frontend.call(PinPrefix(prefix[:length])))
    assert cached(served, "red-old", [*prefix, 5]) == 192
    local.call(local.frontend.call(UnpinPrefix(prefix)))
    assert cached(served, "blue-key", [*prefix, 5]) == 64


def test_a_new_routing_process_knows_the_warmed_prefixes_until_the_cache_is_cleared(local):
    request = EngineRequest("", new_prompt(200), Sampling(1))

    def shared_after_restart():
        return CacheControl([], local.cache.pins_file, local.router.dispatchers).shared_tokens(request)

    local.call(local.frontend.call(WarmPrefix(request.prompt_token_ids[:150])))
    assert shared_after_restart() == 128
    local.call(local.frontend.call(ClearAllCaches()))
    assert shared_after_restart() == 0


def test_a_tenants_stream_migrates_with_its_kv_after_a_pinned_prefix(local):
    prompt = new_prompt(150)
    local.call(local.frontend.call(PinPrefix(prompt[:64])))
    request = EngineRequest("moved", prompt, Sampling(600, temperature=0), cache_tenant="red")

    async def drain_under_it():
        token_ids = []
        with local.frontend.submit(request) as generation:
            async for output in generation:
                token_ids.append(output.token.id)
                if len(token_ids) == 5:
                    worker = generation.routes[0].decode_worker
                    drained = asyncio.create_task(local.dispatcher.drain(worker))
        await drained
        return token_ids, generation.routes[0], worker

    token_ids, route, worker = local.call(drain_under_it())
    local.kill(worker)
    local.start_worker(worker)
    assert ([event.kind for event in route.events], route.cached_tokens) == (["migration"], 64)
    assert token_ids == local.generate(prompt, 600, temperature=0).token_ids


def test_an_answer_is_a_draft_for_its_tenant_alone_even_after_a_pinned_prefix(tmp_path):
    with (
        running_store("file") as store,
        LocalCluster(tiny_checkpoint(), stores=[store.spec], speculate="auto") as local,
        keyed_frontends(local, tmp_path) as served,
    ):
        prompt = new_prompt(70)
        local.call(local.frontend.call(PinPrefix(prompt)))

        def accepted(key):  # A sampled answer does not repeat itself, so only another's can be its draft.
            return complete(served, key, prompt, max_tokens=60, temperature=5, seed=1)["route"]["accepted_tokens"]

        assert max(accepted("red-old"), accepted("blue-key")) < 3 <= accepted("red-new")


def test_a_key_sees_its_own_usage_and_an_admin_key_that_of_all(served):
    for key in ("red-old", "blue-key"):
        complete(served, key, new_prompt(5))

    def names(key):
        text = served.http.get("/metrics", headers={"authorization": f"Bearer {key}"}).raise_for_status().text
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        assert any(sample.name == "vllm:prompt_tokens_total" for sample in samples)
        return {sample.labels["key"] for sample in samples if "key" in sample.labels}

    assert [names(key) for key in ("red-new", "blue-key", "unnamed-1")] == [{"red"}, {"blue"}, set()]
    assert names("admin-key") == {"red", "blue"}


def test_the_status_that_any_key_may_read_names_no_key(local, served):
    complete(served, "blue-key", new_prompt(5))
    assert "blue" not in str([local.call(local.frontend.call(each)) for each in (GetStatus(), GetCacheStats())])


def test_the_tenant_of_a_key_without_a_name_is_stable_and_shows_nothing_of_the_key():
    assert Access(["b"], []).check("Bearer b").tenant == "key:45eec8bc37b3b5141607d6ca8730d104"
    assert Access([], ["b"]).check("Bearer b").tenant == ""


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 8), st.integers(0, 150), st.text("ab:", max_size=3), st.sampled_from(["", "adapter"]))
def test_tenants_have_the_same_digests_exactly_as_far_as_the_shared_prefix(links, forked_at, salt, adapter):
    token_ids, shared = list(range(150)), links * 16
    chains = [TokenChain(token_ids, salt, adapter, tenant, shared) for tenant in ("", "a", "b")]
    start = TokenChain(token_ids[:forked_at], salt, adapter, "a", shared)
    start.digest(forked_at)
    fork, plain = start.fork(token_ids), TokenChain(token_ids, salt, adapter)
    for end in range(151):
        assert len({chain.digest(end) for chain in chains}) == (1 if end <= shared else 3)
        assert (fork.digest(end), plain.digest(end)) == (chains[1].digest(end), chains[0].digest(end))
    assert len({chain.scope for chain in chains}) == 3
