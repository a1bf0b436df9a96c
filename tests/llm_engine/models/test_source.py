"""Downloads, against a small hub on loopback. The hub's client reads its settings at import, hence the processes."""

import json
import os
import subprocess
import sys
from hashlib import sha1, sha256
from http.server import ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import psutil
import pytest
from huggingface_hub.utils import WeakFileLock

from clusterctl.launch.processes import kill_descendants
from llm_engine.checkpoint.files import open_checkpoint
from llm_engine.checkpoint.source.hub import cached_snapshot
from tests.support.checkpoints import tiny_checkpoint
from tests.support.embedding_models import embedding_checkpoint
from tests.support.gguf_files import write_file, write_gguf
from tests.support.http_servers import QuietHandler, serving
from tests.support.local_cluster import wait_until
from tests.support.quantized_checkpoints import keep_config_apart, modelopt, write_quantized

COMMIT = "1234567890" * 4
FETCH = """
import json, os, sys
from llm_engine.checkpoint.files import open_checkpoint
from llm_engine.checkpoint.source.find import fetch_tokenizer
from llm_engine.planning.download import find_checkpoint
from llm_engine.config import EngineOptions
from llm_engine.spec.errors import StartError
for argument in sys.argv[1:]:
    model, _, revision = argument.partition("@")
    try:
        if model.startswith("tokenizer="):
            print(*sorted(path.name for path in fetch_tokenizer(model.partition("=")[2], None, len).iterdir()))
            continue
        more = json.loads(os.environ.get("OPTIONS", "{}")).get(model, {})
        checkpoint = find_checkpoint(EngineOptions(model, revision or None, **more), lambda message: None)
        print(checkpoint.folder.name, checkpoint.weights_id)
    except StartError as error:
        print(error)
"""
SET_UP = """
import asyncio
from cluster.model_setup import resolve_revision
from llm_engine.config import EngineOptions
asyncio.run(resolve_revision(EngineOptions("test/gguf:Q8_0"), len))
"""


class Hub(QuietHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")[2:]
        name, action, revision, *rest = [*parts, "", "", ""]
        files = self.server.models.get(name)
        if files is None:
            self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        elif revision not in ("", "main", COMMIT):
            self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif action == "tree":
            entries = [
                {
                    "type": "file",
                    "path": path,
                    "size": len(data) << 40 * (name == "huge"),
                    "oid": sha1(data).hexdigest(),
                }
                for path, data in files.items()
            ]
            self.answer(200, json.dumps(entries).encode())
        elif action != "resolve":
            siblings = [{"rfilename": path} for path in files]
            self.answer(200, json.dumps({"id": f"test/{name}", "sha": COMMIT, "siblings": siblings}).encode())
        elif name == "gated":
            self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        else:
            data = files[unquote("/".join(filter(None, rest)))]
            if self.command == "GET" and "Range" not in self.headers:
                self.server.downloads.append(rest[0])
            self.answer(200, data, {"X-Repo-Commit": COMMIT, "ETag": sha256(data).hexdigest()})

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET" and self.server.stalls and self.path.endswith(".gguf") and "Range" not in self.headers:
            self.connection.recv(1)  # until the client has gone
        elif self.command == "GET":
            self.wfile.write(body)


@pytest.fixture
def hub(tmp_path):
    files = {path.name: path.read_bytes() for path in tiny_checkpoint(max_shard_size="100KB").iterdir()}
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Hub)) as server:
        server.requests, server.downloads, server.stalls = [], [], False
        server.models = {
            "tiny": files | {"pytorch_model.bin": b"pickle", "consolidated.safetensors": b"again", "own.py": b"code"},
            "gated": files,
            "huge": files,
            "bare": {"config.json": files["config.json"], "tf_model.h5": b"weights"},
            "quantised": files | {"config.json": b'{"quantization_config": {"quant_method": "bitsandbytes"}}'},
        }
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("HF_", "HUGGING")) and not name.lower().endswith("_proxy")
        }
        environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
        server.environment = environment
        server.fetch = lambda *models, **more: subprocess.check_output(
            [sys.executable, "-c", FETCH, *models], env=environment | more, text=True
        ).splitlines()
        yield server


@pytest.mark.slow
def test_only_what_is_needed_is_downloaded_and_only_once(hub, tmp_path):
    found = f"{COMMIT} {open_checkpoint('', tiny_checkpoint(max_shard_size='100KB')).weights_id}"
    assert hub.fetch("test/tiny") == [found]
    assert not [path for path in hub.requests if path.endswith((".bin", ".py", "consolidated.safetensors"))]

    hub.requests.clear()
    assert hub.fetch("test/tiny", f"test/tiny@{COMMIT}") == [found, found]
    assert not hub.requests

    max(tmp_path.glob("hub/*/snapshots/*/*.safetensors")).resolve().unlink()  # as if interrupted
    assert hub.fetch("test/tiny") == [found]


