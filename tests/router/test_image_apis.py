"""Every API takes images, and gives the workers the same request for them."""

import asyncio
import base64
import json
import logging
from dataclasses import replace

import grpc
import pytest
from anthropic import Anthropic
from clusterctl_api.v1 import inference_pb2 as pb
from clusterctl_api.v1.inference_pb2_grpc import InferenceStub
from openai import OpenAI
from typer.testing import CliRunner

from clusterctl import LLM, AsyncClient, Client, RequestError
from clusterctl.__main__ import app
from clusterctl.batch.lines import parse_line
from clusterctl.errors import UsageError
from clusterctl.sdk import wire
from clusterctl.sdk.requests import chat_request
from llm_engine.text.chat_images import OLD_IMAGE_NOTE
from llm_engine.text.limits import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES
from llm_engine.text.processor import TextProcessor
from router.frontend import body_budget, image_fetcher
from router.frontend.grpc.prefixes import stable_prefix
from router.frontend.grpc.requests import read_prompt
from tests.support.doc_examples import run_examples
from tests.support.frontends import http_client, last_prompt, scripted_frontends
from tests.support.image_parts import data_url, image_file, vision_config, web_server
from tests.support.vision_models import picture, reference_greedy, user_turn, vision_checkpoint

FIRST, SECOND, THIRD = (image_file(seed=seed) for seed in range(3))
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
KEY = "a-key-of-the-test"


def image_part(api, image):
    """`image` is a file or a URL."""
    url = image if isinstance(image, str) else data_url(image)
    source = {"type": "url", "url": url}
    if isinstance(image, bytes):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(image).decode()}
    return {
        "chat": {"type": "image_url", "image_url": {"url": url, "detail": "high"}},
        "responses": {"type": "input_image", "image_url": url, "detail": "auto"},
        "messages": {"type": "image", "source": source},
        "python": {"type": "image", "image": image},
    }[api]


def conversation(api, asked, returned):
    """The user shows one image, and a tool may return another."""
    text = {"type": "input_text" if api == "responses" else "text", "text": "Look"}
    question = {"role": "user", "content": [image_part(api, asked), text]}
    if returned is None:
        return [question]
    parts = [text, image_part(api, returned)]
    if api == "responses":
        call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
        return [question, call, {"type": "function_call_output", "call_id": "c", "output": parts}]
    if api == "messages":
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
        return [
            question,
            call,
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": parts}]},
        ]
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look", "arguments": "{}"}}]}
    return [question, call, {"role": "tool", "tool_call_id": "c", "content": parts}]


def post(http, api, asked, returned):
    return http.post(
        PATHS[api], json={"input" if api == "responses" else "messages": conversation(api, asked, returned)}
    )


def last_files(served):
    return [served.dispatcher.image_files[image.digest] for image in served.dispatcher.jobs[-1].images]


@pytest.fixture(scope="module")
def config():
    return vision_config("mistral3", max_images=2)


@pytest.fixture(scope="module")
def module_web():
    with web_server({"/first": FIRST, "/second": SECOND}) as server:
        yield server


@pytest.fixture
def web(module_web):
    module_web.requests.clear()
    return module_web


@pytest.fixture(scope="module")
def module_served(config, module_web):
    with scripted_frontends(config, allowed_media_domains=(module_web.host,), api_keys=(KEY,)) as served:
        served.http.headers["authorization"] = f"Bearer {KEY}"
        served.address = f"127.0.0.1:{served.frontends.grpc_port}"
        yield served


@pytest.fixture
def served(module_served, config):
    module_served.dispatcher.reset()
    module_served.dispatcher.script = [config.eos_token_ids[0]]
    return module_served


