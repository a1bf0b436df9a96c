"""The JSON that commands print keeps every field that a release printed. Only a real cluster gives all of them."""

import json

import pytest

from tests.release import promises
from tests.release.recordings import RELEASES
from tests.release.surface import json_fields


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
@pytest.mark.parametrize("command", ["status", "cache stats"])
def test_no_field_is_dropped(tiny_cluster, release, command):
    part = f"{command.replace(' ', '-')}-fields"
    recorded = (release / f"{part}.txt").read_text().split()
    printed = json.loads(tiny_cluster.call(*command.split(), "--json").stdout)
    assert promises.broken(release, part, recorded, list(json_fields(printed))) == []