@pytest.mark.slow
def test_each_failure_has_its_own_line(hub):
    expected = {
        "test/gated": "is gated",
        "test/absent": "neither a folder nor a hub model",
        "test/tiny@v9": "no revision 'v9'",
        "test/bare": "no safetensors",
        "test/quantised": "quantised (bitsandbytes)",
        "test/huge": "does not fit in memory",
        "not a/hub/id": "such as owner/name",
    }
    for line, words in zip(hub.fetch(*expected), expected.values(), strict=True):
        assert words in line
    assert not [path for path in hub.requests if path.endswith((".safetensors", ".bin"))]


@pytest.mark.slow
def test_a_model_that_cannot_be_served_is_refused_before_its_weights_are_downloaded(hub):
    tiny = hub.models["tiny"]

    def configured(**settings):
        return tiny | {"config.json": json.dumps(json.loads(tiny["config.json"]) | settings).encode()}

    cases = {
        "'own', which Transformers": configured(model_type="own"),
        "ALiBi": configured(model_type="bloom"),
        "attends in both directions": configured(model_type="ernie"),
        "latent attention": configured(model_type="minicpm3", num_key_value_heads=4, head_dim=64),
        "state-space": configured(model_type="mamba"),
        "text model cannot be served alone": configured(model_type="llava", text_config={"model_type": "llama"}),
        "is a classifier": configured(architectures=["LlamaForSequenceClassification"]),
        "is quantised": configured(model_type="gpt2", quantization_config={"quant_method": "fp8"}),
        "give --tokenizer": {name: data for name, data in tiny.items() if "tokenizer" not in name},
        "takes no LoRA adapters; merge ./sql": configured(model_type="gpt2"),
        "a draft model needs": configured(model_type="gpt2"),
        "cannot load the tokenizer": tiny | {"tokenizer.json": b"{}"},
        "Mistral's own format": {"params.json": b"{}", "consolidated.safetensors": b"weights"},
        "give the folder of one: checkpoint-9": {f"checkpoint-9/{name}": data for name, data in tiny.items()},
    }
    hub.models = {str(place): files for place, files in enumerate(cases.values())}
    names = {words: f"test/{place}" for place, words in enumerate(cases)}
    options = {
        names["takes no LoRA adapters; merge ./sql"]: {"lora": ["a=./sql"]},
        names["a draft model needs"]: {"speculate": "test/small"},
    }
    for line, words in zip(hub.fetch(*names.values(), OPTIONS=json.dumps(options)), cases, strict=True):
        assert words in line
    assert not [name for name in hub.downloads if name.endswith((".safetensors", ".bin"))]


@pytest.mark.slow
def test_an_embedding_models_own_files_are_downloaded_even_if_transformers_has_cached_the_rest(hub, tmp_path):
    folder = embedding_checkpoint()
    hub.models["embeds"] = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
    found = hub.fetch("test/embeds")
    [snapshot] = tmp_path.glob("hub/*/snapshots/*")
    assert open_checkpoint("", snapshot).pooling == open_checkpoint("", folder).pooling is not None
    (snapshot / "modules.json").unlink()
    assert hub.fetch("test/embeds") == found
    assert open_checkpoint("", snapshot).pooling


def test_offline_a_model_that_is_not_cached_is_refused(hub):
    (line,) = hub.fetch("test/tiny", HF_HUB_OFFLINE="1")
    assert line.startswith("cannot download test/tiny")


