"""`clusterctl dashboard` opens Ray's dashboard in a browser, with no login."""

import html
import os
import socket
import tempfile
import threading
import webbrowser
from pathlib import Path
from typing import Annotated

import typer

from clusterctl.commands.options import Name
from clusterctl.errors import UsageError
from clusterctl.launch.state import DEFAULT_NAME, StateFolder

FIRST_PAGE = "#/cluster"  # It lists the workers under their present roles.


def dashboard(
    browser: Annotated[bool, typer.Option(help="Open the link in a browser, besides printing it.")] = True,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Listen here. The link is not encrypted, so keep it private.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option("--port", min=0, max=65535, metavar="PORT", help="Listen on this port; 0 picks a free one.")
    ] = 0,
    name: Name = DEFAULT_NAME,
) -> None:
    """Open Ray's dashboard through a private, read-only link, which lasts until Ctrl-C or the cluster's end."""
    from clusterctl.commands.dashboard_proxy import DashboardProxy  # aiohttp is slow to import.

    folder = StateFolder(name)
    state, serving = folder.serving_state()
    if not serving.dashboard:
        raise UsageError(f"cluster {name!r} has joined a Ray that was started without a dashboard")
    proxy = DashboardProxy(serving.dashboard, _read_token(folder))
    proxy.check_token()
    with _listen(host, port) as listener, tempfile.TemporaryDirectory(dir=state.run_folder) as private_folder:
        link = f"{_origin(listener)}/{proxy.secret}/{FIRST_PAGE}"
        print(link, flush=True)
        typer.echo("Whoever has this link can read the dashboard. It works until you press Ctrl-C.", err=True)
        if browser:
            _open_in_browser(link, Path(private_folder))
        proxy.serve(listener, lambda: state.reaper.find() is not None)
    typer.echo(f"Cluster {name!r} has stopped.", err=True)


def _read_token(folder: StateFolder) -> str:
    """Return the token of the cluster's own Ray, or else the one that Ray's clients would use. It may be empty."""
    users_file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
    try:
        token = folder.dashboard_token_file.read_text() or os.environ.get("RAY_AUTH_TOKEN") or users_file.read_text()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise UsageError(f"cannot read Ray's token from {error.filename}: {error.strerror}") from error
    return token.strip()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"cannot listen on {host} port {port}: {error.strerror}; change --host or --port") from error


def _origin(listener: socket.socket) -> str:
    address, port, *_ = listener.getsockname()
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def _open_in_browser(link: str, private_folder: Path) -> None:
    """Give the browser a file that leads to the link, since any user can read a browser's arguments."""
    page = private_folder / "dashboard.html"
    page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={html.escape(link)}">')
    threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()  # Some browsers block.
