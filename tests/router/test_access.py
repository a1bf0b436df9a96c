import pytest

from llm_engine.spec.errors import RequestError, StartError
from router.frontend.access import Access, read_keys


def verdict(check, authorization):
    try:
        check(authorization)
    except RequestError as error:
        return error.code
    return "ok"


@pytest.mark.parametrize(
    ("authorization", "inference", "admin"),
    [
        ("Bearer one", "ok", "permission_denied"),
        ("bearer  two ", "ok", "permission_denied"),
        ("Bearer root", "ok", "ok"),
        *((wrong, "invalid_api_key", "invalid_api_key") for wrong in (None, "Bearer", "one", "Basic one", "Bearer on")),
        ("Bearer é\ud800", "invalid_api_key", "invalid_api_key"),
    ],
)
def test_what_each_key_opens(authorization, inference, admin):
    access = Access(["one", "two"], ["root"])
    assert (verdict(access.check, authorization), verdict(access.check_admin, authorization)) == (inference, admin)


def test_without_api_keys_inference_is_open_and_admin_calls_are_not():
    for access in (Access([], ["root"]), Access([], [])):
        assert [verdict(access.check, key) for key in (None, "Bearer any")] == ["ok", "ok"]
        assert {verdict(access.check_admin, key) for key in (None, "Bearer ", "Bearer any")} == {"permission_denied"}


def test_a_key_file_is_read_as_people_save_it(tmp_path):
    (tmp_path / "keys").write_bytes(
        "one \r\n\r\n# the second team\r\n\ttwo\r\nsearch-team:\tth:ree".encode("utf-8-sig")
    )
    assert read_keys(tmp_path / "keys") == {"one": None, "two": None, "th:ree": "search-team"}


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"a name: secret", "line 1"), (b"one\nsecret two\n", "line 2"), ("secret".encode("utf-16"), "not UTF-8")],
)
def test_a_bad_key_file_is_refused_without_quoting_it(tmp_path, content, message):
    (tmp_path / "keys").write_bytes(content)
    with pytest.raises(StartError, match=message) as refusal:
        read_keys(tmp_path / "keys")
    assert "secret" not in str(refusal.value).replace(str(tmp_path), "")


def test_a_key_file_is_followed_while_it_is_good(tmp_path, caplog):
    file = tmp_path / "keys"
    file.write_text("one\nops: two\n")
    access = Access([], ["root"], str(file))

    def opened():
        return [key for key in ("one", "two", "three") if verdict(access.check, f"Bearer {key}") == "ok"]

    assert (opened(), access.check("Bearer two").name) == (["one", "two"], "ops")
    file.write_text("two\nthree\n")
    assert opened() == ["two", "three"]
    file.write_text("one\nnot a key\n")
    assert opened() == ["two", "three"] and caplog.text.count("line 2") == 1
    file.unlink()
    assert opened() == ["two", "three"]
    file.write_text("")  # Taking out the last key closes the cluster, and does not open it.
    assert opened() == [] and verdict(access.check, None) == "invalid_api_key"


def test_a_key_file_that_loses_the_name_of_a_tenant_is_used_with_a_warning(tmp_path, caplog):
    (file := tmp_path / "keys").write_text("nightly: a\nother: b\n")
    access = Access([], [], str(file), tenants=lambda: {"nightly"})
    file.write_text("renamed: a\n")
    assert [access.check("Bearer a").name for _ in range(2)] == ["renamed"] * 2
    [warning] = caplog.messages
    assert "no longer has a key named 'nightly'" in warning
