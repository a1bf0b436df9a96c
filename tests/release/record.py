"""Records the stored formats and the public surface of the installed clusterctl.

python -m tests.release.record            # writes COMMIT/ and COMMIT.json here, and adds the missing goldens
python -m tests.release.record --goldens  # only adds the goldens, as on a new processor or for a new KERNEL_VERSION
"""

import argparse
import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import tomllib
from contextlib import closing
from pathlib import Path

import yaml

import clusterctl
from tests.release import goldens, internals, promises, recordings, surface
from tests.release.checkpoints import write_adapter, write_checkpoint
from tests.support.arm import EmulatedArm, prepare_arm
from tests.support.clusters import TestCluster
from tests.support.stores import running_store, valkey_client

CHECKOUT = Path(clusterctl.__file__).parents[1]
DEVELOPER_PAGES = (
    "docs/architecture.md",
    "docs/development.md",
    "docs/glossary.md",
    "docs/kernels.md",
    "docs/layers.md",
)
# Every key has a value here that is not its default.
CONFIG = """\
version: 1
name: recorded
model: organisation/model
revision: 1e10
tokenizer: organisation/tokenizer
device: cpu
dtype: float16
attention-backend: reference
kv-cache-dtype: int8
quantization: int4
instruction-set: avx2
speculate: organisation/draft
draft-quantization: int8
lora:
  sql: organisation/sql-adapter
  local: ./adapter
served-model-name: [first, second]
chat-template: config.yaml
tool-call-parser: hermes
prefill: 2
decode: 3
tp: 2
prefill-tp: 4
decode_tp: 8
disaggregate: always
routing: round-robin
threads: 5
memory: 8GiB
idle-timeout: 10m
max-model-len: 4096
token-budget: 96
max-num-seqs: 24
num-blocks: 700
gpu-memory-utilization: 0.75
enforce-eager: true
no-prefix-cache: true
ttft-slo: 1.5
tpot-slo: 50ms
itl-slo: 120ms
min-workers: 4
max-workers: 9
ray-address: head.example:6379
prefill-resource: fast=1
decode-resource: [large=0.5]
prefill-label: [zone=a]
decode-label: [zone=b, rack=7]
placement-timeout: 45
store:
  - vineyard
  - file:///var/kv?size=8GiB
store-size: 2GiB
store-cache: false
request-timeout: 15m
queue-timeout: 15
max-queued: 32
worker-timeout: 20
start-timeout: 300
shutdown-delay: 2
shutdown-grace: 12
host: localhost
grpc-port: 50052
http-port: 8001
metrics-port: 8002
frontends: 3
dashboard-port: 8266
api-key-file: config.yaml
admin-key-file: config.yaml
allow-no-key: yes
share-cache: true
allowed-hosts: [proxy.example]
allowed-media-domains: [images.example]
max-images: 8
allowed-origins: ["http://localhost:3000"]
tls-cert: config.yaml
tls-key: config.yaml
tenants:
  search-team: {weight: 0.2, max-concurrency: 64, tokens-per-minute: 200000, min-priority: 5}
"""
KEY_FILE = """\
# Two keys have one name, as during a rotation.
search-team: first-test-key
search-team:   second-test-key

ada@example.org: third-test-key
unnamed-test-key
colon:without-a-space
#commented-out-key
"""
WRONG_KEYS = ["search-team", "without-a-space", "commented-out-key", "#commented-out-key"]
CHAT = {"model": "qwen3", "messages": [{"role": "user", "content": "Grüß dich"}], "max_tokens": 2}
BATCH = [
    {"custom_id": "chat", "method": "POST", "url": "/v1/chat/completions", "body": CHAT},
    {"custom_id": "refused", "url": "/v1/completions", "body": {"prompt": "a", "temperature": -1}},
    "This line is no request, and has no id.",
    {"custom_id": "adapter", "url": "/v1/chat/completions", "body": CHAT | {"model": recordings.ADAPTER_NAME}},
    {"custom_id": "message", "url": "/v1/messages", "body": CHAT},
    {"custom_id": "cut-off", "url": "/v1/completions", "body": {"prompt": "b", "max_tokens": 2}},
    {"custom_id": "not-begun", "url": "/v1/completions", "body": {"prompt": "c", "max_tokens": 2}},
]


