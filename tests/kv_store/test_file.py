import os
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kv_store import StoreError, StoreSpec
from kv_store.buffer import KVBuffer
from kv_store.chunk_format import stored_bytes
from kv_store.factory import open_connector
from tests.support.chunks import fill, get, make_chunks, put

BUDGET = 10 * stored_bytes(1000)
WRITER = """
import sys
from kv_store import Item, StoreSpec
from kv_store.factory import open_connector
url, budget, writer = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
connector = open_connector(StoreSpec(url, budget, timeout_s=30))
for number in range(30):
    assert connector.put([Item(bytes([number, writer] * 16), 1000 + number)], lambda *_: True, 600) == [None]
"""


def open_folder(folder, budget=BUDGET, timeout_s=30.0):
    connector = open_connector(StoreSpec(folder.as_uri(), budget, timeout_s=timeout_s))
    return connector, KVBuffer(connector, connector.spec.ttl_s)


def files(folder):
    return list(folder.rglob("*.kv"))


def test_the_budget_holds_with_several_writing_processes(tmp_path):
    def write(writer):
        subprocess.run([sys.executable, "-c", WRITER, tmp_path.as_uri(), str(BUDGET), str(writer)], check=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(3)))
    assert BUDGET - 1100 < sum(file.stat().st_size for file in files(tmp_path)) <= BUDGET
    assert list(tmp_path.glob("*/tmp/*")) == []


def test_a_full_folder_loses_what_was_used_least_recently(tmp_path):
    (_, first), (_, second) = open_folder(tmp_path), open_folder(tmp_path)
    old = make_chunks(range(10))
    put(first, old)
    put(second, make_chunks([10]))  # takes old[0], and notes the next ones
    get(first, old[1:2])
    put(second, make_chunks([11]))
    assert get(first, old) == ["missing", None, "missing"] + [None] * 7


def test_files_removed_by_hand_cost_no_room(tmp_path):
    connector, buffer = open_folder(tmp_path / "my cache")
    put(buffer, make_chunks(range(10)))
    for file in files(tmp_path):
        file.unlink()
    assert put(buffer, make_chunks(range(10, 20))) == get(buffer, make_chunks(range(10, 20))) == [None] * 10
    shutil.rmtree(tmp_path / "my cache")
    assert connector.scan() == []
    assert put(buffer, make_chunks([1])) == [None]


def test_a_scan_sweeps_stale_temporary_files_and_nothing_of_the_users(tmp_path):
    connector, buffer = open_folder(tmp_path)
    put(buffer, make_chunks([1]))
    (chunk_file,), temp = files(tmp_path), tmp_path / "clusterctl.v1" / "tmp"
    kept = [tmp_path / chunk_file.name, chunk_file.with_name("notes.txt"), temp / "fresh"]
    for file in (*kept, temp / "stale"):
        file.write_text("text")
        os.utime(file, (time.time() if file.name == "fresh" else 0,) * 2)
    assert len(connector.scan()) == 1
    assert all(file.exists() for file in kept)
    assert not (temp / "stale").exists()
    assert temp.parent.stat().st_mode & 0o777 == 0o700


def test_a_file_cut_short_by_a_crash_is_damaged(tmp_path):
    _, buffer = open_folder(tmp_path)
    put(buffer, make_chunks([1]))
    os.truncate(*files(tmp_path), 0)
    assert get(buffer, make_chunks([1])) == ["damaged"]
    assert put(buffer, make_chunks([1])) == get(buffer, make_chunks([1])) == [None]


def test_a_write_that_the_disk_cuts_off_is_refused_and_leaves_nothing(tmp_path):
    script = f"""
import resource
from kv_store import Item, StoreSpec
from kv_store.factory import open_connector
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, {resource.getrlimit(resource.RLIMIT_FSIZE)[1]}))
connector = open_connector(StoreSpec({tmp_path.as_uri()!r}, 10**6, timeout_s=30))
print(connector.put([Item(bytes(32), 9000)], lambda *_: True, 600))
"""
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "kind='refused', detail='disk full" in printed
    assert files(tmp_path) == list(tmp_path.glob("*/tmp/*")) == []


def test_a_read_that_hangs_gives_up(tmp_path):
    chunks = make_chunks([1])
    open_folder(tmp_path)[1].put(chunks, fill)
    (file,) = files(tmp_path)
    file.unlink()
    os.mkfifo(file)  # opening it blocks, as on a dead network mount
    assert get(open_folder(tmp_path, timeout_s=0.2)[1], chunks) == ["unavailable"]
    os.close(os.open(file, os.O_RDWR))


def test_a_path_that_is_a_file_fails_the_ping(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="Not a directory"):
        open_folder(tmp_path / "file")[0].ping()
