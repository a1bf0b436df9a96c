"""The files in deploy/ are checked as far as they can be without Kubernetes, Docker or systemd."""

import json
import os
import re
import shlex
import subprocess
from importlib.metadata import version
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import jsonschema
import kubernetes_validate
import pytest
import typer
import yaml

from cluster.runtime.environment import CLOUD_CONFIG, LOOPBACK_ONLY, NODE_RESOURCES, confine
from clusterctl.__main__ import app
from clusterctl.commands.up import UP_FLAGS, spec_from_flags
from clusterctl.launch.config import make_launch_spec
from clusterctl.launch.spec import SECRET_VARIABLES
from llm_engine.spec.durations import parse_duration
from router.frontend.http.operations import OPERATIONS

DEPLOY = Path(__file__).parents[1] / "deploy"
CONFIG, CLAIM, RAY_CLUSTER, SERVICE, POLICY = yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())
HEAD, [WORKERS] = RAY_CLUSTER["spec"]["headGroupSpec"], RAY_CLUSTER["spec"]["workerGroupSpecs"]
OLDEST_KUBERNETES = kubernetes_validate.utils.all_versions()[0]
PODS = [group["template"]["spec"] for group in (HEAD, WORKERS)]
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
DOCKERFILE = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
IMAGE_ENV = dict(word.split("=", 1) for line in re.findall(r"(?m)^ENV (.*)", DOCKERFILE) for word in line.split())
# Each host has its own value of these.
OF_THE_HOST = {"HOME", "HF_HOME", "CLUSTERCTL_CACHE", "PYTHONUSERBASE", "OMP_NUM_THREADS"}


def only(required, **fields):
    return {"type": "object", "required": required, "properties": fields, "additionalProperties": False}


def test_the_ray_cluster_has_the_fields_and_types_of_kuberays_v1_api():
    """These are the fields that the manifest uses. `True` marks a Kubernetes type, which the next test validates."""
    count, flags = {"type": "integer"}, {"type": "object", "additionalProperties": {"type": "string"}}
    group = only(
        ["groupName", "minReplicas", "maxReplicas", "template"],
        groupName={"type": "string"},
        rayStartParams=flags,
        template=True,
        **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), count),
    )
    spec = only(
        ["headGroupSpec"],
        enableInTreeAutoscaling={"type": "boolean"},
        autoscalerOptions=only([], env=True),
        headGroupSpec=only(["template"], template=True, headService=True, rayStartParams=flags),
        workerGroupSpecs={"type": "array", "items": group},
    )
    kind = {"apiVersion": {"const": "ray.io/v1"}, "kind": {"const": "RayCluster"}}
    jsonschema.validate(RAY_CLUSTER, only(["spec", *kind], metadata=True, spec=spec, **kind))


def test_every_kubernetes_object_in_the_manifest_meets_the_strict_schema():
    autoscaler = {"spec": {"containers": [{"name": "autoscaler", **RAY_CLUSTER["spec"]["autoscalerOptions"]}]}}
    pods = [{"kind": "Pod", **each} for each in (HEAD["template"], WORKERS["template"], autoscaler)]
    for each in (CONFIG, CLAIM, SERVICE, POLICY, {"kind": "Service", **HEAD["headService"]}, *pods):
        kubernetes_validate.validate({"apiVersion": "v1"} | each, OLDEST_KUBERNETES, strict=True)


def test_the_manifest_agrees_with_the_options_and_the_routes_of_up(tmp_path):
    (tmp_path / "up.yaml").write_text(CONFIG["data"]["up.yaml"])
    options, [head] = make_launch_spec({}, tmp_path / "up.yaml").options, HEAD["template"]["spec"]["containers"]
    assert options.max_workers == WORKERS["maxReplicas"]
    keyed_ports = {options.http_port, options.grpc_port}
    assert {port["port"] for port in SERVICE["spec"]["ports"]} == {*keyed_ports, options.metrics_port}
    open_to_all = [port["port"] for rule in POLICY["spec"]["ingress"] if "from" not in rule for port in rule["ports"]]
    assert set(open_to_all) == keyed_ports
    open_routes = [{"path": each.path, "port": options.http_port} for each in OPERATIONS if not each.needs_key]
    assert all(head[f"{kind}Probe"]["httpGet"] in open_routes for kind in ("startup", "readiness", "liveness"))
    startup = head["startupProbe"]
    assert startup["periodSeconds"] * startup["failureThreshold"] > options.placement_timeout + options.start_timeout
    assert HEAD["template"]["spec"]["terminationGracePeriodSeconds"] > options.shutdown_delay + options.shutdown_grace


def test_the_network_policy_covers_rays_pods_and_closes_the_port_of_the_metadata_services():
    policy, own_pods = POLICY["spec"], {"matchLabels": {"ray.io/cluster": RAY_CLUSTER["metadata"]["name"]}}
    assert policy["podSelector"] == own_pods and set(policy["policyTypes"]) == {"Ingress", "Egress"}
    for rules, peers in ((policy["ingress"], "from"), (policy["egress"], "to")):
        assert [rule for rule in rules if "ports" not in rule] == [{peers: [{"podSelector": own_pods}]}]
    outward = {port["port"] for rule in policy["egress"] for port in rule.get("ports", [])}
    assert urlsplit(yaml.safe_load(CONFIG["data"]["up.yaml"])["store"]).port in outward and 80 not in outward


def test_every_pod_has_the_images_caches_on_the_claim():
    for pod in PODS:
        [container] = pod["containers"]
        claim = {"claimName": CLAIM["metadata"]["name"]}
        [volume] = [each["name"] for each in pod["volumes"] if each.get("persistentVolumeClaim") == claim]
        [folder] = [each["mountPath"] for each in container["volumeMounts"] if each["name"] == volume]
        assert all(Path(IMAGE_ENV[name]).is_relative_to(folder) for name in ("HF_HOME", "CLUSTERCTL_CACHE"))
        assert f"\nUSER {pod['securityContext']['fsGroup']}\n" in DOCKERFILE


