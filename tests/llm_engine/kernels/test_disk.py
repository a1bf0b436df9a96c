import errno
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from llm_engine.kernels.disk import cached_file
from llm_engine.spec.errors import StartError


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path))


def test_one_of_many_callers_writes_and_all_see_the_whole_file(tmp_path):
    writers = []

    def write(file):
        writers.append(file.write(b"first half, "))
        file.flush()
        time.sleep(0.1)
        file.write(b"second half")

    with ThreadPoolExecutor(6) as pool:
        contents = set(pool.map(lambda _: cached_file("a.v1", write).read_bytes(), range(6)))
    assert (contents, len(writers)) == ({b"first half, second half"}, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["a.v1"]


def test_what_a_killed_writer_left_is_not_kept(tmp_path):
    (tmp_path / "a.partial").write_bytes(b"left over from before")
    assert cached_file("a.v1", lambda file: file.write(b"at %d" % file.tell())).read_bytes() == b"at 0"


def test_a_full_disk_is_named_and_its_space_given_back(tmp_path):
    def write(file):
        file.write(bytes(100_000))
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(StartError, match=r"No space left.*CLUSTERCTL_CACHE"):
        cached_file("a.v1", write)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == 0