def record_goldens(scratch):
    known = goldens.recorded() if goldens.FILE.exists() else {}
    for (name, model, dtype), emulated in goldens.RUNS:
        key = goldens.key(name, model, dtype, emulated)
        if key not in known and goldens.can_run(name, emulated):
            known[key] = goldens.compute(name, model, dtype, scratch, emulated)
    write_json(goldens.FILE, known)
    if not prepare_arm():
        sys.exit("error: Arm's goldens were not recorded, since they need qemu and an arm64 Python from Debian 12")
    with closing(EmulatedArm()) as arm:
        for case in goldens.ARM_CASES:
            if (key := goldens.key(*case, emulated=True)) not in known:
                known[key] = goldens.compute_on_arm(*case, scratch, arm)
    write_json(goldens.FILE, known)


def record_config(out):
    (out / "config.yaml").write_text(CONFIG)
    values, defaults = internals.up_options(out / "config.yaml"), internals.up_options()
    if unset := [key for key in values if values[key] == defaults[key]]:
        sys.exit(f"error: CONFIG in {__file__} must set {', '.join(unset)}")
    assert len(yaml.safe_load(CONFIG)) == len(values) + 1
    write_json(out / "config-values.json", json.loads(json.dumps(values).replace(str(out), "FOLDER")))


def record_kv_and_surface(out, scratch):
    answers = {}
    for case in recordings.KV_CASES:
        store = scratch / f"store-{case}"
        with recordings.serving(case, scratch, recordings.folder_store(store)) as (http, _, status):
            answers[case] = recordings.complete(http, case)["choices"][0]["token_ids"]
            at_rest = status()
            if case == "qwen3":
                for part, lines in surface.describe(http, at_rest).items():
                    write_lines(out / "surface" / f"{part}.txt", lines)
        shutil.copytree(store, out / "kv" / case)
    with running_store("valkey") as store, valkey_client(store) as client:
        with recordings.serving("qwen3", scratch, store.spec) as (http, _, status):
            recordings.complete(http)
            status()
        # A value is named by the file of the folder store that has the same bytes.
        files = {path.read_bytes(): str(path.relative_to(out)) for path in (out / "kv").rglob("*.kv")}
        valkey = {key.hex(): files[client.get(key)] for key in client.keys()}  # noqa: SIM118 (not a dict)
    write_json(out / "kv.json", {"kernel_version": internals.kernel_version(), "answers": answers, "valkey": valkey})


def write_key_file(out):
    (out / "keys.txt").write_text(KEY_FILE)
    return str(out / "keys.txt")


def record_keys(out, scratch):
    keys = [line.split()[-1] for line in KEY_FILE.splitlines() if line and not line.startswith("#")]
    store = recordings.folder_store(scratch / "store-keys")
    with recordings.serving("qwen3", scratch, store, api_key_file=write_key_file(out)) as (http, _, status):
        write_json(out / "keys.json", recordings.try_keys(http, status, keys + WRONG_KEYS))


def record_responses(out, scratch):
    """Stores a response for a named key and for an unnamed one, since the file says whose each is."""
    store, file = recordings.folder_store(scratch / "store-responses"), scratch / "responses.sqlite"
    settings = {"api_key_file": write_key_file(out), "responses_file": str(file)}
    with recordings.serving("qwen3", scratch, store, **settings) as (http, _, _):
        stored = {key: recordings.respond(http, key) for key in ("first-test-key", "unnamed-test-key")}
        # A backup has what is still in the write-ahead log too.
        with closing(sqlite3.connect(file)) as live, closing(sqlite3.connect(out / "responses.sqlite")) as copy:
            live.backup(copy)
        reopened = {key: recordings.reopen_response(http, key, stored[key]["id"]) for key in stored}
    write_json(out / "responses.json", reopened)


