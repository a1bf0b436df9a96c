import pytest

from tests.support.frontends import http_client, scripted_frontends
from tests.support.text_models import HERMES_TEMPLATE, smollm2_config


@pytest.fixture(scope="module")
def _scripted_frontends():
    names = ("org/first", "second")
    with scripted_frontends(smollm2_config(), chat_template=HERMES_TEMPLATE, served_model_names=names) as served:
        yield served


@pytest.fixture
def scripted(_scripted_frontends):
    """SmolLM2's tokenizer with a template for tools and reasoning, and a model that says what the test tells it to."""
    _scripted_frontends.dispatcher.reset()
    return _scripted_frontends


@pytest.fixture
def tiny(tiny_cluster):
    with http_client(tiny_cluster.http_url) as http:
        yield http
