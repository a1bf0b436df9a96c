"""A stream whose connection breaks goes on only with the weights that began it, wherever it lands."""

import asyncio
import socket
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import grpc
import pytest
from clusterctl_api.v1 import inference_pb2 as pb
from clusterctl_api.v1.inference_pb2_grpc import InferenceStub

from clusterctl import AsyncClient, Client, RequestError
from llm_engine.config import Adapter, EngineOptions
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.sampling import Output, Token
from llm_engine.weights_id import WEIGHTS_HEADER, weights_id
from tests.support.checkpoints import tiny_checkpoint
from tests.support.frontends import scripted_frontends

FIRST, OTHER = (Adapter("x", "somewhere", digit * 64, 8) for digit in "12")


@pytest.fixture(scope="module")
def config():
    return replace(plan_engine(EngineOptions(str(tiny_checkpoint()), num_blocks=64)), adapters=(FIRST,))


@pytest.fixture(scope="module")
def clusters(config):
    """`began` gives one token and stalls. Each of the others ends the answer with a second."""
    changes = {
        "began": {},
        "another machine": {"arithmetic": "other", "fingerprint": "other", "folder": config.folder + "/."},
        "another adapter": {"adapters": (OTHER,)},
        "another model": {"weights_id": "0" * 64},
    }
    with ExitStack() as stack:
        served = {
            name: stack.enter_context(scripted_frontends(replace(config, **each))) for name, each in changes.items()
        }
        for name, each in served.items():
            each.dispatcher.script = [5] if name == "began" else [Output(0, Token(6), "length")]
        yield served


@contextmanager
def balancer(*served):
    """Yields an address whose connections go to these frontends in turn, and a function that breaks those so far."""
    sockets = []

    def relay(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)

    def accept():
        for each in served:
            pair = listener.accept()[0], socket.create_connection(("127.0.0.1", each.frontends.grpc_port))
            sockets.extend(pair)
            for ends in (pair, pair[::-1]):
                threading.Thread(target=relay, args=ends, daemon=True).start()

    def break_connections():
        broken, sockets[:] = sockets.copy(), []
        for each in broken:
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}", break_connections
        finally:
            break_connections()


def read_blocking(address, model, break_connections):
    with Client(address, timeout_s=120) as client:
        stream = client.stream([3, 4], model=model, max_tokens=2)
        first = next(stream)
        break_connections()
        return [delta.token_ids for delta in (first, *stream)]


def read_async(address, model, break_connections):
    async def read():
        async with AsyncClient(address, timeout_s=120) as client:
            stream = client.stream([3, 4], model=model, max_tokens=2)
            first = await anext(stream)
            break_connections()
            return [first.token_ids, *[delta.token_ids async for delta in stream]]

    return asyncio.run(read())


@pytest.mark.parametrize("read", [read_blocking, read_async])
@pytest.mark.parametrize(
    ("model", "lands_on", "goes_on"),
    [
        ("x", "another machine", True),
        ("", "another adapter", True),
        ("x", "another adapter", False),
        ("x", "another model", False),
        ("", "another model", False),
    ],
)
def test_a_client_goes_on_with_the_same_weights_or_raises(clusters, read, model, lands_on, goes_on):
    jobs = clusters[lands_on].dispatcher.jobs
    jobs.clear()
    with balancer(clusters["began"], clusters[lands_on]) as (address, break_connections):
        if goes_on:
            assert read(address, model, break_connections) == [[5], [6]]
        else:
            with pytest.raises(RequestError, match="began on the weights") as raised:
                read(address, model, break_connections)
            assert (raised.value.code, raised.value.param, jobs) == ("model_not_found", "resume", [])


def test_a_raw_resume_on_an_adapter_must_name_the_weights_of_the_first_message(clusters):
    served = clusters["another machine"]
    request = pb.GenerateRequest(text="Hello", model="x", sampling=pb.Sampling(max_tokens=2))
    with grpc.insecure_channel(f"127.0.0.1:{served.frontends.grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel:
        generate = InferenceStub(channel).Generate
        (first,) = generate(request)
        request.resume.samples.add(ids=first.token_ids)
        with pytest.raises(grpc.RpcError, match="needs a weights_id"):
            list(generate(request))
        request.resume.weights_id = first.weights_id
        assert [each.usage.completion_tokens for each in generate(request)] == [2]
    answer = served.http.post("/v1/completions", json={"model": "x", "prompt": "Hello"})
    assert answer.headers[WEIGHTS_HEADER] == first.weights_id


def test_a_weights_id_tells_quantization_and_an_adapter_as_the_model_apart(config):
    variants = [
        config,
        replace(config, quantization="int8", quantizer_version=1),
        replace(config, quantization="int4", quantizer_version=1),
    ]
    ids = [weights_id(each, "") for each in variants]
    ids += [weights_id(replace(config, default_adapter=each), each.id) for each in (FIRST, OTHER)]
    assert len(set(ids)) == 5