def record_batch(out, cluster):
    """Leaves the output as a kill would, with its last line but one half written."""
    requests, results = out / "batch-requests.jsonl", out / "batch-results.jsonl"
    write_lines(requests, (json.dumps(line, ensure_ascii=False) for line in BATCH))
    cluster.cli("batch", requests, "--output", results, "--concurrency=1")
    *done, cut_off, _ = results.read_bytes().splitlines(keepends=True)
    results.write_bytes(b"".join(done) + cut_off[: len(cut_off) // 2])


def record_running_cluster(out, scratch):
    (scratch / "prompt.txt").write_text("A pinned prompt must fill one chunk of sixty-four tokens at least.")
    options = {"model": write_checkpoint("qwen3", scratch), "served_model_name": "qwen3", "disaggregate": "always"}
    options |= {"lora": {recordings.ADAPTER_NAME: write_adapter(scratch)}, "instruction_set": "generic"}
    with TestCluster(scratch / "home", **options) as cluster:
        cluster.cli("cache", "pin", scratch / "prompt.txt", "--as", "text", "--cache-salt", "tenant")
        cluster.cli("cache", "pin", scratch / "prompt.txt", "--as", "text", "--model", recordings.ADAPTER_NAME)
        record_batch(out, cluster)
        load = ("--requests=3", "--input-tokens=20", "--output-tokens=4", "--concurrency=1", "--prompt-form=text")
        cluster.cli("bench", *load, "--ttft-slo=60s", "--tpot-slo=20s", "--itl-slo=30s", "--out", scratch / "bench")
        for name, command in (("status", ["status"]), ("cache-stats", ["cache", "stats"])):
            printed = json.loads(cluster.cli(*command, "--json").stdout)
            write_lines(out / f"{name}-fields.txt", sorted(set(surface.json_fields(printed))))
        shutil.copyfile(scratch / "bench.json", out / "bench.json")
        shutil.copyfile(cluster.home / "default" / "pins.json", out / "pins.json")
        state = (cluster.home / "default" / "state.json").read_text()
    for path, stand_in in ((sys.executable, "python"), (json.loads(state)["run_folder"], "RUN_FOLDER"), (scratch, "")):
        state = state.replace(str(path), stand_in)
    (out / "state.json").write_text(state)


def record_documentation(release):
    """Notes the version of the release's commit, and which names of its surface its user docs leave out."""
    files = git("ls-tree", "--name-only", release.name, "README.md", "docs/").split()
    user_pages = [file for file in files if file.endswith(".md") and file not in DEVELOPER_PAGES]
    parts = {path.stem: path.read_text().splitlines() for path in (release / "surface").iterdir()}
    undocumented = promises.undocumented_names(parts, [git("show", f"{release.name}:{page}") for page in user_pages])
    version = tomllib.loads(git("show", f"{release.name}:pyproject.toml"))["project"]["version"]
    write_json(release.with_suffix(".json"), {"version": version, "undocumented": undocumented})


def refuse_local_paths(out, scratch):
    local = (scratch, Path(sys.prefix), CHECKOUT)
    for path in out.rglob("*"):
        if path.is_file() and any(bytes(folder) in path.read_bytes() for folder in local):
            sys.exit(f"error: {path.relative_to(out)} holds a path of this machine; replace it in {__file__}")


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def write_lines(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=CHECKOUT, text=True).strip()


def released_commit():
    if git("status", "--porcelain", "--", ":(exclude)tests"):
        sys.exit("error: the checkout has changes outside tests/; a recording must come from a commit's product")
    return git("rev-parse", "--short=7", "HEAD")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--goldens", action="store_true", help="Only add the goldens that are missing.")
    only_goldens = parser.parse_args().goldens
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        if not only_goldens:
            folder, out = recordings.HERE / released_commit(), scratch / "recording"
            if folder.exists():
                sys.exit(f"error: {folder} exists, and a recording never changes")
            out.mkdir()
            record_config(out)
            record_kv_and_surface(out, scratch)
            record_keys(out, scratch)
            record_responses(out, scratch)
            record_running_cluster(out, scratch)
            refuse_local_paths(out, scratch)
            (out / "SHA256SUMS").write_text(recordings.checksums(out))
            shutil.copytree(out, folder)
            record_documentation(folder)
        record_goldens(scratch)


if __name__ == "__main__":
    main()
