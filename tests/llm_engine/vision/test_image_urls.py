"""An image's URL is fetched only from an allowed host, and within bounds. Every server here is the test's own."""

import asyncio
import gzip

import pytest

from llm_engine.spec.errors import RequestError, StartError
from llm_engine.text import image_fetch
from llm_engine.text.chat_images import ChatImage
from llm_engine.text.request import Chat
from llm_engine.vision import files, urls
from llm_engine.vision.urls import AllowedHosts
from tests.support.image_parts import web_server

FILE = b"the bytes of an image"


def redirect(target, **headers):
    return 302, {"Location": target, **headers}, b""


@pytest.fixture
def other():
    with web_server({"/a": FILE}) as server:
        yield server


@pytest.fixture
def web(other):
    pages = {
        "/a": FILE,
        "/b": FILE,
        "/moved": redirect("a", **{"Set-Cookie": "seen=1"}),
        "/loop": redirect("/loop"),
        "/away": redirect(f"{other.url}/a"),
        "/scheme": redirect(f"ftp://{other.host}/a"),
        "/zipped": (200, {"Content-Encoding": "gzip"}, gzip.compress(FILE)),
        "/expands": (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(files.MAX_IMAGE_BYTES + 1), 1)),
        "/declared": (200, {"Content-Length": files.MAX_IMAGE_BYTES + 1}, None),
        "/cut": (200, {"Content-Length": 1000}, FILE),
        "/silent": (200, {}, None),
    }
    with web_server(pages) as server:
        yield server


def fetch(hosts, *addresses):
    images = [ChatImage(0, index, url, f"part {index}", is_new=True) for index, url in enumerate(addresses)]
    chat = asyncio.run(image_fetch.with_fetched_files(Chat([]), images, AllowedHosts(hosts)))
    return [chat.files[url] for url in addresses]


@pytest.mark.parametrize("path", ["/a", "/moved", "/zipped"])
def test_a_file_of_an_allowed_host_is_fetched(web, path):
    assert fetch([web.host], web.url + path) == fetch(["127.0.0.1"], web.url + path) == [FILE]


def test_nothing_is_fetched_unless_every_host_is_allowed(web, other):
    for hosts in ([], [web.host]):
        with pytest.raises(RequestError, match="not in --allowed-media-domains"):
            fetch(hosts, f"{web.url}/a", f"{other.url}/a")
    assert web.requests == other.requests == []


def test_a_redirect_needs_an_allowed_host_too(web, other):
    with pytest.raises(RequestError, match=f"redirects to one that is on '{other.host}'"):
        fetch([web.host], f"{web.url}/away")
    assert other.requests == []
    assert fetch([web.host, other.host], f"{web.url}/away") == [FILE]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/gone", "status 404"),
        ("/loop", "redirects more than 5 times"),
        ("/scheme", "not an http or https URL"),
        ("/expands", "over the limit of 20 MiB"),
        ("/declared", "over the limit of 20 MiB"),
        ("/cut", "cut off"),
    ],
)
def test_a_failed_fetch_names_its_part_and_its_cause(web, path, words):
    with pytest.raises(RequestError, match=f"^part 1: .*{words}"):
        fetch(["127.0.0.1"], f"{web.url}/a", web.url + path)


def test_a_silent_host_meets_the_deadline(web, monkeypatch):
    monkeypatch.setattr(urls, "FETCH_TIMEOUT_S", 0.2)
    with pytest.raises(RequestError, match="did not arrive within"):
        fetch([web.host], f"{web.url}/silent")


def test_the_files_of_one_request_have_a_limit_together(web, monkeypatch):
    monkeypatch.setattr(image_fetch, "MAX_IMAGE_BODY_BYTES", len(FILE) + 1)
    with pytest.raises(RequestError, match="bytes together"):
        fetch([web.host], f"{web.url}/a", f"{web.url}/b")


def test_no_proxy_password_or_cookie_is_used(web, other, monkeypatch, tmp_path):
    (netrc := tmp_path / "netrc").write_text("default login user password made-up\n")
    for name, value in {"http_proxy": other.url, "no_proxy": "", "NO_PROXY": "", "NETRC": str(netrc)}.items():
        monkeypatch.setenv(name, value)
    assert fetch([web.host], f"{web.url}/moved") == [FILE]
    assert other.requests == [] and len(web.requests) == 2
    assert not any(name in headers for _, headers in web.requests for name in ("Authorization", "Cookie"))


def test_a_host_is_compared_whole_as_the_client_will_read_it():
    """Only the check runs here, which opens no connection."""
    hosts = AllowedHosts(["Images.test", "b\N{LATIN SMALL LETTER U WITH DIAERESIS}cher.test", "::1", "one.test:443"])
    for url in ("https://images.TEST:8443/a", "http://xn--bcher-kva.test", "http://[::1]:81/", "https://one.test/a"):
        assert hosts.check(url).absolute
    refused = ["http://images.test.other.test/", "http://a.images.test/", "http://images.test@other.test/"]
    refused += ["http://other.test#@images.test/", "http://one.test/", "http://images.test:port/", "http://[/"]
    for url in [*refused, "file://images.test/a.png", "//images.test/a", "a.png", "http://images.test/" + "a" * 9000]:
        with pytest.raises(RequestError):
            hosts.check(url)


@pytest.mark.parametrize("host", ["*", "*.a.test", "https://a.test", "a.test/images", "a.test,b.test", "a.test:99999"])
def test_what_is_not_one_host_is_refused_at_start(host):
    with pytest.raises(StartError, match="--allowed-media-domains cannot be"):
        AllowedHosts([host])