@pytest.fixture
def client(served):
    with Client(served.address, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.mark.parametrize("by_url", [False, True])
def test_every_api_gives_the_same_request(served, client, web, config, by_url):
    expected = TextProcessor(config).prepare(chat_request(conversation("python", FIRST, SECOND), None, {}))
    ids, images = expected.engine_request.prompt_token_ids, expected.engine_request.images
    given = (f"{web.url}/first", f"{web.url}/second") if by_url else (FIRST, SECOND)
    chat, items, turns, python = (conversation(api, *given) for api in (*PATHS, "python"))
    openai = OpenAI(base_url=f"{served.url}/v1", api_key=KEY, max_retries=0)
    anthropic = Anthropic(base_url=served.url, api_key=KEY, max_retries=0)
    line = parse_line(1, json.dumps({"custom_id": "a", "url": PATHS["chat"], "body": {"messages": chat}}))

    async def chat_async():
        async with AsyncClient(served.address, api_key=KEY) as other:
            await other.chat(python)

    ways = [
        lambda: openai.chat.completions.create(model=config.name, messages=chat),
        lambda: openai.responses.create(model=config.name, input=items),
        lambda: anthropic.messages.create(model=config.name, messages=turns, max_tokens=4),
        lambda: served.http.post(line.url, content=line.body),
        lambda: client.chat(python),
        lambda: asyncio.run(chat_async()),
    ]
    for send in ways:
        served.dispatcher.jobs.clear()
        send()
        assert [(job.prompt_token_ids, job.images) for job in served.dispatcher.jobs] == [(ids, images)]
        assert last_files(served) == [FIRST, SECOND]
    assert served.http.post("/tokenize", json={"messages": chat}).json()["tokens"] == client.tokenize(python) == ids
    assert anthropic.messages.count_tokens(model=config.name, messages=turns).input_tokens == len(ids)


@pytest.mark.parametrize(
    ("api", "params"),
    [
        ("chat", ["messages[0].content[0]", "messages[2].content[1]"]),
        ("responses", ["input[0].content[0]", "input[2].output[1]"]),
        ("messages", ["messages[0].content[0]", "messages[2].content[0].content[1]"]),
    ],
)
def test_a_damaged_image_is_named_as_its_api_names_it_and_is_not_logged(served, api, params, caplog):
    caplog.set_level(logging.INFO, "clusterctl")
    for images, param in zip([(FIRST[:300], None), (FIRST, SECOND[:300])], params, strict=True):
        response = post(served.http, api, *images)
        assert response.status_code == 400
        assert response.json()["error"]["message"].startswith(f"{param}: the image is cut off or damaged")
    assert "invalid_request" in caplog.text and base64.b64encode(FIRST[:6]).decode() not in caplog.text


def test_a_server_reads_no_local_file(served, client, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FIRST)
    for url in (str(path), path.as_uri()):
        assert "not an http or https URL" in post(served.http, "chat", url, None).json()["error"]["message"]
        with pytest.raises(RequestError, match=r"as a pathlib\.Path"):
            client.chat(conversation("python", url, None))


def test_nothing_is_fetched_without_a_key_or_room(served, client, web, monkeypatch):
    url = f"{web.url}/first"
    with http_client(served.url) as keyless:
        assert post(keyless, "chat", url, url).status_code == 401
    with monkeypatch.context() as patch:
        patch.setattr(image_fetcher, "MAX_FETCHING_CALLS", 0)
        assert post(served.http, "chat", url, url).status_code == 429
    served.dispatcher.room, served.dispatcher.refusal = 0, RequestError("overloaded", "full")
    assert post(served.http, "chat", url, url).status_code == 429
    with pytest.raises(RequestError, match="full"):
        client.tokenize(conversation("python", url, url))
    assert web.requests == []


def test_a_url_is_fetched_once_and_counts_as_a_part_of_the_body(served, client, web, monkeypatch):
    url, take, taken = f"{web.url}/first", body_budget.BodyShare.take, []
    monkeypatch.setattr(body_budget.BodyShare, "take", lambda share, size: taken.append(size) or take(share, size))
    response = post(served.http, "chat", url, url)
    assert len(web.requests) == 1 and sum(taken) == len(response.request.content) + len(FIRST)
    client.chat(conversation("python", url, url))
    assert last_files(served) == [FIRST, FIRST]


def test_a_stored_response_keeps_its_newest_images(served):
    previous = None
    for file in (FIRST, SECOND, THIRD, None):
        content = [image_part("responses", file)] if file else "Which is best?"
        body = {"input": [{"role": "user", "content": content}], "previous_response_id": previous}
        previous = served.http.post(PATHS["responses"], json=body).json()["id"]
    assert last_files(served) == [SECOND, THIRD] and last_prompt(served).count(OLD_IMAGE_NOTE) == 1
    stored = served.frontends._stored._database
    query = "SELECT conversation FROM texts WHERE id = ?"
    [kept] = served.frontends._stored._thread.submit(lambda: stored.execute(query, (previous,)).fetchone()).result()
    assert [data_url(file).encode() in kept for file in (FIRST, SECOND, THIRD)] == [False, True, True]


def test_a_resumed_stream_has_its_images(served):
    request = wire.generate_request(chat_request([user_turn(FIRST)], None, {"max_tokens": 4, "seed": 1}))
    request.resume.samples.add(ids=[20, 21])
    with grpc.insecure_channel(served.address, [("grpc.enable_http_proxy", 0)]) as channel:
        *_, last = InferenceStub(channel).Generate(request, metadata=[("authorization", f"Bearer {KEY}")])
    assert last.usage.completion_tokens == 3 and last_files(served) == [FIRST]


def test_a_body_may_be_larger_where_a_model_takes_images(served, client):
    large = FIRST + bytes(MAX_BODY_BYTES)
    assert post(served.http, "chat", large, SECOND).status_code == 200
    client.chat([user_turn(large)])
    assert last_files(served) == [large]
    with pytest.raises(RequestError, match=f"{MAX_IMAGE_BODY_BYTES:,} bytes") as caught:
        client.chat([user_turn(large + large, large + large)])
    assert caught.value.code == "request_too_large"


def test_a_model_tells_whether_it_takes_images(served, client, config):
    with scripted_frontends(replace(config, vision=None, max_images=0)) as text_only:
        listed = [each.http.get("/v1/models").json()["data"][0] for each in (served, text_only)]
    assert [(each["input_modalities"], each["max_images"]) for each in listed] == [
        (["text", "image"], 2),
        (["text"], 0),
    ]
    assert client.model().max_images == 2


def test_a_prefix_with_images_is_refused(config):
    request = wire.prefix_request(chat_request([user_turn(FIRST, "Look")], None, {}))
    with pytest.raises(RequestError, match="a prefix with images cannot be pinned or warmed"):
        stable_prefix(TextProcessor(config), read_prompt(request, "prefix"), "")


def test_a_grpc_message_has_content_or_parts():
    message = pb.Message(role="user", parts=[pb.ContentPart(text="a"), pb.ContentPart(text="b")])
    assert read_prompt(pb.TokenizeRequest(chat=pb.Chat(messages=[message])), "prompt").messages[0]["content"] == "a\nb"
    message.content = "c"
    with pytest.raises(RequestError, match="both content and parts"):
        read_prompt(pb.TokenizeRequest(chat=pb.Chat(messages=[message])), "prompt")


def test_the_commands_send_image_files(served, tmp_path):
    (first := tmp_path / "a.png").write_bytes(FIRST)
    (second := tmp_path / "b.png").write_bytes(SECOND)

    def run(*words, lines=None):
        environment = {"CLUSTERCTL_ADDRESS": served.address, "CLUSTERCTL_API_KEY": KEY}
        return CliRunner().invoke(app, list(map(str, words)), lines, environment, catch_exceptions=False)

    run("generate", "Which?", "--image", first, "--image", second)
    assert last_files(served) == [FIRST, SECOND]
    run("chat", "--image", second, lines="What?\nWhy?\n")
    assert last_files(served) == [SECOND] and "Why?" in last_prompt(served)
    second.write_bytes(SECOND[:300])
    with pytest.raises(UsageError, match=r"b\.png: the image is cut off"):
        run("chat", "--image", second)
    with pytest.raises(UsageError, match="--image needs a chat template"):
        run("generate", "--raw", "Which?", "--image", first)


@pytest.mark.slow
def test_the_examples_of_the_images_page_run(served, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(photo := image_file(file_format="JPEG"))
    environment = {"CLUSTERCTL_ADDRESS": served.address, "CLUSTERCTL_API_KEY": KEY}
    run_examples("docs/images.md", tmp_path, {"http://127.0.0.1:8000": served.url, "unused": KEY}, environment)
    assert [len(job.images) for job in served.dispatcher.jobs] == [1, 1, 1] and last_files(served) == [photo]


@pytest.mark.slow
def test_llm_answers_about_an_image_in_any_form_as_transformers_does(web):
    folder, url = vision_checkpoint("mistral3"), f"{web.url}/first"
    chats = [
        [{"role": "user", "content": [{"type": "image", "image": each}]}] for each in (picture(), FIRST, url, SECOND)
    ]
    with LLM(folder, dtype="float32", num_blocks=64, speculate="off", allowed_media_domains=[web.host]) as llm:
        replies = llm.chat(chats, max_tokens=4, temperature=0, ignore_eos=True, progress=False)
    first, second = (reference_greedy(folder, [user_turn(picture(seed=seed))], 4) for seed in (0, 1))
    assert [reply.token_ids for reply in replies] == [first, first, first, second] and first != second
