import pytest

from tests.release.recordings import RELEASES


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder of one release's recordings."""
    return request.param


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """The folder into which the tests write the checkpoints."""
    return tmp_path_factory.mktemp("checkpoints")
