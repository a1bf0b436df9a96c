"""The files in deploy/ are checked as far as they can be without Kubernetes, Docker or systemd."""

import re
import shlex
from importlib.metadata import version
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import typer
import yaml

from clusterctl.__main__ import app
from clusterctl.launch.config import make_launch_spec
from router.frontend.http.operations import OPERATIONS

DEPLOY = Path(__file__).parents[1] / "deploy"
CONFIG, RAY_CLUSTER, SERVICE = yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())
HEAD, [WORKERS] = RAY_CLUSTER["spec"]["headGroupSpec"], RAY_CLUSTER["spec"]["workerGroupSpecs"]
OLDEST_KUBERNETES = kubernetes_validate.utils.all_versions()[0]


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
    for each in (CONFIG, SERVICE, {"kind": "Service", **HEAD["headService"]}, *pods):
        kubernetes_validate.validate({"apiVersion": "v1"} | each, OLDEST_KUBERNETES, strict=True)


def test_the_manifest_agrees_with_the_options_and_the_routes_of_up(tmp_path):
    (tmp_path / "up.yaml").write_text(CONFIG["data"]["up.yaml"])
    options, [head] = make_launch_spec({}, tmp_path / "up.yaml").options, HEAD["template"]["spec"]["containers"]
    assert options.max_workers == WORKERS["maxReplicas"]
    assert {port["port"] for port in SERVICE["spec"]["ports"]} == {options.http_port, options.grpc_port}
    open_routes = [{"path": each.path, "port": options.http_port} for each in OPERATIONS if not each.needs_key]
    assert all(head[f"{kind}Probe"]["httpGet"] in open_routes for kind in ("startup", "readiness", "liveness"))
    startup = head["startupProbe"]
    assert startup["periodSeconds"] * startup["failureThreshold"] > options.placement_timeout + options.start_timeout
    assert HEAD["template"]["spec"]["terminationGracePeriodSeconds"] > options.shutdown_delay + options.shutdown_grace


def test_the_images_tag_is_the_version():
    for name in ("kuberay.yaml", "Dockerfile"):
        tags = re.findall(r"(?:image:|-t) clusterctl(\S*)", (DEPLOY / name).read_text())
        assert set(tags) == {f":{version('clusterctl')}"}


@pytest.mark.parametrize("name", ["kuberay.yaml", "Dockerfile", "clusterctl.service"])
def test_each_file_runs_up_with_its_logs_on_stdout(name):
    [arguments] = re.findall(r'clusterctl"?,? "?up"?,? ("?--.*)', (DEPLOY / name).read_text())
    words = shlex.split(re.sub(r"[],]", "", arguments))
    assert typer.main.get_command(app).commands["up"].make_context("up", words).params["follow_logs"]
