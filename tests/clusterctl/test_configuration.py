import dataclasses
import re
from datetime import timedelta
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import fields

from cluster.process.ports import PortClaims
from clusterctl import Cluster, UsageError
from clusterctl.launch.config import make_launch_spec
from clusterctl.launch.options import FLAGS, UpOptions
from clusterctl.launch.settings import make_settings
from clusterctl.launch.spec import LaunchSpec
from clusterctl.launch.state import StateFolder
from clusterctl.launch.values import TIMES
from llm_engine.config import EngineOptions
from llm_engine.spec.errors import StartError
from llm_engine.spec.objectives import Objectives
from router.autoscaling import ScalingTargets
from router.settings import DispatchSettings, TenantSettings
from tests.support.clusters import run_cli

CLEAN = "version: 1\ndecode: 2\nrevision: 1e10\nstore: [vineyard, 'file:///kv']\nno-prefix-cache: true\n"


def options_of(tmp_path, content, **flags):
    path = tmp_path / "cluster.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return make_launch_spec(flags, path).options


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "---\n# my cluster\n\n" + CLEAN.replace("\n", "  \n\n") + "threads:\n...\n",
        "decode: '2'\nrevision: '1e10'\nstore:\n  - vineyard\n  - file:///kv\nprefix_cache: No",
        '{"decode": 2, "revision": "1e10", "store": ["vineyard", "file:///kv"], "prefix-cache": false}',
    ],
)
def test_a_config_file_reads_the_same_however_it_was_saved(tmp_path, content):
    expected = UpOptions(decode=2, revision="1e10", store=("vineyard", "file:///kv"), prefix_cache=False)
    assert options_of(tmp_path, content) == expected


def test_flags_win_over_the_file_even_when_they_say_the_default(tmp_path):
    options = options_of(tmp_path, CLEAN, decode="1", prefix_cache=True, store=["auto"])
    assert options == UpOptions(revision="1e10")


def test_paths_count_from_where_they_were_written(tmp_path, monkeypatch):
    for folder in ("model", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "elsewhere" / "keys").touch()
    monkeypatch.chdir(tmp_path / "elsewhere")
    options = options_of(tmp_path, "model: model", api_key_file=Path("keys"))
    assert (options.model, options.api_key_file) == (str(tmp_path / "model"), str(tmp_path / "elsewhere" / "keys"))
    assert options.served_model_name == ("model", options.model)
    assert make_launch_spec({"model": "someone/model"}).options.model == "someone/model"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("prefill: 1\ndecoed: 2", "line 2: there is no option 'decoed'; did you mean decode?"),
        ("decode: 1\ndecode: 2", "line 2: decode is set twice"),
        ("prefix-cache: true\nno_prefix_cache: true", "set twice"),
        ("decode: 0", "decode cannot be '0'"),
        ("decode: {n: 2}", "decode cannot be"),
        ("request-timeout: nan", "request-timeout cannot be"),
        ("dtype: fp8", "choose from auto, float32, bfloat16, float16"),
        ("", "is empty"),
        ("decode:\xa02\nprefill: 1", "no-break spaces"),
        ("version: 2", "version 1"),
        ("decode=2", "one `flag: value` a line"),
        ("model: a\n\tdecode: 2", "line 2: YAML does not allow the tab in column 1; replace it with spaces"),
        ("model: é\ndecode:\t2", "line 2: YAML does not allow the tab in column 8"),
        ("```yaml\ndecode: 2\n```", "line 1: ``` is Markdown's code fence"),
        ("model: [a", "not valid YAML"),
        ("tensor-parallel-size: 2", "its counterpart here is tp"),
        ("ctx_size: 2", "its counterpart here is max_model_len"),
        ("disable-radix-cache: true", "prefix_cache, set to false"),
        ("trust-remote-code: true", "`clusterctl up --help` lists them"),
        ("request-timeout: 5 parsecs", "write a time such as 500ms"),
        ("request-timeout: 1,5s", "write a time such as 500ms"),
        ("request-timeout: -5s", "write a time such as 500ms"),
        ("request-timeout: [5]", "write a time such as 500ms"),
        ("request-timeout: 0ms", "above 0"),
        ("store: &a [*a]", "store"),
        ("[" * 100_000, "nested too deeply"),
        ("#" * 2_000_000, "larger than 1 MiB"),
        ("decode: 2".encode("utf-16"), "save it as UTF-8"),
        ("tls-key: missing.pem", "there is no readable file"),
        ("tls-key: cluster.yaml", "go together"),
        ("prefill: 0\ndisaggregate: always", "needs a prefill worker"),
        ("tenants: [a, b]", "line 1: tenants must be a mapping"),
        ("tenants:\n  a: 3", "line 2: the tenant 'a' must be a mapping"),
        ("tenants:\n  a:\n  weight: 3", "line 3: the tenant 'weight' must be a mapping"),
        ("tenants:\n  a: {}\n  a: {}", "line 3: tenants has 'a' twice"),
        ("tenants: {a: {min-priority: 1, min_priority: 2}}", "has min_priority twice"),
        ("tenants:\n  a:\n    wieght: 2", "line 3: the tenant 'a' has no field 'wieght'; did you mean weight?"),
        ("tenants: {a: {quota: 5}}", "its fields are weight, max-concurrency, tokens-per-minute, min-priority"),
        ("tenants: {a: {tokens-per-minute: 200,000}}", "write numbers without commas"),
        ("tenants: {a: {weight:2}}", "put a space after the colon"),
        ("tenants: {a: {tokens-per-minute: 200k}}", "cannot be '200k': give a whole number above 0"),
        ("tenants: {a: {tokens-per-minute: 200.000}}", "cannot be '200.000'"),
        *(
            (f"tenants: {{a: {{weight: {bad}}}}}", "from 0.001 to 1000")
            for bad in ("0", "-1", "nan", "inf", "yes", "[1]")
        ),
        *((f"tenants: {{a: {{max-concurrency: {bad}}}}}", "for no limit") for bad in ("0", "1.5", "1e99")),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_mistake_in_the_file_is_named(tmp_path, content, said):
    with pytest.raises(UsageError, match=re.escape(said)):
        options_of(tmp_path, content)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("3", 3), ("1e-1", 0.1), ("100ms", 0.1), ("2 s", 2), ("5m", 300), ("1h30min", 5400), (".5H", 1800)],
)
def test_every_time_takes_a_unit_as_a_key_and_as_an_argument(tmp_path, text, seconds):
    assert set(TIMES) == {field.name for field in fields(UpOptions) if re.search("timeout|slo|shutdown", field.name)}
    for name in TIMES:
        assert getattr(options_of(tmp_path, f"{name}: {text}"), name) == seconds
        for value in (text, timedelta(seconds=seconds)):
            assert getattr(make_launch_spec({name: value}).options, name) == seconds


