"""`clusterctl cache` on a real cluster. Each test has a salt of its own, so that it starts cold."""

import json

import pytest

from clusterctl import UsageError
from clusterctl.commands.prompt_file import MAX_PROMPT_CHARACTERS, read_prompt

RULES = "\n".join(f"Rule {number}: the answer to a question is short." for number in range(12))


@pytest.fixture
def client(tiny_cluster):
    with tiny_cluster.client() as client:
        yield client


@pytest.fixture
def rules(tmp_path):
    """As a Windows editor saves it."""
    path = tmp_path / "rules.txt"
    path.write_text(RULES + "\n\n", encoding="utf-8-sig", newline="\r\n")
    return path


def cached_tokens(client, salt):
    """Of a completion, a chat with the rules as its system prompt, and a chat that opens with them."""
    options = {"max_tokens": 1, "cache_salt": salt}
    replies = [
        client.generate(RULES + " Why?", **options),
        client.chat([{"role": "system", "content": RULES}, {"role": "user", "content": "Why?"}], **options),
        client.chat([{"role": "user", "content": RULES + "\nWhy?"}], **options),
    ]
    return [reply.usage.cached_tokens for reply in replies]


def stats(cluster):
    return json.loads(cluster.call("cache", "stats", "--json").stdout)


def test_a_warmed_file_hits_for_completions_and_chats_until_cleared(tiny_cluster, client, rules):
    assert tiny_cluster.call("cache", "warm", rules, "--cache-salt", "warm").stdout.count("warmed") == 3
    assert min(cached_tokens(client, "warm")) >= len(client.tokenize(RULES)) // 64 * 64 > 128
    assert cached_tokens(client, "another tenant") == [0, 0, 0]
    assert stats(tiny_cluster)["stores"][0]["kind"] in tiny_cluster.call("cache", "stats").stdout
    tiny_cluster.call("cache", "clear")
    assert cached_tokens(client, "warm") == [0, 0, 0]


def test_a_pin_holds_room_until_unpinned(tiny_cluster, client, rules):
    arguments = (rules, "--cache-salt", "pin", "--as", "system")
    tiny_cluster.call("cache", "pin", *arguments)
    assert stats(tiny_cluster)["stores"][0]["pinned_bytes"] > 0
    assert [count > 128 for count in cached_tokens(client, "pin")] == [False, True, False]
    tiny_cluster.call("cache", "unpin", *arguments)
    assert stats(tiny_cluster)["stores"][0]["pinned_bytes"] == 0


def test_a_pin_whose_file_has_changed_is_listed_and_removed_by_its_id(tiny_cluster, rules):
    tiny_cluster.call("cache", "pin", rules, "--cache-salt", "by id", "--as", "text")
    rules.write_text("Something else")
    [pin] = json.loads(tiny_cluster.call("cache", "pins", "--json").stdout)
    assert (pin["cache_salt"], pin["in_force"], pin["tokens"] % 64) == ("by id", True, 0)
    assert pin["start"] and RULES.startswith(pin["start"])
    said = tiny_cluster.call("cache", "unpin", "--id", pin["id"], "--id", pin["id"], check=False)
    assert (said.stdout, "there is no pin" in said.stderr) == (f"unpinned {pin['tokens']} tokens\n", True)
    assert stats(tiny_cluster)["stores"][0]["pinned_bytes"] == 0


def test_a_saved_conversation_hits_when_it_goes_on(tiny_cluster, client):
    messages = [{"role": "user", "content": RULES}, {"role": "assistant", "content": RULES}]
    tiny_cluster.cli("cache", "warm", "-", "--as", "chat", input=json.dumps({"messages": messages, "cache_salt": "s"}))
    reply = client.chat([*messages, {"role": "user", "content": "Why?"}], max_tokens=1, cache_salt="s")
    assert reply.usage.cached_tokens >= 2 * len(client.tokenize(RULES)) - 64


@pytest.mark.parametrize(
    ("text", "flags", "said"),
    [
        ("short", [], "chunks of 64 tokens"),
        (RULES * 20, [], "the limit is 2,048"),
        (RULES, ["--as", "chat"], "needs JSON"),
        ('{"prompt": "a"}', ["--as", "chat"], "messages must be a list"),
    ],
    ids=["short", "long", "not JSON", "not a chat"],
)
def test_a_prompt_that_cannot_be_pinned_gives_one_line(tiny_cluster, text, flags, said):
    done = tiny_cluster.cli("cache", "pin", "-", *flags, input=text, check=False)
    assert (done.returncode, done.stderr.count("\n"), said in done.stderr) == (1, 1, True), done.stderr


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "No such file"),
        (b" \r\n", "is empty"),
        (RULES.encode("utf-16"), "save it as UTF-8"),
        ("caf\xe9".encode("cp1252"), "save it as UTF-8"),
        (b"a" * (MAX_PROMPT_CHARACTERS + 1), "shorten it"),
    ],
    ids=["missing", "blank", "UTF-16", "Windows-1252", "huge"],
)
def test_a_file_that_holds_no_prompt_is_refused_with_the_cause(tmp_path, content, said):
    if content is not None:
        (tmp_path / "prompt").write_bytes(content)
    with pytest.raises(UsageError, match=said):
        read_prompt(str(tmp_path / "prompt"))


def test_a_pin_that_cannot_be_saved_names_the_file_and_holds_nothing(tiny_cluster, rules):
    (obstacle := tiny_cluster.home / "default" / "pins.new").mkdir()
    try:
        said = tiny_cluster.call("cache", "pin", rules, "--as", "text", check=False).stderr
    finally:
        obstacle.rmdir()
    assert "pins.json: Is a directory; no pin was changed" in said
    assert tiny_cluster.status()["stores"][0]["pinned_bytes"] == 0
