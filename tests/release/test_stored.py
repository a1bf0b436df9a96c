"""What users stored with a release opens whole, and its KV is a hit only under the same KERNEL_VERSION."""

import json
import shutil

import psutil
import pytest

from clusterctl import Client
from tests.release import internals, record, recordings
from tests.support.clusters import run_cli
from tests.support.stores import running_store, valkey_client

KV_FOLDERS = [folder for release in recordings.RELEASES for folder in sorted((release / "kv").iterdir())]


def in_releases_with(name):
    return pytest.mark.parametrize("release", recordings.releases_with(name), ids=lambda folder: folder.name)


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


def recorded_kv(release):
    """Under the release's KERNEL_VERSION its chunks are hits, which shows that today's code reads them whole."""
    recorded = read_json(release / "kv.json")
    return recorded, recorded["kernel_version"]


def assert_hit(answer, status, kv, case):
    (choice,), (store,) = answer["choices"], status["stores"]
    cached_tokens = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached_tokens == store["hit_tokens"] == recordings.KV_CASES[case].hit_tokens
    assert (choice["token_ids"], status["counters"]["recomputed_tokens"]) == (kv["answers"][case], 0)


def restore_state(release, home, http, address):
    """Writes the release's state file as that of a cluster which this process keeps, and which serves here."""
    state, folder, process = read_json(release / "state.json"), home / "default", psutil.Process()
    started_s = round(process.create_time() - psutil.boot_time(), 2)
    state["keeper"] |= {"pid": process.pid, "started_s": started_s, "command": " ".join(process.cmdline())}
    state["serving"] |= {"grpc": address, "http": str(http.base_url)}
    folder.mkdir()
    (folder / "admin.key").write_text(recordings.ADMIN_KEY)
    (folder / "state.json").write_text(json.dumps(state))


def test_no_recording_was_edited(release):
    assert recordings.checksums(release) == (release / "SHA256SUMS").read_text()


@pytest.mark.parametrize("folder", KV_FOLDERS, ids=lambda folder: f"{folder.parents[1].name}-{folder.name}")
def test_kv_in_a_folder_is_a_hit(folder, checkpoints, tmp_path):
    release, case = folder.parents[1], folder.name
    kv, version = recorded_kv(release)
    with recordings.serving(case, checkpoints, restored_store(release, case, tmp_path), version) as (http, _, status):
        hit = recordings.complete(http, case, logprobs=2)
        assert_hit(hit, status(), kv, case)
        cold = recordings.complete(http, case, logprobs=2, cache_salt="cold")
    # Bytes that were read in another order could still give the same four tokens, but not the same numbers.
    from_store, computed = (answer["choices"][0]["logprobs"] for answer in (hit, cold))
    if version == internals.kernel_version():
        assert from_store == computed
    assert from_store["token_logprobs"] == pytest.approx(computed["token_logprobs"], abs=2e-4)


def test_kv_is_a_hit_for_an_api_key_where_the_keys_share_the_cache(release, checkpoints, tmp_path):
    (kv, version), store = recorded_kv(release), restored_store(release, "qwen3", tmp_path)
    settings = {"api_keys": ("key",), "share_cache": True}
    with recordings.serving("qwen3", checkpoints, store, version, **settings) as (http, _, status):
        assert_hit(recordings.complete(http, key="key"), status(), kv, "qwen3")


def test_kv_in_valkey_is_a_hit(release, checkpoints):
    kv, version = recorded_kv(release)
    with running_store("valkey") as store, valkey_client(store) as client:
        for key, file in kv["valkey"].items():
            client.set(bytes.fromhex(key), (release / file).read_bytes(), ex=int(store.spec.ttl_s))
        with recordings.serving("qwen3", checkpoints, store.spec, version) as (http, _, status):
            assert_hit(recordings.complete(http), status(), kv, "qwen3")


def test_kv_of_other_arithmetic_is_kept_but_is_no_hit(release, checkpoints, tmp_path):
    store, recorded = restored_store(release, "qwen3", tmp_path), chunk_files(release / "kv" / "qwen3")
    version = max(internals.kernel_version(), recorded_kv(release)[1] + 1)
    with recordings.serving("qwen3", checkpoints, store, version) as (http, _, status):
        assert status()["stores"][0]["cached_bytes"] == sum(map(len, recorded.values()))
        assert recordings.complete(http)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert recorded.items() <= chunk_files(tmp_path / "store").items()


