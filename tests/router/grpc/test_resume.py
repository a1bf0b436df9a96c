"""A stream goes on from any of its tokens as if it had never broken, and a resume that cannot be true is refused."""

import grpc
import pytest
from clusterctl_api.v1 import inference_pb2 as pb
from clusterctl_api.v1.inference_pb2_grpc import InferenceStub

from clusterctl.sdk.resume import ResumableStream
from tests.support.checkpoints import tiny_checkpoint
from tests.support.frontends import running_frontends
from tests.support.local_cluster import LocalCluster

WORDS = pb.StructuredOutputs(regex="([a-c]{2}é ){40}")


@pytest.fixture(scope="module")
def stub():
    with (
        LocalCluster(tiny_checkpoint()) as cluster,
        running_frontends(cluster.config, cluster.router, cluster.loop) as served,
        grpc.insecure_channel(f"127.0.0.1:{served.frontends.grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        yield InferenceStub(channel)
        cluster.wait_until_at_rest()


def request(**sampling):
    return pb.GenerateRequest(text="Once upon a time", sampling=pb.Sampling(**{"max_tokens": 30} | sampling))


def content(deltas):
    return [(d.index, d.text, d.token_ids, d.finish_reason) for d in sorted(deltas, key=lambda delta: delta.index)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampling",
    [{"n": 3, "prompt_logprobs": 0, "frequency_penalty": 0.5}, {"n": 2, "structured_outputs": WORDS, "stop": ["cé a"]}],
)
def test_an_unseeded_stream_resumes_from_anywhere_with_the_same_text(stub, sampling):
    whole = list(stub.Generate(request(temperature=1, **sampling)))
    for received in sorted({1, 2, 3, len(whole) // 2, len(whole) - 1}):
        stream = ResumableStream(None, None, request(temperature=1, **sampling))
        deltas = [stream.read(response) for response in whole[:received]]
        deltas += [stream.read(response) for response in stub.Generate(stream.request)]
        unbroken = ResumableStream(None, None, request(**sampling))
        assert content(deltas) == content([unbroken.read(response) for response in whole])
        assert deltas[-1].usage.completion_tokens == whole[-1].usage.completion_tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("samples", "finished", "words"),
    [
        ([[5], [5]], [], "has 2 samples"),
        ([[5]], [0], "leave one unfinished"),
        ([[5]], [-1], "only samples that exist"),
        ([[5] * 30], [], "too many tokens"),
        ([[5] * 10**5], [], "tokens of one sample"),
        ([[5]], [0] * 1000, "finished samples"),
        ([[5, 10**6]], [], "outside the vocabulary"),
        ([[-1]], [], "outside the vocabulary"),
    ],
)
def test_a_resume_that_no_stream_could_have_given_is_refused(stub, samples, finished, words):
    asked = request()
    asked.resume.CopyFrom(pb.Resume(samples=[pb.TokenIds(ids=ids) for ids in samples], finished=finished))
    with pytest.raises(grpc.RpcError) as refused:
        list(stub.Generate(asked))
    assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT and words in refused.value.details()


@pytest.mark.slow
def test_tokens_that_the_grammar_forbids_end_only_their_own_request(stub):
    asked = request(structured_outputs=WORDS)
    asked.resume.samples.add(ids=[5, 6, 7])
    with pytest.raises(grpc.RpcError) as refused:
        list(stub.Generate(asked))
    assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert list(stub.Generate(request()))[-1].finish_reason
