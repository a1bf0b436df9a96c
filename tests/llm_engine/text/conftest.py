import pytest

from tests.llm_engine.text.families import Model


@pytest.fixture(scope="session", params=["special", "added", "spelled"])
def marked(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("markers"), request.param)
