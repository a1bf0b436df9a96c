"""A gRPC server stands in for Ray's head here. `test_many_nodes.py` joins a real one that has a token."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc

from cluster.runtime.joined_ray import JoinedRay
from llm_engine.spec.errors import StartError


class Head(gcs_service_pb2_grpc.NodeInfoGcsServiceServicer):
    def __init__(self, refusal):
        self._refusal = refusal

    def GetClusterId(self, request, context):
        if self._refusal:
            context.abort(self._refusal, "no")
        return gcs_service_pb2.GetClusterIdReply()


@contextmanager
def running_head(refusal):
    server = grpc.server(ThreadPoolExecutor(1))
    gcs_service_pb2_grpc.add_NodeInfoGcsServiceServicer_to_server(Head(refusal), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


@pytest.mark.parametrize(
    ("refusal", "allow_no_key", "error"),
    [
        (None, False, "has no authentication.*--allow-no-key"),
        (grpc.StatusCode.UNAVAILABLE, False, "does not answer as Ray's head would"),
        (None, True, None),
        (grpc.StatusCode.UNAUTHENTICATED, False, None),
    ],
)
def test_a_ray_is_joined_only_if_it_asks_for_credentials_or_the_user_allows_it(
    monkeypatch, refusal, allow_no_key, error
):
    joined = []
    monkeypatch.setattr(JoinedRay, "_join", lambda self: joined.append(self))
    monkeypatch.setenv("RAY_AUTH_MODE", "token")  # That this side has a token proves nothing.
    with running_head(refusal) as address:
        start = JoinedRay(address, allow_no_key).start(60)
        if error:
            with pytest.raises(StartError, match=error):
                asyncio.run(start)
        else:
            asyncio.run(start)
    assert len(joined) == (error is None)
