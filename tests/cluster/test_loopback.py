"""A cluster neither listens on nor tries to reach any address but loopback."""

import ipaddress
import json
import os
import re
import shutil
import subprocess

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import COMMAND

pytestmark = pytest.mark.cluster
NAMESPACE = ("unshare", "--map-root-user", "--net")
# With the default ports, which nothing else can hold in a new namespace.
SESSION = """
ip link set lo up
trap '"$@" down' EXIT
"$@" up --detach --model "$MODEL" --disaggregate always
"$@" generate hello --max-tokens 4 --temperature 0 --json > reply.json
ss --listening --tcp --udp --numeric --no-header > listeners
"""


def is_loopback(text):
    address = ipaddress.ip_address(text.strip("[]"))
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_a_cluster_stays_on_loopback(tmp_path):
    if not all(map(shutil.which, ("unshare", "ip", "ss", "strace"))):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs unshare, iproute2 and strace")
    if subprocess.run([*NAMESPACE, "true"]).returncode:
        pytest.skip("this machine does not allow network namespaces")

    # The namespace stops whatever would leave, and the trace shows what tried to. A name would show as a
    # call to port 53. Without proxy variables, nothing can go by way of a proxy on loopback.
    trace = "strace", "-f", "--seccomp-bpf", "-s0", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-o", "trace"
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"CLUSTERCTL_HOME": str(tmp_path), "MODEL": str(tiny_checkpoint())}
    subprocess.run([*NAMESPACE, *trace, "sh", "-ec", SESSION, "sh", *COMMAND], cwd=tmp_path, env=env, check=True)

    assert json.loads((tmp_path / "reply.json").read_text())["route"]["transferred_tokens"] > 0
    listeners = [line.split()[4].rsplit(":", 1) for line in (tmp_path / "listeners").read_text().splitlines()]
    assert {"50051", "8000", "8265"} <= {port for _, port in listeners}
    assert all(is_loopback(host) for host, _ in listeners)
    binds = re.findall(r"bind\(.*htons\((\d+)\)", (tmp_path / "trace").read_text())
    assert "8265" in binds and not {"44217", "44227"} & set(binds)  # Ray's own choice for its metrics
    calls = [line for line in (tmp_path / "trace").read_text().splitlines() if "sa_family=AF_INET" in line]
    places = [re.search(r'htons\((\d+)\).*?"([\da-f.:]+)"', line).groups() for line in calls]
    assert any("connect(" in line and "htons(50051)" in line for line in calls)
    assert [place for place in places if place[0] == "53" or not is_loopback(place[1])] == []