def test_modelopts_own_config_is_downloaded_even_if_the_weights_are_cached_without_it(hub, tmp_path):
    folder, _ = write_quantized(tiny_checkpoint(), tmp_path, modelopt("FP8"))
    keep_config_apart(folder)
    hub.models["modelopt"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    program = "import llm_engine.checkpoint.source.find as find; find.fetch_checkpoint('test/modelopt', None, len)"
    for _ in range(2):
        subprocess.run([sys.executable, "-c", program], env=hub.environment, check=True)
        (cached,) = tmp_path.glob("hub/*/snapshots/*/hf_quant_config.json")
        assert open_checkpoint("", cached.parent).weights_id == open_checkpoint("", folder).weights_id
        cached.unlink()


@pytest.fixture
def gguf_hub(hub, tmp_path):
    folder, source = tmp_path / "written", tiny_checkpoint()
    (folder / "Q4_0").mkdir(parents=True)
    write_gguf(source, folder / "tiny.q8_0.gguf", "Q8_0", {"general.description": "A long header. " * 200_000})
    write_gguf(source, folder / "Q4_0/tiny-Q4_0.gguf", "Q4_0", split=True)
    write_file(folder / "tiny-Q1_0.gguf", "llama", {}, {"token_embd.weight": np.zeros((2, 128), np.float32)}, "Q1_0")
    write_gguf(source, folder / "tiny-BF16.gguf", "BF16", {"general.architecture": "mamba"})
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.gguf")}
    whole = files["tiny.q8_0.gguf"]
    files |= {"a-Q5_K_M.gguf": whole, "b-Q5_K_M.gguf": whole, "mmproj-Q8_0.gguf": b"", "tiny-Q6_K.gguf": whole[:-99]}
    files |= dict.fromkeys(["mtp-tiny-Q8_0.gguf", "MTP/tiny-Q8_0-MTP.gguf", "imatrix_publisher.gguf"], b"")
    hub.models |= {"gguf": files, "configured": files | {"config.json": hub.models["tiny"]["config.json"]}}
    hub.weights_id = lambda name: open_checkpoint("", folder / name).weights_id
    return hub


def test_a_gguf_type_is_downloaded_once_and_then_found_offline(gguf_hub):
    first_part = "tiny-Q4_0-00001-of-00003.gguf"
    whole_id = gguf_hub.weights_id("tiny.q8_0.gguf")
    models = {
        "test/gguf:Q8_0": f"tiny.q8_0.gguf {whole_id}",
        "test/gguf:q4_0": f"{first_part} {gguf_hub.weights_id(f'Q4_0/{first_part}')}",
        "test/gguf:b-Q5_K_M.gguf": f"b-Q5_K_M.gguf {whole_id}",
    }
    assert gguf_hub.fetch(*models) == list(models.values())
    assert set(gguf_hub.downloads) <= {"tiny.q8_0.gguf", "Q4_0", "b-Q5_K_M.gguf"}
    gguf_hub.requests.clear()
    assert gguf_hub.fetch(*models) == list(models.values())
    assert not gguf_hub.requests
    found, absent = gguf_hub.fetch(f"test/gguf:q8_0@{COMMIT}", "test/gguf:Q6_K", HF_HUB_OFFLINE="1")
    assert found == models["test/gguf:Q8_0"]
    assert absent.startswith("cannot download test/gguf")


def test_stopping_a_start_leaves_no_part_of_its_download(gguf_hub, tmp_path):
    gguf_hub.stalls = True
    with psutil.Popen([sys.executable, "-c", SET_UP], env=gguf_hub.environment, stderr=subprocess.DEVNULL) as parent:
        try:
            wait_until(lambda: any(tmp_path.glob("hub/*/blobs/*.incomplete")))
        finally:
            kill_descendants(parent)  # as the reaper does
    assert not list(tmp_path.glob("hub/*/blobs/*"))


def test_the_next_start_removes_the_parts_of_a_killed_download_and_none_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    blobs, locks = tmp_path / "models--test--tiny/blobs", tmp_path / ".locks/models--test--tiny"
    blobs.mkdir(parents=True)
    locks.mkdir(parents=True)
    kept = {"locked.1234abcd.incomplete", "growing.1234abcd.incomplete", "resumable.incomplete", "whole"}
    for name in (*kept, "killed.1234abcd.incomplete"):
        (blobs / name).touch()
        os.utime(blobs / name, None if name.startswith("growing") else (0, 0))
    with WeakFileLock(locks / "locked.lock"):
        assert cached_snapshot("test/tiny", None, []) is None
    assert set(os.listdir(blobs)) == kept


def test_a_gguf_model_that_cannot_run_is_refused_before_its_weights_are_downloaded(gguf_hub):
    choices = "TYPE with one of Q4_0, Q5_K_M, BF16, Q1_0, Q6_K, Q8_0"
    expected = {
        "test/gguf": f"holds GGUF files; give test/gguf:{choices}",
        "test/configured": f"holds GGUF files; give test/configured:{choices}",
        "test/gguf:Q5_K": f"no GGUF file of the type 'Q5_K'; give test/gguf:{choices}",
        "test/gguf:F16": choices,
        "test/gguf:Q5_K_M": "several Q5_K_M files; give test/gguf:FILE with a-Q5_K_M.gguf or b-Q5_K_M.gguf",
        "test/gguf:Q1_0": "weights of the type Q1_0",
        "test/gguf:BF16": "the architecture 'mamba'",
        "test/gguf:Q6_K": "cut short",
        "test/tiny:Q8_0": "has no GGUF files",
        "test/absent:Q8_0": "neither a folder nor a hub model",
    }
    for line, words in zip(gguf_hub.fetch(*expected), expected.values(), strict=True):
        assert words in line
    assert not gguf_hub.downloads


def test_an_unknown_pre_tokenizer_is_refused_before_the_download_unless_another_tokenizer_is_given(hub, tmp_path):
    path = write_gguf(tiny_checkpoint(), tmp_path / "tiny-Q8_0.gguf", "Q8_0", {"tokenizer.ggml.pre": "novel"})
    hub.models["novel"] = {path.name: path.read_bytes()}
    (refused,) = hub.fetch("test/novel:Q8_0")
    assert "the pre-tokenizer 'novel'" in refused
    assert not hub.downloads
    (found,) = hub.fetch("test/novel:Q8_0", OPTIONS=json.dumps({"test/novel:Q8_0": {"tokenizer": "test/tiny"}}))
    assert found.startswith(path.name)


def test_a_tokenizer_is_downloaded_without_its_model(hub):
    found, refused = hub.fetch("tokenizer=test/tiny", "tokenizer=test/bare")
    assert "tokenizer.json" in found
    assert "has no tokenizer files" in refused
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    assert hub.fetch("tokenizer=test/tiny", HF_HUB_OFFLINE="1") == [found]
