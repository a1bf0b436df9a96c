"""What `generate` and `chat` share: their sampling flags, and the printing of an answer as it streams."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clusterctl.errors import UsageError
from llm_engine.spec.errors import RequestError

if TYPE_CHECKING:
    from clusterctl.sdk.replies import Delta, ModelInfo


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
Images = Annotated[
    list[Path] | None,
    typer.Option("--image", metavar="FILE", help="Show the model this image before the text. Repeat it for several."),
]


def image_parts(paths: list[Path] | None, served: "ModelInfo") -> list[dict[str, Any]]:
    """Return the parts for the files of `--image`, or raise UsageError if the model would refuse them."""
    if not paths:
        return []
    from clusterctl.sdk.images import image_file
    from llm_engine.vision.files import checked_size

    if not served.max_images:
        raise UsageError(f"{served.name} reads only text; leave --image out")
    if len(paths) > served.max_images:
        raise UsageError(f"{len(paths):,} images were given but {served.name} takes {served.max_images:,}; give fewer")
    parts = []
    for path in paths:
        try:
            checked_size(file := image_file(path))
        except RequestError as error:
            raise UsageError(f"--image {path}: {error}") from None
        parts.append({"type": "image", "image": file})
    return parts


def user_turn(text: str, images: list[dict[str, Any]]) -> dict[str, Any]:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}


def opening(system: str | None) -> list[dict[str, Any]]:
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
