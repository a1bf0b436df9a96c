"""A frontend takes as many requests as `--max-queued` allows, and only as many logprobs as it can hold."""

import asyncio
import threading

import grpc
import pytest
from clusterctl_api.v1 import inference_pb2 as pb
from clusterctl_api.v1.inference_pb2_grpc import InferenceStub

from llm_engine.config import EngineOptions
from llm_engine.planning.plan import plan_engine
from llm_engine.text.request import Request, SamplingParams
from router.frontend.client_call import ClientCall
from router.frontend.inference import BURST_REQUESTS, Inference
from router.settings import DispatchSettings
from tests.support.checkpoints import tiny_checkpoint
from tests.support.frontends import ScriptedDispatcher, scripted_frontends
from tests.support.one_model import one_model

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "logprobs": True, "top_logprobs": 20}


@pytest.fixture(scope="module")
def config():
    return plan_engine(EngineOptions(str(tiny_checkpoint(max_position_embeddings=8192)), num_blocks=1024), workers=1)


@pytest.fixture(scope="module")
def served(config):
    with scripted_frontends(config, chat_template="{{ messages[0].content }}") as frontends:
        frontends.dispatcher.script = [config.eos_token_ids[0]]
        yield frontends


@pytest.mark.parametrize("work", ["generate", "tokenize"])
@pytest.mark.parametrize(("max_queued", "refused"), [(1500, 0), (100, 1500 - 100 - BURST_REQUESTS)])
def test_a_burst_is_refused_only_beyond_max_queued(config, work, max_queued, refused):
    dispatcher = ScriptedDispatcher(one_model(config, DispatchSettings(max_queued=max_queued)))
    dispatcher.room = 1500
    inference = Inference(dispatcher.catalog.find(None), dispatcher, share_cache=False, fetcher=None)

    async def call():
        if work == "tokenize":
            await inference.tokenize([5], ClientCall(None, None))
        else:
            (await inference.start([Request([5], SamplingParams(max_tokens=1))], ClientCall(None, None))).close()

    async def burst():  # All the calls reach their executor before the first hears back from it.
        return await asyncio.gather(*(call() for _ in range(1500)), return_exceptions=True)

    errors = [result for result in asyncio.run(burst()) if result]
    inference.close()
    assert [error.code for error in errors] == ["overloaded"] * refused


def test_grpc_cancels_no_call_of_a_burst(served):
    with grpc.insecure_channel(f"127.0.0.1:{served.frontends.grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel:
        stub, all_sent = InferenceStub(channel), threading.Event()
        stub.GetModel(pb.GetModelRequest())
        served.loop.call_soon_threadsafe(all_sent.wait, 60)  # The frontend is busy while the calls arrive.
        calls = [stub.GetModel.future(pb.GetModelRequest()) for _ in range(2000)]
        all_sent.set()
        assert {call.code() for call in calls} == {grpc.StatusCode.OK}


@pytest.mark.parametrize(
    ("path", "body", "most_tokens"),
    [
        ("chat/completions", CHAT | {"n": 128, "max_tokens": 1561}, "1,560"),
        ("chat/completions", CHAT | {"n": 128, "min_tokens": 1561}, "1,560"),
        ("completions", {"prompt": [[5]] * 4, "n": 128, "logprobs": 20, "max_tokens": 391}, "390"),
        ("completions", {"prompt": [5] * 1500, "n": 128, "logprobs": 20, "echo": True, "max_tokens": 61}, "60"),
    ],
)
def test_too_many_logprobs_are_refused_before_any_work(served, path, body, most_tokens):
    served.dispatcher.jobs.clear()
    response = served.http.post(f"/v1/{path}", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], served.dispatcher.jobs) == (400, "max_tokens", [])
    assert f"lower max_tokens to {most_tokens}," in error["message"]


def test_without_max_tokens_an_answer_may_be_as_long_as_its_logprobs_allow(config, served):
    def max_tokens(**fields):
        served.http.post("/v1/chat/completions", json=CHAT | fields).raise_for_status()
        return served.dispatcher.jobs[-1].sampling.max_tokens

    assert max_tokens() == config.max_model_len - len(served.dispatcher.jobs[-1].prompt_token_ids)
    assert max_tokens(n=128) == max_tokens(n=128, max_tokens=1560) == 1560
