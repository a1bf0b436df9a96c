import logging
import ssl
import subprocess
from pathlib import Path

import grpc
import httpx
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from llm_engine.spec.errors import StartError
from router.frontend.http.operations import OPERATIONS
from router.frontend.tls import watch_certificate
from tests.support.frontends import http_client, scripted_frontends
from tests.support.text_models import smollm2_config

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package says so of completions
KEYS = {"api_keys": ("first-key", "second-key"), "admin_keys": ("admin-key",)}


def certify(folder, *options):
    folder.mkdir(exist_ok=True)
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout key.pem -out cert.pem"
    names = "-subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), *names.split(), *options], cwd=folder, check=True, capture_output=True)
    return str(folder / "cert.pem"), str(folder / "key.pem")


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    cert, key = certify(tmp_path_factory.mktemp("tls"), "-nodes")
    with (
        scripted_frontends(smollm2_config(), tls_cert=cert, tls_key=key, **KEYS) as served,
        http_client(served.url, verify=ssl.create_default_context(cafile=cert)) as http,
    ):
        served.dispatcher.script = [827, 2]
        yield served, http, cert


def test_only_health_and_the_document_are_open_without_a_key(secured, caplog):
    caplog.set_level(logging.DEBUG)
    _, http, _ = secured
    for headers in ({}, {"authorization": "Bearer first-kez"}):
        answers = {op.path: http.request(op.method, op.path, headers=headers) for op in OPERATIONS}
        opened = {path for path, response in answers.items() if response.status_code != 401}
        assert opened == {"/live", "/ready", "/health", "/openapi.json"}
        assert answers["/tokenize"].json()["error"]["code"] == "invalid_api_key"
        assert answers["/tokenize"].headers["www-authenticate"] == "Bearer"
    assert "first-ke" not in caplog.text + answers["/tokenize"].text


@pytest.mark.parametrize("key", ["first-key", "second-key", "admin-key"])
def test_each_key_streams_over_tls(secured, key):
    served, _, cert = secured
    trusting = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=cert))
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key=key, http_client=trusting) as client:
        stream = client.completions.create(model=smollm2_config().model, prompt="one", stream=True)
        assert [event.choices[0].text for event in stream] == [" two", ""]


def test_a_tls_port_answers_neither_plain_http_nor_a_client_that_distrusts_it(secured):
    served, _, _ = secured
    for url in (served.url, served.url.replace("https", "http")):
        with pytest.raises(httpx.TransportError):
            served.http.get(f"{url}/live")


def test_unusable_tls_files_fail_the_start_with_their_cause(tmp_path):
    cert, key = certify(tmp_path / "plain", "-nodes")
    locked_cert, locked_key = certify(tmp_path / "locked", "-passout", "pass:word")
    for files in ((cert, None), (None, key), (cert, "missing.pem"), (locked_cert, key), (locked_cert, locked_key)):
        with pytest.raises(StartError, match=r"PEM files|both"):
            watch_certificate(*files)


def test_a_renewed_certificate_is_served_on_both_ports_and_a_broken_one_is_not(tmp_path):
    cert, key = certify(tmp_path, "-nodes")

    def check_trusting(pem):
        with http_client(served.url, verify=ssl.create_default_context(cadata=pem)) as http:
            assert http.get("/live").status_code == 200
        credentials, own_connection = (
            grpc.ssl_channel_credentials(pem.encode()),
            [("grpc.use_local_subchannel_pool", 1)],
        )
        with grpc.secure_channel(f"127.0.0.1:{served.frontends.grpc_port}", credentials, own_connection) as channel:
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60).status

    with scripted_frontends(smollm2_config(), tls_cert=cert, tls_key=key) as served:
        check_trusting(old := Path(cert).read_text())
        certify(tmp_path, "-nodes")
        check_trusting(new := Path(cert).read_text())
        Path(cert).write_text(old)  # It does not belong to the new key.
        check_trusting(new)
