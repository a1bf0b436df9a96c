"""Finds the recorded releases, and holds what the recorder and the tests must do alike."""

from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from kv_store import StoreSpec
from tests.release import internals
from tests.release.checkpoints import token_ids, write_checkpoint

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/SHA256SUMS"))
# Each is a model and a degree of tensor parallelism. Between them they have a window, and chunks for each rank.
KV_CASES = {"gemma2": ("gemma2", 1), "qwen3": ("qwen3", 1), "qwen3-tp2": ("qwen3", 2)}
PROMPT = token_ids(65)  # This is one whole chunk, and the token that gives the first logits.


def folder_store(path):
    return StoreSpec(path.as_uri(), 1 << 24, timeout_s=60.0)


@contextmanager
def serving(case, parent, store, version=None, **options):
    """Serves one of `KV_CASES` on the `generic` instruction set, which gives the same bits on every host."""
    model, tp = KV_CASES[case]
    with (
        internals.only_instruction_set("generic", version),
        internals.serving(write_checkpoint(model, parent), store, tp, **options) as served,
    ):
        yield served


def complete(http, **fields):
    body = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return http.post("/v1/completions", json=body | fields).raise_for_status().json()


def checksums(release):
    files = sorted(path for path in release.rglob("*") if path.is_file() and path.name != "SHA256SUMS")
    return "".join(f"{sha256(path.read_bytes()).hexdigest()}  {path.relative_to(release)}\n" for path in files)