@pytest.mark.parametrize("objective", ["ttft_slo", "tpot_slo", "itl_slo"])
def test_any_one_objective_turns_autoscaling_on(objective):
    options = make_launch_spec({"tpot_slo": None, objective: 2000, "max_workers": 4}).options
    assert (options.autoscales, getattr(options, objective)) == (True, 2000)


@pytest.mark.parametrize(("host", "hosts"), [("127.0.0.1", ("llm.test",)), ("0.0.0.0", ("llm.test", "*"))])
def test_the_keys_of_a_file_reach_the_clusters_settings(tmp_path, host, hosts):
    (file := tmp_path / "cluster.yaml").write_text("allowed-hosts: LLM.test:8080\nshare-cache: true\nitl-slo: 80ms\n")
    ports = {"http_port": 0, "grpc_port": 0, "dashboard_port": 0}
    spec = make_launch_spec({"host": host, "allow_no_key": True, **ports}, file)
    settings = make_settings(spec, StateFolder("default", tmp_path), tmp_path, PortClaims(), "key")
    assert (settings.frontend.allowed_hosts, settings.frontend.share_cache) == (hosts, True)
    assert settings.frontend.responses_file == str(tmp_path / "responses.sqlite")
    assert settings.models[0].autoscaling == ScalingTargets(None, None, 2, 2, itl_s=0.08)


def settings_of(tmp_path, file=None, **flags):
    """Return the settings that the supervisor makes of the launch spec, which reaches it as JSON."""
    spec = make_launch_spec({"http_port": 0, "grpc_port": 0, "dashboard_port": 0, **flags}, file)
    spec = msgspec.json.decode(msgspec.json.encode(spec), type=LaunchSpec)
    return make_settings(spec, StateFolder("default", tmp_path), tmp_path, PortClaims(), "key")


def test_the_metrics_port_is_off_unless_it_is_given_and_must_be_its_own(tmp_path):
    (file := tmp_path / "cluster.yaml").write_text("metrics-port: 0\n")
    assert settings_of(tmp_path).frontend.metrics_port is None
    assert settings_of(tmp_path, file, metrics_port=None).frontend.metrics_port is None  # as in `bench --compare`
    port = settings_of(tmp_path, file).frontend.metrics_port
    with pytest.raises(StartError, match=f"--http-port and --metrics-port are both {port}"):
        settings_of(tmp_path, http_port=port, metrics_port=port)


