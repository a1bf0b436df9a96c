"""`clusterctl dashboard` lets the cluster's owner into Ray's dashboard, and keeps Ray's token from everyone."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx
import psutil
import pytest

from clusterctl.launch.processes import ProcessId
from clusterctl.launch.state import StateFolder
from tests.support.clusters import COMMAND, call_cli, wait_until
from tests.support.ray_dashboard import RayDashboard


@contextmanager
def running_command(env, *flags):
    """Yield the command's process, and the link that it prints."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "dashboard", *flags], env=os.environ | env, **pipes) as process:
        try:
            link = process.stdout.readline().strip()
            assert link, process.stderr.read()
            yield process, link
        finally:
            process.kill()


@pytest.fixture
def token(tiny_cluster):
    return (tiny_cluster.home / "default/dashboard.token").read_text()


@pytest.fixture
def joined(tiny_cluster, tmp_path):
    """Yield the state folder of a cluster that has joined the shared one's Ray, and the process that stands for it."""
    state, _ = StateFolder("default", tiny_cluster.home / "default").serving_state()
    folder = StateFolder("default", tmp_path / "default")
    folder.path.mkdir()
    folder.dashboard_token_file.touch()
    with subprocess.Popen(
        [sys.executable, "-c", "input('\\n')"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as reaper:
        reaper.stdout.readline()  # A process that has only just started may show no command line yet.
        folder.write(replace(state, reaper=ProcessId.of(psutil.Process(reaper.pid)), run_folder=str(tmp_path)))
        yield folder, reaper
        reaper.kill()


def test_the_browser_is_led_in_without_ever_having_the_token(tiny_cluster, token, tmp_path):
    browser, arguments = tmp_path / "browser", tmp_path / "arguments"
    browser.write_text(f'#!/bin/sh\necho "$@" > {arguments}.tmp && mv {arguments}.tmp {arguments}\n')
    browser.chmod(0o700)
    with running_command(tiny_cluster.env | {"BROWSER": str(browser)}) as (process, link):
        origin, secret = re.fullmatch(r"(http://127\.0\.0\.1:\d+)/([\w-]{32})/#/cluster", link).groups()
        wait_until(arguments.exists)
        page = Path(unquote(urlsplit(arguments.read_text().strip()).path))
        assert secret not in arguments.read_text()
        assert f'url={link}"' in page.read_text() and not page.parent.stat().st_mode & 0o077

        dashboard = RayDashboard(f"{origin}/{secret}")
        index = dashboard.get("")
        assert "<title>Ray Dashboard</title>" in index.text
        assert index.headers["referrer-policy"] == "no-referrer" and "set-cookie" not in index.headers
        assert dashboard.actors().keys() == {worker["pids"][0] for worker in tiny_cluster.status()["workers"]}
        assert "ready" in dashboard.file("clusterctl-default/supervisor.log")
        assert httpx.head(f"{origin}/{secret}/api/v0/platform_events").status_code == 404  # which hides that page

        for path in ("", "logical/actors", f"{secret[:-1]}/logical/actors", "é/logical/actors"):
            assert httpx.get(f"{origin}/{path}").status_code == 404
        for path in ("api/jobs/", "api/authenticate"):
            assert httpx.post(f"{origin}/{secret}/{path}").status_code == 405
        assert RayDashboard(tiny_cluster.dashboard_url).get("logical/actors").status_code == 401

        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate()
    assert token not in link + stdout + stderr and "Traceback" not in stderr
    assert not page.exists()


def test_a_joined_ray_gets_the_users_token_until_the_cluster_ends(joined, token, tmp_path):
    _, reaper = joined
    (tmp_path / "token").write_text(token + "\n")
    env = {"CLUSTERCTL_HOME": str(tmp_path), "RAY_AUTH_TOKEN_PATH": str(tmp_path / "token")}
    with running_command(env, "--no-browser") as (process, link):
        assert RayDashboard(link.partition("#")[0]).actors()
        reaper.kill()
        reaper.wait()
        assert "has stopped" in process.communicate()[1] and process.returncode == 0


def test_each_mistake_is_one_line(joined, token, tiny_cluster, tmp_path):
    def refusal(*flags, ray_token=token):
        env = {"CLUSTERCTL_HOME": str(tmp_path), "RAY_AUTH_TOKEN": ray_token}
        done = call_cli("dashboard", "--no-browser", *flags, env=env, check=False)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
        return done.stderr

    assert "no cluster named 'other'" in refusal("--name", "other")
    assert "refuses the token" in refusal(ray_token="wrong")
    assert "change --host or --port" in refusal("--port", urlsplit(tiny_cluster.dashboard_url).port)
    folder, _ = joined
    state, serving = folder.serving_state()
    folder.write(replace(state, serving=replace(serving, dashboard="")))
    assert "without a dashboard" in refusal()
