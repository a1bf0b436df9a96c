"""Each SDK and framework completes a streamed tool loop and a structured answer, given a base URL, model and key."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from llm_engine.config import DEFAULT_MODEL
from tests.support.doc_examples import ROOT, examples

PYTHON = ROOT / ".venv-clients" / "bin" / "python"
PROGRAMS = Path(__file__).parent / "programs"
NO_TELEMETRY_OR_DOWNLOADS = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "LITELLM_MODE": "PRODUCTION",  # It then reads no .env file. Its tiktoken vocabularies come with it.
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "true",
    "LITELLM_LOCAL_BLOG_POSTS": "true",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "true",
}

pytestmark = pytest.mark.skipif(
    not (PYTHON.exists() or os.environ.get("CI")), reason="the clients are not installed; scripts/test installs them"
)


def run_client(cluster, home, *arguments):
    """Runs the clients' Python with none of the developer's keys, proxies or settings, and returns what it printed."""
    env = {"HOME": str(home), "PYTHONPATH": str(PROGRAMS), "CLUSTER_URL": cluster.http_url, "MODEL": DEFAULT_MODEL}
    done = subprocess.run(
        [PYTHON, *arguments], env=env | NO_TELEMETRY_OR_DOWNLOADS, cwd=home, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("program", sorted(path.stem for path in PROGRAMS.glob("with_*.py")))
def test_a_client_completes_a_streamed_tool_loop_and_a_structured_answer(cluster, tmp_path, program):
    report = json.loads(run_client(cluster, tmp_path, "-c", f"import weather, {program}").splitlines()[-1])
    assert report["cities"] in (["Paris"], ["Oslo"])
    assert report["pieces"] > 1
    assert report["forecast"]["sky"] in ("sunny", "rainy")
    first, second = report["prompt_tokens"]
    assert first < second


def test_the_examples_of_the_clients_page_run(cluster, tmp_path):
    code = "\n".join(["import weather", *(code for language, code in examples("docs/clients.md"))])
    output = run_client(cluster, tmp_path, "-c", code.replace("http://127.0.0.1:8000", cluster.http_url))
    assert output.count("Paris") >= code.count("print(") == 7
