"""Set the environment that keeps Ray on this machine, quiet and small. Ray reads much of it when it is imported."""

import os
import secrets
import site
from pathlib import Path

from llm_engine.disk_cache import cache_folder
from llm_engine.parallel.cores import usable_cores

# Every Ray node that runs our workers should have these. tests/test_deploy.py holds the recipe in docs/scaling.md and
# the files in deploy/ to them.
RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:0/",
    # Slow is not dead, on a busy machine. --start-timeout bounds the whole start.
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "300",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_ROTATION_MAX_BYTES": str(32 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
    "METRICS_RECORD_INTERVAL_S": "60",  # how often the dashboard weighs its own processes, which stalls a step
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # Ray would run our workers below its own housekeeping
    "RAY_memory_monitor_refresh_ms": "0",  # the pools are sized at start, so killing a worker would gain nothing
}
METRICS_PORTS = {"AUTOSCALER_METRIC_PORT": "0", "DASHBOARD_METRIC_PORT": "0"}  # Ray would take 44217 and 44227
NODE_RESOURCES = {"TPU": 0}  # Finding one would make Ray ask the cloud's metadata address about it.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # A Ray of many nodes cannot have this one.
CLOUD_CONFIG = "ray_bootstrap_config.yaml"


def confine(home: Path, token_file: Path | None) -> None:
    """Give this process and those it starts a home of their own, with the user's caches still in reach.

    `token_file` gets the token of a new Ray. Without it, the user's own token stays, for a Ray that is joined.
    """
    hub_home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    home.mkdir()
    # Without this file Ray asks the clouds' metadata addresses where it runs, even with usage statistics off.
    (home / CLOUD_CONFIG).write_text("{}\n")
    if token_file:
        token_file.write_text(secrets.token_hex(32))
        os.environ.pop("RAY_AUTH_TOKEN", None)
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(token_file))
    elif (users_token := Path.home() / ".ray" / "auth_token").is_file():
        os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(users_token))
    os.environ.update(
        RAY_SETTINGS | LOOPBACK_ONLY,
        HF_HOME=os.path.expanduser(hub_home),
        CLUSTERCTL_CACHE=str(cache_folder()),
        PYTHONUSERBASE=site.getuserbase(),
        HOME=str(home),
    )
    for variable, port in METRICS_PORTS.items():
        os.environ.setdefault(variable, port)
    os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))  # or Ray sets it to the actor's share of CPUs


def check_confined() -> None:
    """Raise RuntimeError unless `confine` has run, without which Ray must not be started or joined."""
    if not ((Path.home() / CLOUD_CONFIG).is_file() and (RAY_SETTINGS | LOOPBACK_ONLY).items() <= os.environ.items()):
        raise RuntimeError("Ray would contact other hosts: call environment.confine before importing it")
