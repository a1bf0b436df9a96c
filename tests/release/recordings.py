"""Finds the recorded releases, and holds what the recorder and the tests must do alike."""

from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from kv_store import StoreSpec
from tests.release import internals
from tests.release.checkpoints import token_ids, write_adapter, write_checkpoint


class KVCase(NamedTuple):
    """A way to serve a model, whose chunks a release records."""

    model: str
    tp: int = 1
    kv_cache_dtype: str = "auto"
    adapter: bool = False
    hit_tokens: int = 64  # The prompt has one more, which gives the first logits.


HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/SHA256SUMS"))
KV_CASES = {
    "gemma2": KVCase("gemma2"),  # with a sliding window
    "gemma2-int8": KVCase("gemma2", kv_cache_dtype="int8"),
    "qwen3": KVCase("qwen3"),
    "qwen3-tp2": KVCase("qwen3", tp=2),
    "qwen3-lora": KVCase("qwen3", adapter=True),
    "qwen3_5": KVCase("qwen3_5_text", hit_tokens=512),  # up to the first snapshot of its recurrent state
}
ADAPTER_NAME = "tuned"
ADMIN_KEY = "admin-key-for-tests"


def releases_with(name):
    """Returns the releases that recorded this file. An early one lacks what came later."""
    return [release for release in RELEASES if (release / name).exists()]


def folder_store(path):
    return StoreSpec(path.as_uri(), 1 << 24, timeout_s=60.0)


@contextmanager
def serving(case, parent, store, version=None, pins_file=None, **frontend_settings):
    """Serves one of `KV_CASES` on the `generic` instruction set, which gives the same bits on every host."""
    model, tp, kv_cache_dtype, adapter, _ = KV_CASES[case]
    options = {"prefill_tp": tp, "decode_tp": tp, "kv_cache_dtype": kv_cache_dtype, "pins_file": pins_file}
    options["lora"] = (f"{ADAPTER_NAME}={write_adapter(parent)}",) if adapter else ()
    frontends = {"served_model_names": (model,), "admin_keys": (ADMIN_KEY,), **frontend_settings}
    with (
        internals.only_instruction_set("generic", version),
        internals.serving(write_checkpoint(model, parent), store, options, frontends) as served,
    ):
        yield served


def complete(http, case="qwen3", key=None, **fields):
    """Returns the answer to the prompt of one of `KV_CASES`."""
    body = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    body["prompt"] = token_ids(KV_CASES[case].hit_tokens + 1)
    if KV_CASES[case].adapter:
        body["model"] = ADAPTER_NAME
    return http.post("/v1/completions", json=body | fields, headers=_bearer(key)).raise_for_status().json()


def try_keys(http, status, keys):
    """Sends a request with each key. Returns the status of each, and how many the metrics count for each name."""
    body = {"prompt": "Hi", "max_tokens": 1}
    statuses = {key: http.post("/v1/completions", json=body, headers=_bearer(key)).status_code for key in keys}
    status()
    families = text_string_to_metric_families(http.get("/metrics", headers=_bearer(ADMIN_KEY)).text)
    (requests,) = (family for family in families if family.name == "clusterctl_key_requests")
    return {"statuses": statuses, "requests": {sample.labels["key"]: sample.value for sample in requests.samples}}


def respond(http, key, **fields):
    body = {"input": "Hi", "max_output_tokens": 16, "temperature": 0} | fields
    return http.post("/v1/responses", json=body, headers=_bearer(key)).raise_for_status().json()


def reopen_response(http, key, response_id):
    """Returns a stored response, and the length of the prompt that goes on from it."""
    response = http.get(f"/v1/responses/{response_id}", headers=_bearer(key)).raise_for_status().json()
    following = respond(http, key, previous_response_id=response_id, store=False)
    return {"response": response, "next_input_tokens": following["usage"]["input_tokens"]}


def _bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def checksums(release):
    files = sorted(path for path in release.rglob("*") if path.is_file() and path.name != "SHA256SUMS")
    return "".join(f"{sha256(path.read_bytes()).hexdigest()}  {path.relative_to(release)}\n" for path in files)