@pytest.mark.parametrize("key", [None, "a-tenant-s-key"])
def test_each_pin_is_in_force(release, key, checkpoints, tmp_path):
    pins_file, store = shutil.copy(release / "pins.json", tmp_path), recordings.folder_store(tmp_path / "store")
    pins = read_json(release / "pins.json")["pins"]
    settings = {"pins_file": pins_file, "api_keys": (key,) if key else ()}
    with recordings.serving("qwen3-lora", checkpoints, store, **settings) as (http, _, status):
        for pin in pins:
            case = "qwen3-lora" if "adapter" in pin else "qwen3"
            recordings.complete(http, case, key, prompt=pin["token_ids"], cache_salt=pin["cache_salt"] or None)
        (tier,) = status()["stores"]
    # Had a pin lost its tokens, its salt or its adapter, its request's chunk would be another one, and be only cached.
    chunks = chunk_files(tmp_path / "store").values()
    assert (len(chunks), sum(map(len, chunks))) == (len(pins), tier["pinned_bytes"])


@in_releases_with("keys.txt")
def test_a_key_file_lets_the_same_keys_in_under_the_same_names(release, checkpoints, tmp_path):
    recorded, store = read_json(release / "keys.json"), recordings.folder_store(tmp_path / "store")
    with recordings.serving("qwen3", checkpoints, store, api_key_file=str(release / "keys.txt")) as (http, _, status):
        assert recordings.try_keys(http, status, recorded["statuses"]) == recorded


@pytest.mark.parametrize(
    "release",
    [*recordings.releases_with("responses.sqlite"), None],
    ids=lambda folder: folder.name if folder else "now",
)
def test_a_stored_response_opens_whole_for_its_key_and_can_be_continued(release, checkpoints, tmp_path):
    if not release:
        (release := tmp_path / "recording").mkdir()
        record.record_responses(release, tmp_path)
    file = shutil.copyfile(release / "responses.sqlite", tmp_path / "restored.sqlite")
    settings = {"api_key_file": str(release / "keys.txt"), "responses_file": str(file)}
    with (
        internals.responses_of_any_age(),
        recordings.serving("qwen3", checkpoints, recordings.folder_store(tmp_path / "store"), **settings) as (http, *_),
    ):
        for key, recorded in read_json(release / "responses.json").items():
            assert as_far_as(recorded, recordings.reopen_response(http, key, recorded["response"]["id"])) == recorded


@in_releases_with("batch-results.jsonl")
def test_a_batch_goes_on_from_its_half_written_output(release, checkpoints, tmp_path):
    requests, results = release / "batch-requests.jsonl", tmp_path / "results.jsonl"
    shutil.copyfile(release / "batch-results.jsonl", results)
    *done, _ = results.read_bytes().splitlines()
    store = recordings.folder_store(tmp_path / "store")
    with recordings.serving("qwen3-lora", checkpoints, store) as (http, address, _):
        restore_state(release, tmp_path, http, address)
        run_cli("batch", requests, "--output", results, env={"CLUSTERCTL_HOME": str(tmp_path)})
    lines = results.read_bytes().splitlines()
    assert lines[: len(done)] == done
    added = sorted((line["custom_id"], line["response"]["status_code"]) for line in map(json.loads, lines[len(done) :]))
    assert added == [("cut-off", 200), ("not-begun", 200)]


def test_each_key_of_a_config_file_means_what_it_meant(release):
    recorded = json.loads((release / "config-values.json").read_text().replace("FOLDER", str(release)))
    assert as_far_as(recorded, internals.up_options(release / "config.yaml")) == recorded


def test_the_next_recording_s_config_file_sets_every_key(tmp_path):
    record.record_config(tmp_path)
    assert read_json(tmp_path / "config-values.json").keys() == internals.up_options().keys()


def test_a_state_file_opens_whole(release, tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTERCTL_HOME", str(tmp_path))
    (tmp_path / "default").mkdir()
    shutil.copy(release / "state.json", tmp_path / "default")
    internals.rewrite_state("default")
    recorded = read_json(release / "state.json")
    assert as_far_as(recorded, read_json(tmp_path / "default" / "state.json")) == recorded


def test_a_client_finds_a_cluster_by_its_state_file(release, checkpoints, tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTERCTL_HOME", str(tmp_path))
    with recordings.serving("qwen3", checkpoints, recordings.folder_store(tmp_path / "store")) as (http, address, _):
        restore_state(release, tmp_path, http, address)
        with Client() as client:
            assert client.model().name == "qwen3"


def test_bench_results_open_whole_and_each_objective_bounds_what_it_did(release):
    recorded = read_json(release / "bench.json")
    rewritten, page = internals.reread_bench_report((release / "bench.json").read_text())
    if recorded.pop("version") == 1:  # This version's `tpot_ms` was for the slowest tenth of gaps.
        recorded["objectives"] |= {"tpot_ms": None, "itl_ms": recorded["objectives"]["tpot_ms"]}
    assert as_far_as(recorded, json.loads(rewritten)) == recorded
    assert recorded["results"][0]["name"] in page
    assert f"ITL within {recorded['objectives']['itl_ms']:,g} ms" in page
