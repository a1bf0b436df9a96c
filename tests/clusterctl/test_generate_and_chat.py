"""These tests run `generate` and `chat` as a user does."""

import json
import os
import pty
import select
import signal
import subprocess

import pytest

from clusterctl import RequestError, Route
from clusterctl.commands.generate import describe_route
from tests.support.clusters import COMMAND, run_cli, wait_until
from tests.support.frontends import scripted_frontends
from tests.support.text_models import sentencepiece_config

GREEDY = ("--temperature", 0, "--max-tokens", 6)


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def answer(tiny_cluster):
    with tiny_cluster.client() as client:
        yield lambda prompt: (client.generate if isinstance(prompt, str) else client.chat)(
            prompt, temperature=0, max_tokens=6
        )


def test_generate_answers_a_question_with_the_real_model(cluster):
    done = cluster.cli("generate", "What is the capital of France?", "--temperature", 0, "--max-tokens", 12)
    assert ("Paris" in done.stdout, done.stdout[-1], done.stderr) == (True, "\n", "")


def test_generate_json_has_the_tokens_and_the_route(tiny_cluster, answer):
    reply = json.loads(
        tiny_cluster.call("generate", "why", "--system", "be", *GREEDY, "--json", "--logprobs", 1).stdout
    )
    assert reply["token_ids"] == answer([{"role": "system", "content": "be"}, user("why")]).token_ids
    assert [entry["token_id"] for entry in reply["logprobs"]] == reply["token_ids"]
    assert (reply["route"]["decode_worker"], reply["route"]["events"]) == ("decode-0", [])
    assert isinstance(reply["route"]["transferred_bytes"], int)


def test_generate_says_why_a_request_stayed_on_one_worker():
    route = Route("decode-0", "decode-0", False, "disaggregation is off", 0, 0, 0, 0, 0.0, 0.0, 0.0, [])
    assert describe_route(route) == "Route: decode-0 alone, since disaggregation is off"


@pytest.mark.parametrize(
    ("workers", "said"),
    [(["a"], "an image was encoded on a"), (["a", "b", "a"], "3 images were encoded on a and b")],
)
def test_generate_says_where_images_were_encoded(workers, said):
    route = Route("a", "a", False, "it is short", 0, 0, 0, 0, 0.0, 0.0, 0.0, [], image_workers=workers)
    assert describe_route(route) == f"Route: a alone, since it is short; {said}"


def test_generate_continues_raw_text_from_standard_input_at_an_address(tiny_cluster, answer):
    flags = ("--raw", "--json", "--address", tiny_cluster.grpc_address, *GREEDY)
    done = run_cli("generate", "-", *flags, input="\ufeffthe sky\r\nis")
    assert json.loads(done.stdout)["token_ids"] == answer("the sky\nis").token_ids


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([""], "empty"),
        (["a", "--temperature", "-1"], "temperature must be"),
        (["a", "--max-tokens", "99999"], "lower max_tokens"),
        (["a", "--raw", "--system", "b"], "--system needs a chat template"),
        (["a", "--name", "other"], "clusterctl up --name other"),
    ],
)
def test_a_mistake_gives_one_line(tiny_cluster, arguments, said):
    done = tiny_cluster.call("generate", *arguments, check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert said in done.stderr


def test_the_http_port_in_place_of_the_grpc_port_gives_one_line(tiny_cluster):
    done = run_cli("generate", "a", "--address", tiny_cluster.http_url.removeprefix("http://"), check=False)
    assert (done.returncode, done.stderr.count("\n"), "its gRPC port" in done.stderr) == (1, 1, True)


def test_a_model_without_a_template_gets_raw_text_and_no_chat(tmp_path):
    with scripted_frontends(sentencepiece_config(tmp_path)) as served:
        served.dispatcher.script = [3 + byte for byte in "\N{SNOWMAN}".encode()] + [2]
        address = ("--address", f"127.0.0.1:{served.frontends.grpc_port}")
        assert run_cli("generate", "a", *address, env={"PYTHONIOENCODING": "ascii"}).stdout == "?\n"
        assert len(served.dispatcher.jobs[0].prompt_token_ids) == 2
        assert "has no chat template" in run_cli("chat", *address, check=False, input="").stderr


def test_chat_remembers_its_turns_until_reset(tmp_path):
    template = "{% for message in messages %}{{ message.role }}:{{ message.content }};{% endfor %}"
    with scripted_frontends(sentencepiece_config(tmp_path, template)) as served:
        served.dispatcher.script = [3 + ord("o"), 3 + ord("k"), 2]
        address = f"127.0.0.1:{served.frontends.grpc_port}"
        done = run_cli("chat", "--address", address, "--system", "s", input="\ufeffa\r\n\nb\n/reset\nc\n/exit\nd\n")
        sent = [
            served.http.post("/detokenize", json={"tokens": job.prompt_token_ids}) for job in served.dispatcher.jobs
        ]
    assert done.stdout == "ok\n" * 3
    assert [response.json()["prompt"] for response in sent] == [
        "system:s;user:a;",
        "system:s;user:a;assistant:ok;user:b;",
        "system:s;user:c;",
    ]


def test_in_a_terminal_chat_streams_and_survives_ctrl_c_and_errors(tmp_path):
    with scripted_frontends(sentencepiece_config(tmp_path, "{{ messages[-1].content }}")) as served:
        dispatcher, (ours, theirs), shown = served.dispatcher, pty.openpty(), bytearray()

        def expect(text):
            def has_come():
                while select.select([ours], [], [], 0)[0]:
                    shown.extend(os.read(ours, 4096))
                return text in shown

            wait_until(has_come, timeout_s=60)
            del shown[: shown.index(text) + len(text)]

        command = [*COMMAND, "chat", "--address", f"127.0.0.1:{served.frontends.grpc_port}"]
        chat = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
        try:
            dispatcher.script = [3 + byte for byte in b"NEVER ENDS"]
            expect(b"> ")
            os.write(ours, b"a\n")
            expect(b"NEVER ENDS")
            chat.send_signal(signal.SIGINT)
            expect(b"> ")
            wait_until(lambda: not dispatcher.open)
            dispatcher.script = [RequestError("overloaded", "try later")]
            os.write(ours, b"b\n")
            expect(b"error: try later")
            expect(b"> ")
            os.write(ours, b"\x04")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
            os.close(ours)
            os.close(theirs)
