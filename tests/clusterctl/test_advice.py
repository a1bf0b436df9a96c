"""What a user is told to do next suits the cluster, or the fault."""

import errno
import os
from pathlib import Path

import pytest

from clusterctl.commands.up import _welcome
from clusterctl.launch.config import make_launch_spec
from clusterctl.launch.spec import Event
from clusterctl.launch.state import Serving, StateFolder
from llm_engine.disk_cache import cached_bytes
from llm_engine.spec.errors import StartError


@pytest.mark.parametrize("embeds", [False, True])
def test_up_suggests_only_the_kind_of_request_that_its_model_answers(embeds):
    serving, ready = (
        Serving("127.0.0.1:1", "http://127.0.0.1:2", "", None),
        Event("ready", tasks={"tiny": "embed" if embeds else "generate"}),
    )
    text = _welcome(make_launch_spec({}), serving, StateFolder("default"), ready, detach=False)
    assert ("generate" in text, "/v1/completions" in text, "/v1/embeddings" in text) == (not embeds, not embeds, embeds)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES])
def test_only_a_full_cache_is_told_to_make_room(code, tmp_path, monkeypatch):
    def refuse(*_, **__):  # Permissions would not stop root.
        raise OSError(code, os.strerror(code))

    monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path))
    monkeypatch.setattr(Path, "mkdir", refuse)
    with pytest.raises(StartError, match="CLUSTERCTL_CACHE") as caught:
        cached_bytes("topic/name", lambda: [b"content"])
    assert ("make room" in str(caught.value)) == (code in (errno.ENOSPC, errno.EDQUOT))
