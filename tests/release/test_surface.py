"""A program that follows a release's docs keeps working, unless the changelog says what to change in it."""

import json

import pytest

from clusterctl import LLM, RequestError, SamplingParams
from tests.release import promises, recordings, surface
from tests.release.checkpoints import write_checkpoint

PARTS = sorted(path for release in recordings.RELEASES for path in (release / "surface").iterdir())


@pytest.fixture(scope="module")
def current(checkpoints, tmp_path_factory):
    store = recordings.folder_store(tmp_path_factory.mktemp("store"))
    with recordings.serving("qwen3", checkpoints, store) as (http, _, status):
        recordings.complete(http)
        return surface.describe(http, status())


@pytest.mark.parametrize("part", PARTS, ids=lambda path: f"{path.parents[1].name}-{path.stem}")
def test_nothing_documented_is_dropped_or_changed_unannounced(current, part):
    broken = promises.broken(part.parents[1], part.stem, part.read_text().splitlines(), current[part.stem])
    assert broken == [], "restore these, or name each in the first column under Upgrading in CHANGELOG.md"


@pytest.mark.parametrize(
    ("later", "broken"),
    [
        (["f(a)", "f(b) = 1", "f(c) = 2", "f() demands: a", "g() demands: x"], []),
        (["f(a)", "f(b) = 1", "f() demands:"], []),
        (["f(a)", "f(b) = 2", "f() demands: a"], ["f(b) = 1"]),
        (["f(a)", "f(b) = 1", "f(c)", "f() demands: a c"], ["f() demands: a"]),
    ],
)
def test_an_addition_passes_unless_old_callers_must_supply_it(later, broken):
    assert surface.lost_lines(["f(a)", "f(b) = 1", "f() demands: a"], later) == broken


CHANGELOG = """\
## 0.10.0

### Upgrading

| What changed | What to do |
| --- | --- |
| `bench --rate` has no default, and `bench` is quieter. | Use `bench --seed`. |
| The module `shop.carts` is gone, and `shop` is smaller. | |

### New

| `shop.open` | is faster |

## 0.9.0

### Upgrading

| `shop.close` waits. | |
"""


@pytest.mark.parametrize(
    ("part", "lost", "passes"),
    [
        ("commands", "clusterctl bench --rate = 2", True),
        ("commands", "clusterctl up --rate = 2", False),
        ("commands", "clusterctl bench --rate-limit = 2", False),
        ("commands", "clusterctl bench --seed takes <int>", False),  # named only in the remedy
        ("python", "shop.carts.Cart(size) is a keyword", True),
        ("python", "shop.open", False),  # named outside the table, and `shop` itself is still there
        ("python", "shop.close", False),  # named by the recorded version itself
        ("python", "shop.open(secret) = 1", True),  # never documented
        ("http", "POST /open request.secret: string", False),
    ],
)
def test_a_lost_line_passes_only_if_no_doc_showed_it_or_the_changelog_names_it(
    tmp_path, monkeypatch, part, lost, passes
):
    monkeypatch.setattr(promises, "CHANGELOG", tmp_path / "CHANGELOG.md")
    promises.CHANGELOG.write_text(CHANGELOG)
    pages = [
        "A secret: `shop.open()`, `--rate`\n```\nshop.close(); shop.carts.Cart(size)\nup bench --seed --rate-limit```"
    ]
    undocumented = promises.undocumented_names({"python": ["shop.open(secret) = 1"], part: [lost]}, pages)
    (tmp_path / "release.json").write_text(json.dumps({"version": "0.9.0", "undocumented": undocumented}))
    broken = promises.broken(tmp_path / "release", part, [lost], ["shop", "clusterctl bench"])
    assert broken == ([] if passes else [lost])


def test_the_keywords_that_no_signature_shows_are_still_taken(checkpoints):
    engine = {"revision": None, "device": "cpu", "dtype": "bfloat16", "max_model_len": 256, "token_budget": 256}
    engine |= {"max_num_seqs": 4, "num_blocks": 128, "gpu_memory_utilization": 0.5, "prefix_cache": False}
    request = {"cache_salt": "tenant", "priority": 1, "add_special_tokens": False, "max_tokens": 3, "progress": False}
    chat = {"tools": [], "tool_choice": "none", "parallel_tool_calls": False, "chat_template_kwargs": {"a": 1}}
    chat |= {"reasoning_effort": "low", "add_generation_prompt": True, "continue_final_message": False}
    params = SamplingParams(temperature=0, ignore_eos=True)
    with LLM(write_checkpoint("qwen3", checkpoints), **engine) as llm:
        (continued,) = llm.generate("low<s>user: Hi</s>", params, **request)
        (answered,) = llm.chat([{"role": "user", "content": "Hi"}], params, **request, **chat)
    assert len(continued.token_ids) == 3 and answered.token_ids == continued.token_ids


def test_a_request_error_has_the_attributes_that_callers_read():
    error = RequestError("invalid_request", "the cause", "prompt")
    assert (error.code, error.message, error.param, str(error)) == (
        "invalid_request",
        "the cause",
        "prompt",
        "the cause",
    )
