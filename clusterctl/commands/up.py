"""`clusterctl up` launches a cluster and shows its progress. Its flags are made from the fields of `UpOptions`."""

import json
import os
import shlex
import signal
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

import typer
from msgspec.structs import FieldInfo

from clusterctl.commands.logs import following_logs
from clusterctl.commands.options import with_flags
from clusterctl.errors import UsageError
from clusterctl.launch.options import FLAGS, MODEL_FIELDS, choices
from clusterctl.launch.spec import Event, LaunchSpec
from clusterctl.launch.state import Serving, StateFolder

if TYPE_CHECKING:
    from rich.console import Console


def _flag(field: FieldInfo, shows_default: bool = True) -> Any:
    """Return the annotation of a field's flag. It has no default and no check, which `make_launch_spec` applies."""
    kind, *_, meta = get_args(field.type)
    name = "--" + field.name.replace("_", "-")
    repeats = get_origin(kind) is tuple
    typed: Any = list[str] if repeats or field.name == "model" else bool if kind is bool else str
    shown = (" ".join(field.default) or None) if repeats else field.default
    option = typer.Option(
        f"{name}/--no-{name[2:]}" if field.default is True else name,
        help=meta.description + ("" if shown is None or kind is bool or not shows_default else f"  [default: {shown}]"),
        metavar=meta.extra["metavar"] or "|".join(choices(kind)),
        rich_help_panel=meta.extra["panel"],
        show_default=False,
    )
    return Annotated[typed | None, option]


UP_FLAGS = {field.name: _flag(field) for field in FLAGS}
MODEL_FLAGS = {each.name: _flag(each, False) for each in FLAGS if each.name in MODEL_FIELDS and each.name != "model"}
ConfigFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Read options from this YAML file, whose keys are the flags' names. Flags win."),
]


def given_flags(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, [])}


def spec_from_flags(flags: dict[str, Any], config: Path | None) -> LaunchSpec:
    """Return the launch spec of the flags that were given, over the config file."""
    from clusterctl.launch.config import make_launch_spec

    return make_launch_spec(given_flags(flags), config)


@with_flags(UP_FLAGS)
def up(
    config: ConfigFile = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Exit once the cluster serves, and leave it running.")
    ] = False,
    follow_logs: Annotated[
        bool, typer.Option("--follow-logs", help="Print the cluster's logs on stdout, for a container or a service.")
    ] = False,
    **flags: Any,
) -> None:
    """Start a cluster. A TIME may have a unit, as in 500ms, 2s or 5m; a bare number is seconds."""
    from rich.console import Console

    from clusterctl.launch.launcher import Launch

    if detach and follow_logs:
        raise UsageError("--follow-logs cannot be used with --detach; use `clusterctl logs --follow` afterwards")
    spec = spec_from_flags(flags, config)
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    interrupts: list[int] = []

    def interrupt(number: int, _: object) -> None:
        interrupts.append(number)
        if len(interrupts) == 1:
            launch.stop()
        else:
            launch.abort()

    with Launch(spec) as launch, following_logs(launch.folder) if follow_logs else nullcontext():
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, interrupt)
        events = launch.events()
        started = _show_start(events, console)
        ready = None if interrupts else started
        if ready:
            print(_welcome(spec, launch.serving(), launch.folder, ready, detach), flush=True)
            if detach:
                launch.detach()
                return
        for event in events:
            console.print(event.text)
    console.print("Stopped.")
    if not ready:
        raise typer.Exit(128 + interrupts[0] if interrupts else 1)


def _show_start(events: Iterator[Event], console: "Console") -> Event | None:
    """Show the progress. Return the event `ready`, or None if the cluster was stopped first."""
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    spinner = Progress(*columns, console=console, transient=True)
    step = spinner.add_task("Starting")
    with spinner if console.is_interactive else nullcontext():
        for event in events:
            if event.kind == "ready":
                return event
            if event.kind == "progress" and console.is_interactive:
                spinner.update(step, description=event.text)
            else:
                console.print(event.text)
    return None


def _welcome(spec: LaunchSpec, serving: Serving, folder: StateFolder, ready: Event, detach: bool) -> str:
    from clusterctl.launch.tracing import trace_exporters

    traces = "".join(f"\n  Traces to  {exporter.description}" for exporter in trace_exporters(os.environ))
    examples = "\n  ".join(_examples(spec, serving, folder, ready))
    token = "" if spec.options.ray_address else f", or with the token in {folder.dashboard_token_file}"
    login = f" (open it with `{folder.command('dashboard')}`{token})" if serving.dashboard else ""
    metrics = f"\n  Metrics    {serving.metrics}" if serving.metrics else ""
    admin_key = f" (the admin key is in {folder.admin_key_file})" if _has_api_keys(spec) else ""
    return f"""
Serving {", ".join(ready.tasks)}
  Console    {serving.http}/{admin_key}
  gRPC       {serving.grpc}
  HTTP       {serving.http}/v1{metrics}{traces}
  Dashboard  {serving.dashboard or "none"}{login}

Try:
  {examples}

Stop it with {"" if detach else "Ctrl-C or "}`{folder.command("down")}`."""


def _has_api_keys(spec: LaunchSpec) -> bool:
    return bool(spec.secrets.api_key or spec.options.api_key_file)


def _examples(spec: LaunchSpec, serving: Serving, folder: StateFolder, ready: Event) -> list[str]:
    """Return commands that this cluster answers."""
    question = "Why is the sky blue?"
    key = ' -H "Authorization: Bearer $CLUSTERCTL_API_KEY"' if _has_api_keys(spec) else ""

    def curl(route: str, model: str, **fields: object) -> str:
        body = json.dumps({"model": model, **fields})
        return f"curl {serving.http}/v1/{route}{key} -H 'Content-Type: application/json' -d {shlex.quote(body)}"

    first_of_task = {task: name for name, task in reversed(ready.tasks.items())}
    examples = []
    if name := first_of_task.get("generate"):
        model = "" if name == next(iter(ready.tasks)) else f" --model {shlex.quote(name)}"
        examples.append(f'{folder.command("generate")} "{question}"{model} --route')
        examples.append(curl("completions", name, prompt=question, max_tokens=32))
    if name := first_of_task.get("embed"):
        examples.append(curl("embeddings", name, input=question))
    if name := first_of_task.get("rerank"):
        examples.append(curl("rerank", name, query=question, documents=["Grass is green.", "Air scatters blue light."]))
    return examples
