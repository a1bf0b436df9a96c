import pytest

from tests.soak.soak import FAULTS, problems, soak

pytestmark = pytest.mark.cluster


# A soak starts some twenty processes under load, which can take minutes. Each of its waits has a deadline of its own.
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("store", "family", "faults"),
    [("vineyard", "gemma3_text", len(FAULTS)), ("valkey", "qwen3_5", FAULTS.index("update"))],
)
def test_a_short_soak_loses_no_request_and_changes_no_token(tmp_path, store, family, faults):
    """The changes of models take half of a soak's time, so only one of the two has them."""
    report = soak(tmp_path, store, requests=60, faults=faults, family=family, pause_s=3)
    assert problems(report) == [], report
    assert report["tally"]["same"] >= 50
    assert report["counters"]["migrations"] > 0
    assert report["counters"]["preemptions"] > 0
    assert report["counters"]["transferred_tokens"] > 0
    assert report["counters"]["drafted_tokens"] > report["counters"]["accepted_tokens"] > 0
