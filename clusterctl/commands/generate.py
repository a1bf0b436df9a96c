"""`clusterctl generate` sends one prompt, and streams its answer."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clusterctl.commands import answers
from clusterctl.commands.options import Address, Name, time_option, with_flags
from clusterctl.commands.prompt_file import read_prompt
from clusterctl.errors import UsageError
from clusterctl.launch.options import TimeRule
from clusterctl.launch.state import DEFAULT_NAME

if TYPE_CHECKING:
    from clusterctl.sdk.replies import Route

_TIMEOUT = TimeRule(allows_zero=True, max_s=1e6)


@with_flags(answers.SAMPLING_FLAGS)
def generate(
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="Send this prompt, or standard input if it is -.")],
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    system: answers.System = None,
    images: answers.Images = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole reply, with its route, as JSON.")] = False,
    show_route: Annotated[
        bool, typer.Option("--route", help="After the answer, print which workers served it.")
    ] = False,
    logprobs: Annotated[
        int | None, typer.Option(metavar="N", help="Add logprobs to the JSON, each with N alternatives.")
    ] = None,
    model: answers.Model = "",
    cache_salt: answers.CacheSalt = "",
    timeout: Annotated[float | None, time_option("--timeout", "Give up after this long.", _TIMEOUT)] = None,
    name: Name = DEFAULT_NAME,
    address: Address = None,
    **sampling: Any,
) -> None:
    """Stream the answer to a prompt. It is sent as a chat turn if the model has a chat template."""
    from clusterctl.sdk.client import Client
    from clusterctl.sdk.replies import join_deltas

    if logprobs is not None and not as_json:
        raise UsageError("logprobs are printed only as JSON; add --json")
    options = {"model": model, "cache_salt": cache_salt, "logprobs": logprobs, **sampling}
    with Client(address, name=name, timeout_s=timeout, max_retries=0) as client:
        text = read_prompt(prompt) if prompt == "-" else prompt
        if not text:
            raise UsageError("the prompt is empty; give some text")
        if not raw and (served := client.model(model)).has_chat_template:
            turn = answers.user_turn(text, answers.image_parts(images, served))
            deltas = client.stream_chat([*answers.opening(system), turn], **options)
        elif system is None and not images:
            deltas = client.stream(text, **options)
        else:
            flag = "--image" if images else "--system"
            raise UsageError(f"{flag} needs a chat template, and this prompt is sent as raw text; leave it out")
        reply = join_deltas(deltas if as_json else answers.echo(deltas))
    if as_json:
        fields = ("request_id", "text", "reasoning", "token_ids", "logprobs", "finish_reason", "usage", "route")
        print(json.dumps({field: getattr(reply, field) for field in fields}, default=asdict, indent=2))
        return
    if show_route and reply.route:
        print(f"\n{describe_route(reply.route)}")
    if reply.finish_reason == "length" and sampling["max_tokens"] is None:
        print("the answer was cut off at the model's length", file=sys.stderr)


def describe_route(route: "Route") -> str:
    """Say in one line which workers served a request, how much KV went between them, and which encoded its images."""
    if not (count := len(route.image_workers)):
        return _describe_hand_off(route)
    images = "an image was" if count == 1 else f"{count:,} images were"
    return f"{_describe_hand_off(route)}; {images} encoded on {' and '.join(dict.fromkeys(route.image_workers))}"


def _describe_hand_off(route: "Route") -> str:
    if not route.disaggregated:
        return f"Route: {route.decode_worker or route.prefill_worker} alone, since {route.reason}"
    return (
        f"Route: {route.prefill_worker} -> {route.decode_worker}; the KV of {route.transferred_tokens:,} tokens "
        f"({route.transferred_bytes / 2**20:,.1f} MiB) was transferred, {route.cached_tokens:,} tokens were cached, "
        f"and {route.recomputed_tokens:,} were recomputed"
    )
