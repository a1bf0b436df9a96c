"""Several models, as flags, as arguments of `Cluster` and in the config file."""

import re

import pytest

from clusterctl import UsageError
from clusterctl.launch.config import make_launch_spec

CLEAN = """\
decode: 2
idle-timeout: 5m
models:
  - served-model-name: chat
    model: org/chat
    decode: 3
    no-prefix-cache: true
  - org/embedder
"""


def models_of(tmp_path, content=None, **flags):
    if content:
        (tmp_path / "cluster.yaml").write_bytes(content.encode())
    models = make_launch_spec(flags, content and tmp_path / "cluster.yaml").models
    return [(each.names[0], each.model, each.decode, each.idle_timeout, each.prefix_cache) for each in models]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "  \r\n\r\n"),
        re.sub("^  ", "", CLEAN, flags=re.MULTILINE).replace("served-model-name", "served_model_name"),
        "models: [{model: org/chat, served-model-name: [chat], decode: '3', prefix-cache: no}, {model: org/embedder}]\n"
        "idle_timeout: 300\ndecode: 2",
    ],
)
def test_each_model_has_its_own_settings_over_the_files(tmp_path, content):
    expected = [("chat", "org/chat", 3, 300, False), ("org/embedder", "org/embedder", 2, 300, True)]
    assert models_of(tmp_path, content) == expected


def test_a_flag_wins_over_every_entry_and_its_models_replace_the_files(tmp_path):
    assert [decode for _, _, decode, *_ in models_of(tmp_path, CLEAN, decode="1")] == [1, 1]
    expected = [("a", "org/a", 2, 300, True), ("org/b", "org/b", 2, 300, True)]
    assert models_of(tmp_path, CLEAN, model=["a=org/a", "org/b"]) == expected
    assert models_of(tmp_path, "decode: 2\nidle-timeout: 5m\nmodels: [a=org/a, org/b]") == expected


def test_a_folder_with_an_equals_sign_is_no_name(tmp_path, monkeypatch):
    (tmp_path / "step=100").mkdir()
    monkeypatch.chdir(tmp_path)
    found = models_of(tmp_path, model=["step=100", "chat=step=100"])
    assert [each[:2] for each in found] == [(name, str(tmp_path / "step=100")) for name in ("step=100", "chat")]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("models:", "line 1: models must be a list"),
        ("models: []", "from 1 to"),
        ("models:\n  chat: org/chat", "line 2: models must be a list"),
        ("models:\n  - [org/a]", "line 2: each entry of models is one model"),
        ("models:\n  - name: chat\n    model: org/a", "line 2: name is the cluster's; a model's is served-model-name"),
        ("models:\n  - model: org/a\n    http-port: 1", "line 3: .*whole cluster"),
        ("models:\n  - model: org/a\n    decoed: 1", "line 3: .*did you mean decode"),
        ("models:\n  - model: org/a\n    model: org/b", "line 3: model is set twice"),
        ("models:\n  - served-model-name: chat\n  - model: org/a", "entry 1 of models has no model"),
        ("model: org/a\nmodels: [org/b]", "both model and models"),
        ("models: [org/a, org/a]", "two models or adapters are named org/a"),
        ("served-model-name: chat\nmodels: [org/a, org/b]", "two models or adapters are named chat"),
        ("models: [org/a, {model: org/b, prefill: 0, disaggregate: always}]", "org/b: .*needs a prefill worker"),
        ("models: &all [*all]", "each entry of models is one model"),
        ("tenants: {a: {models: }}", "a list of names"),
    ],
)
def test_a_mistake_among_the_models_is_named(tmp_path, content, said):
    with pytest.raises(UsageError, match=said):
        models_of(tmp_path, content)
