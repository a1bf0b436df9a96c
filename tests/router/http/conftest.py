import pytest

from tests.support.fronts import http_client, scripted_fronts
from tests.support.text_models import HERMES_TEMPLATE, smollm2_config


@pytest.fixture(scope="module")
def _scripted_fronts():
    names = ("org/first", "second")
    with scripted_fronts(smollm2_config(), chat_template=HERMES_TEMPLATE, served_model_names=names) as served:
        yield served


@pytest.fixture
def scripted(_scripted_fronts):
    """SmolLM2's tokenizer with a template for tools and reasoning, and a model that says what the test tells it to."""
    _scripted_fronts.dispatcher.reset()
    return _scripted_fronts


@pytest.fixture
def tiny(tiny_cluster):
    with http_client(tiny_cluster.http_url) as http:
        yield http
