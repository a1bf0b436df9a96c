"""A client that knows the services only through reflection."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support import reference
from tests.support.checkpoints import tiny_checkpoint

pytestmark = pytest.mark.skipif(not (shutil.which("grpcurl") or os.environ.get("CI")), reason="grpcurl is not on PATH")


def grpcurl(cluster, method, request=None, *flags):
    command = ["grpcurl", "-plaintext", "-d", json.dumps(request or {}), *flags, cluster.grpc_address, method]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"no_proxy": "127.0.0.1"})


def messages(done):
    assert done.returncode == 0, done.stderr
    return json.loads("[" + done.stdout.replace("}\n{", "},{") + "]")


def test_reflection_lists_the_services(tiny_cluster):
    services = set(grpcurl(tiny_cluster, "list").stdout.split())
    assert {"clusterctl.v1.Admin", "clusterctl.v1.Inference", "grpc.health.v1.Health"} <= services
    assert messages(grpcurl(tiny_cluster, "grpc.health.v1.Health/Check")) == [{"status": "SERVING"}]


def test_generate_streams_the_tokens_of_transformers_through_a_hand_off(tiny_cluster):
    prompt = list(range(200, 280))
    request = {"token_ids": {"ids": prompt}, "sampling": {"max_tokens": 6, "temperature": 0}, "cache_salt": "grpcurl"}
    stream = messages(grpcurl(tiny_cluster, "clusterctl.v1.Inference/Generate", request))
    assert [message["token_ids"] for message in stream] == [[t] for t in reference.greedy(tiny_checkpoint(), prompt, 6)]
    assert stream[-1]["usage"] == {"prompt_tokens": 80, "completion_tokens": 6}
    assert (stream[-1]["route"]["transferred_tokens"], stream[-1]["route"].get("recomputed_tokens")) == (80, None)


def test_a_refusal_has_a_standard_status_and_our_code(tiny_cluster):
    done = grpcurl(tiny_cluster, "clusterctl.v1.Inference/Generate", {"token_ids": {"ids": [5] * 3000}}, "-v")
    assert "Code: InvalidArgument" in done.stderr
    assert "clusterctl-error-code: context_length_exceeded" in done.stdout


def test_a_change_needs_the_admin_key(tiny_cluster):
    call = (tiny_cluster, "clusterctl.v1.Admin/WarmCache", {"token_ids": {"ids": [9] * 130}})
    assert "PermissionDenied" in grpcurl(*call).stderr
    done = grpcurl(*call, "-H", f"authorization: Bearer {tiny_cluster.endpoint.admin_key}")
    assert messages(done) == [{"prefix_tokens": 130, "covered_tokens": 128}]
