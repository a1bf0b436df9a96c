"""The count of reasoning tokens reaches the Python clients, a resumed stream and a batch's results."""

import asyncio
import json

import grpc
from clusterctl_api.v1 import inference_pb2 as pb
from clusterctl_api.v1.inference_pb2_grpc import InferenceStub

from clusterctl import AsyncClient, Client
from clusterctl.batch.runner import Runner
from clusterctl.batch.session import run_batch
from clusterctl.bench.client import Server
from tests.support.frontends import say, scripted_frontends
from tests.support.text_models import HERMES_TEMPLATE, smollm2_config

QUESTION = [{"role": "user", "content": "Is ice cold?"}]
END = 2


def test_every_client_gets_the_count(tmp_path, monkeypatch):
    async def chat_async():
        async with AsyncClient(address, timeout_s=120) as client:
            return await client.chat(QUESTION)

    async def nothing_queued(_):  # Scripted frontends have no routing process to give metrics.
        return 0

    monkeypatch.setattr(Runner, "_queued", nothing_queued)
    with scripted_frontends(smollm2_config(), chat_template=HERMES_TEMPLATE) as served:
        address = f"127.0.0.1:{served.frontends.grpc_port}"
        thought, answer = say(served, "<think>Ice is frozen water."), say(served, "</think>Yes")
        served.dispatcher.script = [*thought, *answer, END]
        with Client(address, timeout_s=120) as client:
            counts = [reply.usage.reasoning_tokens for reply in (client.chat(QUESTION), asyncio.run(chat_async()))]

        source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        source.write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": QUESTION}}))
        run_batch(source, output, Server(served.url), None, 60)
        usage = json.loads(output.read_text())["response"]["body"]["usage"]
        counts.append(usage["completion_tokens_details"]["reasoning_tokens"])

        del served.dispatcher.script[:5]
        resumed = pb.GenerateRequest(chat={"messages": QUESTION}, resume={"samples": [{"ids": thought[:5]}]})
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            counts.append(list(InferenceStub(channel).Generate(resumed))[-1].usage.reasoning_tokens)
    assert counts == [len(thought)] * 4
