"""What `generate` and `chat` share: their sampling flags, and the printing of an answer as it streams."""

import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from clusterctl.sdk.replies import Delta


def _flag(kind: Any, metavar: str, description: str) -> Any:
    panel = "Sampling (the defaults are the model's)"
    return Annotated[kind | None, typer.Option(metavar=metavar, help=description, rich_help_panel=panel)]


SAMPLING_FLAGS = {
    "max_tokens": _flag(int, "N", "End the answer after N tokens."),
    "temperature": _flag(float, "T", "Sample at this temperature; 0 is greedy."),
    "top_k": _flag(int, "K", "Sample from the K likeliest tokens."),
    "top_p": _flag(float, "P", "Sample from the likeliest tokens that add up to this probability."),
    "min_p": _flag(float, "P", "Leave out tokens below this share of the best one's probability."),
    "repetition_penalty": _flag(float, "X", "Set it above 1 to make tokens that have occurred less likely."),
    "seed": _flag(int, "N", "Seed the sampling. The same seed gives the same answer."),
    "stop": _flag(list[str], "TEXT", "End the answer before this text. Repeat it for several."),
}
System = Annotated[str | None, typer.Option(metavar="TEXT", help="Send this system prompt first.")]
Model = Annotated[str, typer.Option(metavar="NAME", help="Use this model or LoRA adapter, and not the first model.")]
CacheSalt = Annotated[
    str, typer.Option(metavar="TEXT", help="Share cached prefixes only with requests that have this salt.")
]


def opening(system: str | None) -> list[dict[str, str]]:
    """Return the messages that a conversation starts with."""
    return [] if system is None else [{"role": "system", "content": system}]


def echo(deltas: Iterable["Delta"]) -> Iterator["Delta"]:
    """Print each delta on its way through. Reasoning goes to standard error, so that a pipe gets the answer alone."""
    line_is_open = False
    try:
        for delta in deltas:
            print(delta.reasoning, end="", file=sys.stderr, flush=True)
            print(delta.text, end="", flush=True)
            if delta.text:
                line_is_open = not delta.text.endswith("\n")
            yield delta
    finally:
        if line_is_open:
            print(flush=True)
