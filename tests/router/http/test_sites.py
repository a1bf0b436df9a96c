"""Only the cluster's own pages and the allowed ones may call it, and a keyless one answers only to local names."""

from contextlib import suppress

import pytest
from starlette.datastructures import Headers

from llm_engine.spec.errors import RequestError, StartError
from router.frontend.http.operations import OPERATIONS
from router.frontend.http.sites import Sites, parse_hosts, parse_origins
from router.frontend.settings import FrontendSettings
from tests.support.frontends import scripted_frontends
from tests.support.text_models import smollm2_config

BODY = b'{"prompt": "one", "max_tokens": 1}'


def passes(host, origin=None, **settings):
    with suppress(RequestError):
        Sites(FrontendSettings(**settings)).check(Headers({"host": host} | ({"origin": origin} if origin else {})))
        return True
    return False


@pytest.mark.parametrize(
    ("header", "flag"),
    [({"origin": "https://evil.test"}, "--allowed-origins"), ({"host": "evil.test"}, "--allowed-hosts")],
)
def test_a_foreign_site_is_refused_on_every_route_in_its_apis_format(scripted, header, flag):
    for method, path in [*((each.method, each.path) for each in OPERATIONS), ("OPTIONS", "/v1/models"), ("GET", "/no")]:
        response = scripted.http.request(method, path, content=BODY, headers={"content-type": "text/plain", **header})
        error = response.json()["error"]
        assert (response.status_code, error["type"], error["code"]) == (403, "permission_error", "permission_denied")
        assert (response.json().get("type") == "error") == path.startswith("/v1/messages")
        assert flag in error["message"]
    assert not scripted.dispatcher.jobs


@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded"])
def test_what_curl_and_the_clusters_own_pages_send_is_served(scripted, content_type):
    scripted.dispatcher.script = [827]
    headers = {"content-type": content_type} if content_type else {}
    for more in ({}, {"origin": scripted.url}):
        assert scripted.http.post("/v1/completions", content=BODY, headers=headers | more).status_code == 200


def test_a_keyless_cluster_answers_to_local_and_allowed_names_only():
    allowed = parse_hosts(["LLM.example.test:443, fd00::1"])
    local = ["", "localhost", "LocalHost.:80", "app.localhost:1", "127.0.0.2:8000", "[::1]:8000", "0.0.0.0:8000"]
    for host in (*local, "host.docker.internal:8000", "llm.example.test:8080", "[fd00::1]:8000"):
        assert passes(host, allowed_hosts=allowed), host
    disguised = ["localhost.evil.test", "127.0.0.1.evil.test", "evillocalhost", "evil.test@localhost", "localhost:1:2"]
    for host in (*disguised, "10.0.0.1", "[fd00::2]", "a.llm.example.test"):
        assert not passes(host, allowed_hosts=allowed), host
        assert passes(host, api_keys=("key",)) and passes(host, allowed_hosts=parse_hosts(["*"]))
    assert not passes("evil.test:8000", "http://evil.test:8000"), "a rebound name makes a page look like our own"


@pytest.mark.parametrize(
    ("host", "origin", "settings", "expected"),
    [
        ("[::1]:8000", "http://[::1]:8000", {}, True),
        ("localhost:8000", "http://localhost:3000", {}, False),
        ("localhost:8000", "http://localhost", {}, False),
        ("llm.test:443", "https://llm.test", {"api_keys": ("key",)}, True),
        ("llm.test", "https://evil.test", {"api_keys": ("key",)}, False),
        ("localhost", "https://localhost", {"tls_cert": "cert.pem"}, True),
        ("localhost", "http://localhost", {"tls_cert": "cert.pem"}, False),
        ("localhost", "null", {}, False),
        ("localhost", "null", {"allowed_origins": ("*",)}, True),
        ("localhost", "file://", {}, False),
        ("localhost", "file://", {"allowed_origins": parse_origins(["file://"])}, True),
        ("localhost", "http://appxtest", {"allowed_origins": ("http://app.test",)}, False),
        ("localhost", "http://app.test.evil.test", {"allowed_origins": ("http://app.test", "file://")}, False),
    ],
)
def test_an_origin_must_be_the_clusters_own_or_allowed(host, origin, settings, expected):
    assert passes(host, origin, **settings) == expected


def test_only_the_allowed_origins_pass_a_preflight_and_may_read_an_answer():
    origins = parse_origins(["HTTP://App.test:3000/, https://other.test:443", "vscode-webview://*"])
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
    with scripted_frontends(smollm2_config(), allowed_origins=origins, api_keys=("key",)) as served:
        for origin, allowed in (
            ("http://app.test:3000", True),
            ("https://other.test", True),
            ("vscode-webview://1f3a", True),
            ("http://app.test", False),
        ):
            preflight = served.http.options("/v1/responses", headers={"origin": origin, **asking})
            refusal = served.http.post("/v1/responses", headers={"origin": origin})
            assert (preflight.status_code, refusal.status_code) == ((200, 401) if allowed else (403, 403))
            for response in (preflight, refusal):
                assert response.headers.get("access-control-allow-origin") == (origin if allowed else None)


def test_a_value_that_is_no_origin_or_no_host_is_refused_at_the_start():
    for wrong in ("localhost:3000", "http://app.test/page", "https://*.test", "https://*", "http://", "null", ""):
        with pytest.raises(StartError, match="--allowed-origins"):
            parse_origins([wrong])
    for wrong in ("https://llm.test", "*.test", "llm.test/v1", ""):
        with pytest.raises(StartError, match="--allowed-hosts"):
            parse_hosts([wrong])
