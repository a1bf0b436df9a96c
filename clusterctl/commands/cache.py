"""`clusterctl cache` shows, warms, pins and clears the cluster's prefix cache."""

import json
from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from clusterctl.commands.answers import CacheSalt, Model
from clusterctl.commands.options import Address, Json, Name, open_admin
from clusterctl.commands.parsing import Command, CommandGroup
from clusterctl.commands.prompt_file import read_prompt
from clusterctl.errors import UsageError
from clusterctl.launch.state import DEFAULT_NAME
from clusterctl.sdk.requests import chat_request
from llm_engine.cache.layout import CHUNK_TOKENS
from llm_engine.spec.errors import RequestError
from llm_engine.text.request import Request

if TYPE_CHECKING:
    from clusterctl.sdk.admin_client import PrefixAction

cache = typer.Typer(cls=CommandGroup, help="Inspect and control the cluster's prefix cache.")


class Form(StrEnum):
    """How later requests will send the prompt. A chat template puts other tokens before it in each form."""

    TEXT = "text"
    SYSTEM = "system"
    USER = "user"
    CHAT = "chat"


_DEFAULT_FORMS = [Form.TEXT, Form.SYSTEM, Form.USER]
_LABELS = {
    Form.TEXT: "as the start of a completion",
    Form.SYSTEM: "as a system prompt",
    Form.USER: "as the start of a first user message",
    Form.CHAT: "as the start of a chat",
}

File = Annotated[
    str, typer.Argument(metavar="FILE", help="Read the prompt from this UTF-8 file, or from standard input if it is -.")
]
Forms = Annotated[
    list[Form] | None,
    typer.Option(
        "--as",
        metavar="FORM",
        help="Say how requests will send the prompt: as text (a completion), system (a system prompt) or user (a "
        "first user message). The default is all three. Use chat for a JSON file with `messages` and perhaps `tools`.",
    ),
]


@cache.command(cls=Command)
def stats(as_json: Json = False, name: Name = DEFAULT_NAME, address: Address = None) -> None:
    """Show what each tier holds, and how often it hits."""
    from rich.console import Console
    from rich.table import Table

    with open_admin(name, address) as admin:
        found = admin.cache_stats()
    if as_json:
        print(json.dumps(found, indent=2))
        return
    print(
        f"{found['hit_tokens']:,} of {found['prompt_tokens']:,} prompt tokens were cached ({found['hit_rate']:.1%}), "
        f"{found['worker_hit_tokens']:,} of them in a worker's own pool."
    )
    table = Table("store", "state", "capacity", "cached", "pinned", "leased", "hits", "rate", box=None)
    for store in found["stores"]:
        sizes = (store[f"{part}_bytes"] for part in ("capacity", "cached", "pinned", "leased"))
        hits = (f"{store['hit_tokens']:,}", f"{store['hit_rate']:.1%}")
        table.add_row(store["kind"], store["state"], *(f"{size / 2**20:,.0f} MiB" for size in sizes), *hits)
    Console(markup=False).print(table)


@cache.command("pin", cls=Command, help="Warm a prompt, and keep it from eviction.")
@cache.command("warm", cls=Command, help="Compute a prompt now, so that requests that start with it hit.")
def warm_or_pin(
    context: typer.Context,
    file: File,
    forms: Forms = None,
    cache_salt: CacheSalt = "",
    model: Model = "",
    name: Name = DEFAULT_NAME,
    address: Address = None,
) -> None:
    _apply("pin" if context.info_name == "pin" else "warm", file, forms, cache_salt, model, name, address)


@cache.command(cls=Command)
def unpin(
    file: Annotated[str | None, typer.Argument(metavar="FILE", help="Unpin the prompt that this file holds.")] = None,
    pin_ids: Annotated[
        list[str] | None,
        typer.Option("--id", metavar="ID", help="Remove this pin of `cache pins`. Repeatable."),
    ] = None,
    forms: Forms = None,
    cache_salt: CacheSalt = "",
    model: Model = "",
    name: Name = DEFAULT_NAME,
    address: Address = None,
) -> None:
    """Let a pinned prompt be evicted again."""
    if file is not None and not pin_ids:
        _apply("unpin", file, forms, cache_salt, model, name, address)
    elif pin_ids and not (file or forms or cache_salt or model):
        with open_admin(name, address) as admin:
            for pin_id in pin_ids:
                print(f"unpinned {admin.remove_pin(pin_id):,} tokens")
    else:
        raise UsageError("give either the FILE that was pinned, or only the --id that `cache pins` shows")


@cache.command(cls=Command)
def pins(as_json: Json = False, name: Name = DEFAULT_NAME, address: Address = None) -> None:
    """List the pinned prompts."""
    with open_admin(name, address) as admin:
        found = admin.pins()
    if as_json:
        print(json.dumps(found, indent=2))
        return
    for each in found:
        salt = f", salt {each['cache_salt']!r}" if each["cache_salt"] else ""
        adapter = f", adapter {each['adapter_id'][:12]}" if each["adapter_id"] else ""
        state = "" if each["in_force"] else ", not in force"
        model = f" of {each['model']}" if each["model"] else " of weights that are not served"
        print(f"{each['id']}  {each['tokens']:,} tokens{model}{salt}{adapter}{state}  {each['start']!r}")
    if not found:
        print("Nothing is pinned.")


@cache.command(cls=Command)
def clear(name: Name = DEFAULT_NAME, address: Address = None) -> None:
    """Forget every cached prefix, in the workers and in each tier, and every pin."""
    with open_admin(name, address) as admin:
        admin.clear_cache()
    print("cleared the cache")


def _apply(
    action: "PrefixAction", file: str, forms: list[Form] | None, salt: str, model: str, name: str, address: str | None
) -> None:
    """Warm, pin or unpin a file's prompt in each form, and print how many tokens that covered."""
    text = read_prompt(file)
    past = {"warm": "warmed", "pin": "pinned", "unpin": "unpinned"}[action]
    covered = longest = 0
    with open_admin(name, address) as admin:
        for form in dict.fromkeys(forms or _DEFAULT_FORMS):
            try:
                done = admin.cache_prefix(action, replace(_request(form, text, salt, file), model=model))
            except RequestError as error:
                # Some models have no template, and some templates no system role.
                if forms or error.param != "messages" or form is Form.TEXT:
                    raise
                print(f"not {past} {_LABELS[form]}: {error}")
                continue
            print(f"{past} {done.covered_tokens:,} of {done.prefix_tokens:,} tokens {_LABELS[form]}")
            covered += done.covered_tokens
            longest = max(longest, done.prefix_tokens)
    if longest < CHUNK_TOKENS and not covered:
        raise UsageError(
            f"nothing was {past}: the store keeps whole chunks of {CHUNK_TOKENS} tokens; use a longer prompt"
        )
    if not covered:
        raise UsageError(f"nothing was {past}; see `clusterctl cache stats`, and check --as, --cache-salt and --model")


def _request(form: Form, text: str, salt: str, file: str) -> Request:
    if form is Form.TEXT:
        return Request(text, cache_salt=salt)
    if form is not Form.CHAT:
        return chat_request([{"role": form.value, "content": text}], None, {"cache_salt": salt})
    try:
        body = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--as chat needs JSON, and {file} is not: {error}") from error
    body = body if isinstance(body, dict) else {"messages": body}
    options = {name: body.get(name) for name in ("tools", "tool_choice", "chat_template_kwargs", "reasoning_effort")}
    return chat_request(body.get("messages", {}), None, options | {"cache_salt": salt or body.get("cache_salt")})
