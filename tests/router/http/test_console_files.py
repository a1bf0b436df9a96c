"""The console's files are served to anyone, with a policy that keeps the page to itself."""

import re

import pytest

from router.frontend.http.console.files import static_files

TYPES = {"html": "text/html", "css": "text/css", "js": "javascript", "svg": "image/svg+xml"}


def test_every_file_has_its_type_and_names_no_other_site(scripted):
    for name in static_files():
        response = scripted.http.get("/" if name == "index.html" else f"/console/{name}")
        assert TYPES[name.rpartition(".")[2]] in response.headers["content-type"]
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert not re.search(r"https?://(?!www\.w3\.org/2000/svg)|innerHTML", response.text)


@pytest.mark.parametrize("path", ["/console/missing.js", "/console/..%2Ffiles.py", "/console/%2e%2e", "/console/"])
def test_no_other_file_is_served(scripted, path):
    assert scripted.http.get(path).status_code == 404


def test_a_foreign_page_cannot_read_the_state(scripted):
    for header in ({"origin": "https://example.com"}, {"host": "example.com"}):
        assert scripted.http.get("/console/state", headers=header).status_code == 403