@pytest.mark.parametrize("mode", ["auto", "always", "never"])
def test_objectives_reach_the_router_in_every_mode_and_size_only_two_pools(tmp_path, mode):
    settings = settings_of(tmp_path, disaggregate=mode, ttft_slo="2s", itl_slo="80ms")
    assert settings.models[0].dispatch.objectives == Objectives(2.0, None, 0.08)
    assert settings.models[0].autoscaling == (None if mode == "never" else ScalingTargets(2.0, None, 2, 2, 0.08))


@pytest.mark.parametrize(
    "content",
    [
        "tenants:\n  nightly: {weight: 0.2, max-concurrency: 64, tokens-per-minute: 200000, min-priority: 0}\n  007:",
        "tenants:\r\n  '007': {weight: }\r\n  nightly:\r\n    weight: .2\r\n    max_concurrency: '64'\r\n"
        "    tokens_per_minute: 200_000\r\n    min_priority: +0\r\n",
    ],
)
def test_tenants_read_the_same_from_a_file_and_from_an_argument(tmp_path, content):
    expected = {"nightly": TenantSettings(0.2, 64, 200_000, 0), "007": TenantSettings()}
    (file := tmp_path / "cluster.yaml").write_bytes(content.encode())
    (keys := tmp_path / "keys").write_text("nightly: a\n007: b\nother: c\n")
    assert settings_of(tmp_path, file, api_key_file=keys).tenants == expected
    given = {"nightly": {"weight": 0.2, "max-concurrency": 64, "tokens_per_minute": 2e5, "min_priority": 0}, "007": {}}
    assert settings_of(tmp_path, api_key_file=keys, tenants=given).tenants == expected


def test_a_tenant_needs_a_key_of_its_name(tmp_path):
    (keys := tmp_path / "keys").write_text("nightly: a\nunnamed-key\n")
    for flags, said in (
        ({"tenants": {"nightly": {}}}, "give --api-key-file"),
        ({"tenants": {"nightly": {}}, "admin_key_file": keys}, "give --api-key-file"),
        ({"tenants": {"Nightly": {}}, "api_key_file": keys}, "no key has that name; did you mean nightly?"),
        ({"tenants": {"search": {}}, "api_key_file": keys}, f"add a line `NAME: KEY` to {keys}"),
    ):
        with pytest.raises(StartError, match=re.escape(said)):
            settings_of(tmp_path, **flags)


def test_cluster_checks_its_arguments_before_it_starts():
    with pytest.raises(UsageError, match="did you mean decode"):
        Cluster(decoders=2)
    with pytest.raises(UsageError, match="weight of the tenant 'a' cannot be True"):
        Cluster(tenants={"a": {"weight": True}})
    with pytest.raises(UsageError, match="not running"):
        Cluster(store_size=1 << 24).status()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["up", "--decode", "many"], "--decode cannot be 'many'"),
        (["up", "--decoed", "2"], "--decode"),
        (["up", "--name", "../other"], "cannot name a cluster"),
        (["status"], "no cluster named 'default' is running"),
        (["logs"], "has no logs"),
    ],
)
def test_a_mistake_on_the_command_line_is_one_line(arguments, said, tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTERCTL_HOME", str(tmp_path))  # Other tests' failed starts leave logs in the shared one.
    done = run_cli(*arguments, check=False)
    assert done.returncode != 0 and not done.stdout
    assert done.stderr.count("\n") == 1 and said in done.stderr


def test_the_flags_default_to_what_the_engine_and_the_router_do():
    options = UpOptions()
    for field in [*dataclasses.fields(EngineOptions), *dataclasses.fields(DispatchSettings)]:
        if field.name != "kv_shards":
            default = field.default_factory() if field.default is dataclasses.MISSING else field.default
            assert getattr(options, field.name.removesuffix("_s")) == default


def test_the_manual_has_every_flag_with_its_default():
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    for field in FLAGS:
        flag = ("--no-" if field.default is True else "--") + field.name.replace("_", "-")
        row = re.search(rf"^\| `{flag}[ `].*", manual, re.MULTILINE)
        assert row, flag
        if field.default not in (None, ()) and not isinstance(field.default, bool):
            default = field.default[0] if isinstance(field.default, tuple) else field.default
            assert f"| `{default}` |" in row[0]


def test_the_flags_of_images_reach_the_settings(tmp_path):
    (file := tmp_path / "cluster.yaml").write_text("allowed-media-domains: images.test\nmax-images: 0\n")
    settings = settings_of(tmp_path, file)
    assert (settings.frontend.allowed_media_domains, settings.models[0].engine.max_images) == (("images.test",), 0)
    with pytest.raises(StartError, match="--allowed-media-domains cannot be"):
        settings_of(tmp_path, allowed_media_domains=["https://images.test"])
