"""A program written against a release keeps working: the public surface may grow, but loses nothing."""

import pytest

from clusterctl import LLM, RequestError, SamplingParams
from tests.release import recordings, surface
from tests.release.checkpoints import write_checkpoint

PARTS = sorted(path for release in recordings.RELEASES for path in (release / "surface").iterdir())


@pytest.fixture(scope="module")
def current(checkpoints, tmp_path_factory):
    store = recordings.folder_store(tmp_path_factory.mktemp("store"))
    with recordings.serving("qwen3", checkpoints, store) as (http, _, status):
        recordings.complete(http)
        return surface.describe(http, status())


@pytest.mark.parametrize("part", PARTS, ids=lambda path: f"{path.parents[1].name}-{path.stem}")
def test_nothing_public_is_dropped_or_changed(current, part):
    assert surface.broken_promises(part.read_text().splitlines(), current[part.stem]) == []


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
    assert surface.broken_promises(["f(a)", "f(b) = 1", "f() demands: a"], later) == broken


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
