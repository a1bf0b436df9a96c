"""Stored responses lie in a private, bounded file, and a response says whether it was kept."""

import asyncio
import sqlite3
import threading
import time
from contextlib import ExitStack, closing, contextmanager

import pytest

from llm_engine.spec.errors import RequestError, StartError
from router.frontend import stored_responses
from router.frontend.stored_responses import MAX_AGE_S, StoredResponses, check_file
from tests.support.frontends import named_events, scripted_frontends
from tests.support.text_models import smollm2_config

TEXT = b"x" * 10_000


@pytest.fixture
def path(tmp_path):
    return tmp_path / "responses.sqlite"


def put(store, tenant, name, text=TEXT):
    return asyncio.run(store.put(tenant, name, b"{}", text))


def get(store, tenant, name):
    return asyncio.run(store.get(tenant, name, "conversation"))


def on_disk(path):
    return b"".join(file.read_bytes() for file in path.parent.glob(f"{path.name}*") if "shm" not in file.name)


@contextmanager
def frontends_on(path, **settings):
    with scripted_frontends(smollm2_config(), responses_file=str(path), **settings) as served:
        served.dispatcher.script = [827, 2]
        yield served


def test_a_tenants_conversation_outlives_a_restart_and_a_change_of_key(path, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("team: old\n")
    with frontends_on(path, api_key_file=str(keys)) as served:
        first = served.http.post("/v1/responses", json={"input": "hello"}, headers={"x-api-key": "old"}).json()
        assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("responses.sqlite*")} == {0o600}
    keys.write_text("team: new\nother: theirs\n")
    check_file(path)
    with frontends_on(path, api_key_file=str(keys)) as served:
        url, body = f"/v1/responses/{first['id']}", {"input": "more", "previous_response_id": first["id"]}
        assert served.http.get(url, headers={"x-api-key": "theirs"}).status_code == 404
        assert served.http.get(url, headers={"x-api-key": "new"}).json() == first and first["store"]
        second = served.http.post("/v1/responses", json=body, headers={"x-api-key": "new"}).json()
        assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"]


def test_a_response_that_is_not_kept_says_so_and_a_locked_file_is_still_read(path, monkeypatch):
    monkeypatch.setattr(stored_responses, "LOCK_WAIT_S", 0.01)
    with frontends_on(path) as served, ExitStack() as stack:
        kept = named_events(served.http.post("/v1/responses", json={"input": "hi", "stream": True}))[-1]["response"]
        stack.enter_context(closing(sqlite3.connect(path))).execute("BEGIN IMMEDIATE")
        body = {"input": "more", "previous_response_id": kept["id"]}
        whole = served.http.post("/v1/responses", json=body).json()
        streamed = named_events(served.http.post("/v1/responses", json=body | {"stream": True}))[-1]["response"]
        for response in (whole, streamed):
            assert (response["status"], response["store"]) == ("completed", False)
            assert served.http.get(f"/v1/responses/{response['id']}").status_code == 404
        assert served.http.get(f"/v1/responses/{kept['id']}").json() == kept and kept["store"]
        assert served.http.delete(f"/v1/responses/{kept['id']}").status_code == 503


def test_a_disk_that_hangs_holds_up_no_request_for_long(path, monkeypatch):
    monkeypatch.setattr(stored_responses, "DEADLINE_S", 0.01)
    monkeypatch.setattr(stored_responses, "_expire", lambda _: disk_is_back.wait())
    disk_is_back = threading.Event()
    with closing(StoredResponses(path)) as store:
        try:
            assert not put(store, "", "first")
            with pytest.raises(RequestError, match="retry later"):
                get(store, "", "first")
        finally:
            disk_is_back.set()


def test_a_full_store_drops_the_least_recently_used_of_the_tenant_that_holds_the_most(path):
    with closing(StoredResponses(path, max_bytes=90_000)) as store:
        assert put(store, "quiet", "only")
        for number in range(100):
            assert put(store, "busy", str(number)) and get(store, "busy", "0")
        assert not put(store, "huge", "over", 2 * TEXT)
        assert [number for number in range(100) if get(store, "busy", str(number))] == [0, *range(94, 100)]
        assert get(store, "quiet", "only") == TEXT and not get(store, "huge", "over")
        assert asyncio.run(store.delete("quiet", "only"))
        assert len(on_disk(path)) < 2 * 90_000


def test_frontends_that_make_the_file_at_once_share_it(path):
    async def put_in_each():
        return await asyncio.gather(*(store.put("", str(number), b"{}", TEXT) for number, store in enumerate(stores)))

    with ExitStack() as stack:
        stores = [stack.enter_context(closing(StoredResponses(path))) for _ in range(4)]
        assert all(asyncio.run(put_in_each()))
        assert all(get(store, "", str(number)) == TEXT for store in stores for number in range(4))


def test_a_response_of_over_32_mib_is_kept(path):
    with closing(StoredResponses(path)) as store:
        assert put(store, "", "large", text := b"x" * (33 << 20)) and get(store, "", "large") == text


def test_what_has_expired_or_was_deleted_is_erased_from_the_disk(path, monkeypatch):
    with closing(StoredResponses(path)) as store:
        assert put(store, "", "old", b"first secret") and put(store, "", "deleted", b"second secret")
        assert not asyncio.run(store.delete("another", "deleted"))
        assert asyncio.run(store.delete("", "deleted"))
        assert b"first secret" in on_disk(path) and b"second secret" not in on_disk(path)
        later = time.time() + MAX_AGE_S
        monkeypatch.setattr(time, "time", lambda: later)
        assert get(store, "", "old") is None
    check_file(path)
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT count(*) FROM texts").fetchone() == (0,)


def test_a_newer_or_foreign_file_is_refused_and_left_as_it_is(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    for content, cause in ((path.read_bytes(), "version 2"), (b"notes" * 100, "not a database")):
        path.write_bytes(content)
        with pytest.raises(StartError, match=f"{cause}.*move the file away"):
            check_file(path)
        assert path.read_bytes() == content
