import os
import re
import shutil

import pytest

from tests.support.doc_examples import run_examples


@pytest.mark.skipif(not (shutil.which("grpcurl") or os.environ.get("CI")), reason="grpcurl is not on PATH")
def test_the_examples_of_the_grpc_page_run(cluster, tmp_path):
    output = run_examples("docs/grpc.md", tmp_path, {"127.0.0.1:50051": cluster.grpc_address}, cluster.env)
    assert "Paris" in output
    assert '"status": "SERVING"' in output
    assert int(re.findall(r'"cached_tokens": (\d+)', output)[-1]) >= 128


def test_the_examples_of_the_python_page_run(cluster, tmp_path):
    output = run_examples("docs/python.md", tmp_path, env=cluster.env)
    assert "Paris" in output
    assert "invalid_request temperature" in output
    assert "\n blue" in output
    assert len(set(re.findall(r"step \d ran on (fp_\w+)", output))) == 2
