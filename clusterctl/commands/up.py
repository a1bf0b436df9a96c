"""`clusterctl up`."""

import inspect
import json
import shlex
import signal
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from msgspec.structs import FieldInfo, fields

from clusterctl.order import Order
from clusterctl.state import Serving, StateFolder
from clusterctl.up_options import UpOptions, choices


def up(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="YAML with the flags' names as keys. Flags win.")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Exit once the cluster serves, and leave it running.")
    ] = False,
    **flags: Any,
) -> None:
    """Start a cluster."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    from clusterctl.configuration import make_order
    from clusterctl.launch import Launch

    order = make_order({name: value for name, value in flags.items() if value not in (None, [])}, config)
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    spinner = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    interrupts: list[int] = []

    def interrupt(number: int, _: object) -> None:
        interrupts.append(number)
        if len(interrupts) == 1:
            launch.stop()
        else:
            launch.abort()

    ready = False
    with Launch(order) as launch:
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, interrupt)
        step = spinner.add_task("Starting")
        if console.is_terminal:
            spinner.start()
        try:
            for event in launch.events():
                if event.kind == "ready":
                    if ready := not interrupts:
                        if console.is_terminal:
                            spinner.stop()
                        print(_welcome(order, launch.serving(), launch.folder, event.text, detach), flush=True)
                        if detach:
                            launch.detach()
                            return
                elif event.kind == "progress" and spinner.live.is_started:
                    spinner.update(step, description=event.text)
                else:
                    console.print(event.text)
        finally:
            if spinner.live.is_started:
                spinner.stop()
    console.print("Stopped.")
    if not ready:
        raise typer.Exit(128 + interrupts[0] if interrupts else 1)


def _welcome(order: Order, serving: Serving, folder: StateFolder, model: str, detach: bool) -> str:
    question = "Why is the sky blue?"
    body = json.dumps({"model": model, "prompt": question, "max_tokens": 32})
    key = (
        ' -H "Authorization: Bearer $CLUSTERCTL_API_KEY"' if order.secrets.api_key or order.options.api_key_file else ""
    )
    return f"""
Serving {model}
  gRPC       {serving.grpc}
  HTTP       {serving.http}/v1
  Dashboard  {serving.dashboard} (its token is in {folder.dashboard_token_file})

Try:
  {folder.command("generate")} "{question}"
  curl {serving.http}/v1/completions{key} -H 'Content-Type: application/json' -d {shlex.quote(body)}

Stop it with {"" if detach else "Ctrl-C or "}`{folder.command("down")}`."""


def _parameter(field: FieldInfo) -> inspect.Parameter:
    """A flag that is None unless it was given, so that the config file shows through. `make_order` checks it."""
    kind, *_, meta = get_args(field.type)
    name = "--" + field.name.replace("_", "-")
    repeats = get_origin(kind) is tuple
    typed: Any = list[str] if repeats else bool if kind is bool else str
    shown = (" ".join(field.default) or None) if repeats else field.default
    option = typer.Option(
        f"{name}/--no-{name[2:]}" if field.default is True else name,
        help=meta.description + ("" if shown is None or kind is bool else f" Default: {shown}."),
        metavar="|".join(choices(kind)) or meta.extra["metavar"],
        rich_help_panel=meta.extra["panel"],
        show_default=False,
    )
    annotation = Annotated[typed | None, option]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_parameters = [*list(inspect.signature(up).parameters.values())[:-1], *map(_parameter, fields(UpOptions))]
up.__signature__ = inspect.Signature(_parameters)  # type: ignore[attr-defined]
up.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters}
