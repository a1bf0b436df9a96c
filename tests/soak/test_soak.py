import pytest

from tests.soak.soak import FAULTS, problems, soak

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("store", ["vineyard", "valkey"])
def test_a_short_soak_loses_no_request_and_changes_no_token(tmp_path, store):
    report = soak(tmp_path, store, requests=60, faults=len(FAULTS))
    assert problems(report) == []
    assert report["tally"]["same"] >= 50
    assert report["counters"]["migrations"] > 0
    assert report["counters"]["transferred_tokens"] > 0
