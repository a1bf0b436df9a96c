import json
import os
import time

import pytest
from typer.testing import CliRunner

from clusterctl.__main__ import app
from llm_engine.checkpoint.quantization import quantize
from llm_engine.config import EngineOptions
from llm_engine.core.loader import prepare_model
from llm_engine.disk_cache import CHECKSUM_BYTES, cached_bytes, write_label
from llm_engine.disk_cache_pruning import cache_files
from llm_engine.planning.plan import plan_engine
from tests.support.checkpoints import tiny_checkpoint

DAY_S = 86_400


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path))
    return tmp_path


def use(letter):
    return cached_bytes(f"weights/{letter * 32}", lambda: [bytes(1000 - CHECKSUM_BYTES)])


def add(cache, letter, age_days):
    use(letter)
    os.utime(cache / f"weights/{letter * 32}.v2", (time.time() - age_days * DAY_S,) * 2)


def left():
    return "".join(sorted(file.path.name[0] for file in cache_files() if file.size_bytes == 1000))


def run(*arguments):
    return CliRunner().invoke(app, ["disk-cache", *arguments], catch_exceptions=False).output


def test_pruning_takes_the_least_recently_used_and_spares_what_is_open_or_not_ours(cache):
    mapped = use("a")
    for letter, age_days in zip("abcde", (50, 40, 30, 20, 10), strict=True):
        add(cache, letter, age_days)
    use("b")
    others = [cache / "weights/notes.txt", cache / "blobs" / ("f" * 64)]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_text("the user's")
    assert run("prune", "--unused-for", "25d").startswith("Removed 1 files") and left() == "abde"
    assert run("prune", "--to", "3kB") and left() == "abe"
    assert run("prune") and left() == "a"
    assert len(mapped) and all(path.exists() for path in others)


def test_show_gives_sizes_labels_and_the_limit(cache, monkeypatch):
    monkeypatch.setenv("CLUSTERCTL_CACHE_SIZE", "2GiB")
    add(cache, "a", 1)
    mapped = use("b")
    shown = json.loads(run("show", "--json"))
    assert (shown["size_bytes"], shown["limit_bytes"]) == (2 * (len(mapped) + CHECKSUM_BYTES), 2 << 30)
    assert [(entry["kind"], entry["files"], entry["in_use"]) for entry in shown["entries"]] == [("weights", 2, True)]
    write_label(f"weights/{'a' * 32}", "[red]model")
    if not any(file.label for file in cache_files()):
        pytest.skip("this file system keeps no extended attributes")
    assert "[red]model" in run("show")


@pytest.mark.slow
def test_a_start_keeps_the_limit_and_one_copy_of_quantised_weights(request, monkeypatch):
    config = plan_engine(EngineOptions(str(tiny_checkpoint()), device="cpu", quantization="int8"))
    cache = request.getfixturevalue("cache")
    add(cache, "a", 1)
    monkeypatch.setenv("CLUSTERCTL_CACHE_SIZE", "1kB")
    prepare_model(config)
    assert left() == "" and len(list(cache.glob("weights/*"))) == 1 and not list(cache.glob("quantized/*"))
    monkeypatch.setattr(quantize, "quantize_rows", None)
    prepare_model(config)
