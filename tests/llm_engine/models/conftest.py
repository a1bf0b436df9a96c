import json
import shutil

import pytest

from tests.support.checkpoints import tiny_checkpoint


@pytest.fixture
def own_checkpoint(tmp_path_factory):
    """Makes a copy of a tiny checkpoint to alter, with `settings` written over its config.json."""

    def copy(settings=None, **arguments):
        folder = shutil.copytree(tiny_checkpoint(**arguments), tmp_path_factory.mktemp("own") / "model")
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | (settings or {})))
        return folder

    return copy