@pytest.fixture
def tested_settings(tmp_path):
    """The variables that the nodes of tests/cluster/test_many_nodes.py get, but for those of their host."""
    with mock.patch.dict(os.environ, {"HOME": str(tmp_path)}, clear=True):
        confine(tmp_path / "confined", None)
        return {name: os.environ[name] for name in os.environ.keys() - OF_THE_HOST - LOOPBACK_ONLY.keys()}


def settings_in(environment):
    return {name: value for name, value in environment.items() if name not in OF_THE_HOST and "RAY_AUTH" not in name}


def test_the_recipe_gives_ray_the_tested_settings(tested_settings, tmp_path):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (DEPLOY.parent / "docs/scaling.md").read_text())
    [recipe] = [block for block in blocks if "ray_start()" in block]
    # A function hides any program of its name, so no Ray starts.
    script = f'ray() {{ printf "%s\\n" "$@" >&2; env -u PWD -u SHLVL -u _; }}\n{recipe}\nray_start --head'
    shell = {"env": {"HOME": str(tmp_path)}, "capture_output": True, "text": True, "check": True}
    done = subprocess.run(["bash", "--norc", "-euc", script], **shell)
    environment = dict(line.split("=", 1) for line in done.stdout.splitlines())
    assert settings_in(environment) == tested_settings
    assert environment.keys() >= OF_THE_HOST and environment["RAY_AUTH_MODE"] == "token"
    assert (Path(environment["HOME"]) / CLOUD_CONFIG).is_file()
    assert Path(environment["HF_HOME"]) == tmp_path / ".cache/huggingface"
    assert done.stderr.splitlines() == ["start", "--resources", json.dumps(NODE_RESOURCES), "--head"]


def test_the_image_and_the_manifest_give_ray_the_tested_settings(tested_settings):
    assert settings_in(IMAGE_ENV) == tested_settings
    assert re.search(rf"(?s)WORKDIR /home/clusterctl\n.*\nRUN echo '{{}}' > {CLOUD_CONFIG}\n", DOCKERFILE)
    for group, pod in zip((HEAD, WORKERS), PODS, strict=True):
        [container] = pod["containers"]
        own = {each["name"]: each.get("value") for each in container["env"] if each["name"] not in SECRET_VARIABLES}
        assert settings_in(IMAGE_ENV | own) == tested_settings
        assert own["RAY_AUTH_MODE"] == "token" and "OMP_NUM_THREADS" in own
        [resources] = shlex.split(group["rayStartParams"]["resources"])
        assert NODE_RESOURCES.items() <= json.loads(resources).items()


def test_the_compose_file_agrees_with_the_options_and_the_routes_of_up():
    service = COMPOSE["services"]["clusterctl"]
    program, verb, *words = (re.sub(r"\$\{\w+:-(.*)}", r"\1", word) for word in service["command"])
    given = typer.main.get_command(app).commands[verb].make_context(verb, words).params
    assert (program, verb, given["follow_logs"]) == ("clusterctl", "up", True)
    with mock.patch.dict(os.environ, CLUSTERCTL_API_KEY="a-key"):
        options = spec_from_flags({name: given[name] or None for name in UP_FLAGS}, None).options
    published = {int(port.rpartition(":")[2]) for port in service["ports"]}
    assert {options.http_port, options.grpc_port} <= published and options.metrics_port not in published
    assert f'"clusterctl:{options.metrics_port}"' in COMPOSE["configs"]["prometheus"]["content"]
    assert (DEPLOY / COMPOSE["configs"]["alerts"]["file"]).is_file()
    open_urls = [f"http://127.0.0.1:{options.http_port}{each.path}" for each in OPERATIONS if not each.needs_key]
    assert service["healthcheck"]["test"][-1] in open_urls
    assert parse_duration(service["stop_grace_period"]) > options.shutdown_delay + options.shutdown_grace


def test_the_compose_file_needs_a_key_stays_on_loopback_and_keeps_its_files():
    assert all(port.startswith("127.0.0.1:") for each in COMPOSE["services"].values() for port in each["ports"])
    service = COMPOSE["services"]["clusterctl"]
    environment = IMAGE_ENV | service["environment"]
    assert environment["CLUSTERCTL_API_KEY"].startswith("${CLUSTERCTL_API_KEY:?")
    mounted = [volume.partition(":")[2] for volume in service["volumes"]]
    for name in ("HF_HOME", "CLUSTERCTL_CACHE", "CLUSTERCTL_HOME"):
        assert any(Path(environment[name]).is_relative_to(folder) for folder in mounted)
    assert f"install -d -o clusterctl {' '.join(mounted)}\n" in DOCKERFILE  # A new volume takes its folder's owner.


def test_the_images_tag_is_the_version():
    for name in ("kuberay.yaml", "compose.yaml", "Dockerfile"):
        tags = re.findall(r"(?:image:|-t) clusterctl(\S*)", (DEPLOY / name).read_text())
        assert set(tags) == {f":{version('clusterctl')}"}


@pytest.mark.parametrize("name", ["kuberay.yaml", "Dockerfile", "clusterctl.service"])
def test_each_file_runs_up_with_its_logs_on_stdout(name):
    [arguments] = re.findall(r'clusterctl"?,? "?up"?,? ("?--.*)', (DEPLOY / name).read_text())
    words = shlex.split(re.sub(r"[],]", "", arguments))
    assert typer.main.get_command(app).commands["up"].make_context("up", words).params["follow_logs"]
