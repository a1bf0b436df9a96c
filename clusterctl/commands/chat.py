"""`clusterctl chat` holds a conversation with the model in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from io import TextIOWrapper
from typing import Any, cast

from clusterctl.commands import answers
from clusterctl.commands.options import Address, Name, with_flags
from clusterctl.errors import UsageError
from clusterctl.launch.state import DEFAULT_NAME
from llm_engine.spec.errors import RequestError

HELP = "/reset starts over, Ctrl-C stops an answer, /exit or Ctrl-D leaves."


@with_flags(answers.SAMPLING_FLAGS)
def chat(
    system: answers.System = None,
    images: answers.Images = None,
    model: answers.Model = "",
    cache_salt: answers.CacheSalt = "",
    name: Name = DEFAULT_NAME,
    address: Address = None,
    **sampling: Any,
) -> None:
    """Talk with the model, a line for each turn."""
    from clusterctl.sdk.client import Client

    options = {"model": model, "cache_salt": cache_salt, **sampling}
    with Client(address, name=name, max_retries=0) as client:
        served = client.model(model)
        if served.embedding_dimensions:
            raise UsageError(f"{served.name} is an embedding model, and cannot chat; ask it for embeddings")
        if served.task == "rerank" and not served.has_chat_template:
            raise UsageError(f"{served.name} is a reranker, and cannot chat; ask it to rerank")
        if not served.has_chat_template:
            raise UsageError(f"{served.name} has no chat template; use `generate`, or `up --chat-template FILE`")
        first_images = answers.image_parts(images, served)
        if sys.stdin.isatty():
            print(f"Chatting with {model or served.name}. {HELP}")
        messages = answers.opening(system)
        for line in _lines():
            if line == "/reset":
                messages = answers.opening(system)
                continue
            is_first = messages == answers.opening(system)
            turn = answers.user_turn(line, first_images if is_first else [])
            answer = ""
            try:
                # An answer that was stopped stays in the conversation as far as the user has seen it.
                with suppress(KeyboardInterrupt), closing(client.stream_chat([*messages, turn], **options)) as deltas:
                    for delta in answers.echo(deltas):
                        answer += delta.text
            except RequestError as error:
                if not sys.stdin.isatty():
                    raise
                remedy = " (/reset starts over)" if error.code == "context_length_exceeded" else ""
                print(f"error: {error}{remedy}", file=sys.stderr)
                continue
            messages += [turn, {"role": "assistant", "content": answer}]


def _lines() -> Iterator[str]:
    """Yield each line of the user's that is not blank, until /exit or the end of the input."""
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing and a history)
    else:
        cast(TextIOWrapper, sys.stdin).reconfigure(encoding="utf-8-sig")
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            if interactive:
                print()
            return
        except UnicodeDecodeError as error:
            raise UsageError(f"the input is not {error.encoding.upper()} text; convert it") from error
        if line == "/exit":
            return
        if line:
            yield line
