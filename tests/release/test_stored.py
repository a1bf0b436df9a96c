"""What users stored with a release opens whole, and its KV is still a hit."""

import json
import shutil

import psutil
import pytest

from clusterctl import Client
from tests.release import internals, recordings
from tests.support.stores import running_store, valkey_client

CHUNK_TOKENS = len(recordings.PROMPT) - 1


def read_json(path):
    return json.loads(path.read_text())


def as_far_as(recorded, current):
    """Returns `current` without the fields that were added since `recorded` was written."""
    if isinstance(recorded, dict) and isinstance(current, dict):
        return {key: as_far_as(recorded[key], value) for key, value in current.items() if key in recorded}
    if isinstance(recorded, list) and isinstance(current, list) and len(recorded) == len(current):
        return list(map(as_far_as, recorded, current))
    return current


def restored_store(release, case, parent):
    """The copies are new files, for a chunk expires some days after its file was written."""
    shutil.copytree(release / "kv" / case, parent / "store", copy_function=shutil.copyfile)
    return recordings.folder_store(parent / "store")


def chunk_files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.kv")}


@pytest.fixture
def kv(release):
    recorded = read_json(release / "kv.json")
    if recorded["kernel_version"] != internals.kernel_version():
        pytest.skip("KERNEL_VERSION was raised since this release, which retires its KV")
    return recorded


def assert_hit(answer, status, token_ids):
    (choice,), (store,) = answer["choices"], status["stores"]
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == store["hit_tokens"] == CHUNK_TOKENS
    assert (choice["token_ids"], status["counters"]["recomputed_tokens"]) == (token_ids, 0)


def test_no_recording_was_edited(release):
    assert recordings.checksums(release) == (release / "SHA256SUMS").read_text()


@pytest.mark.parametrize("case", recordings.KV_CASES)
def test_kv_in_a_folder_is_a_hit(release, kv, case, checkpoints, tmp_path):
    with recordings.serving(case, checkpoints, restored_store(release, case, tmp_path)) as (http, _, status):
        assert_hit(recordings.complete(http), status(), kv["answers"][case])


def test_kv_in_valkey_is_a_hit(release, kv, checkpoints):
    with running_store("valkey") as store, valkey_client(store) as client:
        for key, file in kv["valkey"].items():
            client.set(bytes.fromhex(key), (release / file).read_bytes(), ex=int(store.spec.ttl_s))
        with recordings.serving("qwen3", checkpoints, store.spec) as (http, _, status):
            assert_hit(recordings.complete(http), status(), kv["answers"]["qwen3"])


def test_kv_of_other_arithmetic_is_kept_but_is_no_hit(release, checkpoints, tmp_path):
    store, recorded = restored_store(release, "qwen3", tmp_path), chunk_files(release / "kv" / "qwen3")
    with recordings.serving("qwen3", checkpoints, store, version=internals.kernel_version() + 1) as (http, _, status):
        assert status()["stores"][0]["cached_bytes"] == sum(map(len, recorded.values()))
        assert recordings.complete(http)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert recorded.items() <= chunk_files(tmp_path / "store").items()


def test_a_pin_is_in_force(release, checkpoints, tmp_path):
    pins_file, store = shutil.copy(release / "pins.json", tmp_path), recordings.folder_store(tmp_path / "store")
    (pin,) = read_json(release / "pins.json")["pins"]
    with recordings.serving("qwen3", checkpoints, store, pins_file=pins_file) as (http, _, status):
        recordings.complete(http, prompt=pin["token_ids"], cache_salt=pin["cache_salt"])
        (tier,) = status()["stores"]
    # Had the pin lost its tokens or its salt, this request's chunk would be another one, and be only cached.
    assert tier["pinned_bytes"] == sum(map(len, chunk_files(tmp_path / "store").values())) > 0


def test_each_key_of_a_config_file_means_what_it_meant(release):
    recorded = json.loads((release / "config-values.json").read_text().replace("FOLDER", str(release)))
    assert as_far_as(recorded, internals.up_options(release / "config.yaml")) == recorded


def test_a_state_file_opens_whole(release, tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTERCTL_HOME", str(tmp_path))
    (tmp_path / "default").mkdir()
    shutil.copy(release / "state.json", tmp_path / "default")
    internals.rewrite_state("default")
    recorded = read_json(release / "state.json")
    assert as_far_as(recorded, read_json(tmp_path / "default" / "state.json")) == recorded


def test_a_client_finds_a_cluster_by_its_state_file(release, checkpoints, tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTERCTL_HOME", str(tmp_path))
    state, folder, process = read_json(release / "state.json"), tmp_path / "default", psutil.Process()
    started_s = round(process.create_time() - psutil.boot_time(), 2)
    state["keeper"] |= {"pid": process.pid, "started_s": started_s, "command": " ".join(process.cmdline())}
    folder.mkdir()
    (folder / "admin.key").write_text("key")
    with recordings.serving("qwen3", checkpoints, recordings.folder_store(tmp_path / "store")) as (_, address, _):
        state["serving"]["grpc"] = address
        (folder / "state.json").write_text(json.dumps(state))
        with Client() as client:
            assert client.model().name == str(checkpoints / "qwen3")


def test_bench_results_open_whole(release):
    recorded = read_json(release / "bench.json")
    rewritten, page = internals.reread_bench_report((release / "bench.json").read_text())
    assert as_far_as(recorded, json.loads(rewritten)) == recorded
    assert recorded["results"][0]["name"] in page
