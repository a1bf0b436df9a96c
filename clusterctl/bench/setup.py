"""Describe what was measured, and where, for the report."""

import platform
import re
from pathlib import Path
from typing import Any

import psutil

from clusterctl.bench.client import printable


def describe_machine() -> str:
    cpu_info = Path("/proc/cpuinfo")
    named = cpu_info.exists() and re.search(r"^model name\s*: (.*)$", cpu_info.read_text(), re.MULTILINE)
    memory_gib = psutil.virtual_memory().total / 2**30
    return f"{psutil.cpu_count()} threads of {named[1] if named else platform.machine()}, with {memory_gib:.0f} GiB"


def describe_cluster(status: dict[str, Any]) -> str:
    """Summarise a cluster's status."""
    roles, hosts = [each["role"] for each in status["workers"]], {each["host"] for each in status["workers"]}
    parts = [
        f"{roles.count('prefill')} prefill and {roles.count('decode')} decode workers on "
        + ("one host" if len(hosts) == 1 else f"{len(hosts)} hosts"),
        "stores: " + ", ".join(store["kind"] for store in status["stores"]),
        f"the {status['engine']['path']} path, with quantization {status['engine']['quantization']}",
    ]
    return printable("; ".join(parts))
