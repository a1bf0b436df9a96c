"""Rewrites that fit the order of a conversation's turns to a chat template, for every API.

Each rule has a few small chats and a rewrite. A template that refuses one of the chats, or leaves a turn out, gets the
rewrite; any other gets its turns as they came. Rewrites keep what they can of the start of a conversation, so that a
later prompt extends an earlier one and hits the prefix cache.
"""

from collections.abc import Callable
from itertools import groupby, takewhile
from typing import Any

from llm_engine.text.image_marks import MARK, image_mark
from llm_engine.text.messages import REASONING_FIELDS

Turn = dict[str, Any]
Messages = list[Turn]
Rewrite = Callable[[Messages], Messages]

TURN_SEPARATOR = "\n\n"
# These stand where a template needs a turn that the conversation lacks. Some refuse an assistant's that is empty.
FILLERS = {"user": {"role": "user", "content": ""}, "assistant": {"role": "assistant", "content": "OK."}}
MOVED_IMAGE_NOTE = "[image: see the next message]"
MOVED_IMAGES_CAPTION = "These images belong to the tool results above."


def count_leading_system(messages: Messages) -> int:
    return len(list(takewhile(lambda message: message["role"] == "system", messages)))


def result_as_user(result: Turn) -> Turn:
    kept = {key: value for key, value in result.items() if key != "tool_call_id"}
    return kept | {"role": "user", "content": f"<tool_response>{result['content']}</tool_response>"}


def with_results_after_calls(messages: Messages) -> Messages:
    """Move each result up to the turn that called for it. One whose call is gone becomes the user's."""
    groups: list[Messages] = []  # each a turn and its results
    group_of_call: dict[str, Messages] = {}
    for message in messages:
        if message["role"] != "tool":
            groups.append([message])
            group_of_call |= {call["id"]: groups[-1] for call in message.get("tool_calls", ()) if call.get("id")}
        elif group := group_of_call.get(message.get("tool_call_id", "")):
            group.append(message)
        elif groups and "tool_calls" in groups[-1][0]:
            groups[-1].append(message)
        else:
            groups.append([result_as_user(message)])
    return [message for group in groups for message in group]


def with_result_images_as_user(messages: Messages) -> Messages:
    """Move the images of each run of results into a user's turn that follows it."""
    turns: Messages = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        marks: list[str] = []
        for message in run:
            if are_results:
                marks += (mark[0] for mark in MARK.finditer(message["content"]))
                message = message | {"content": MARK.sub(MOVED_IMAGE_NOTE, message["content"])}
            turns.append(message)
        if marks:
            turns.append({"role": "user", "content": "".join(marks) + MOVED_IMAGES_CAPTION})
    return turns


def without_empty_answers(messages: Messages) -> Messages:
    """Leave out the assistant's turns that have neither text nor calls."""
    return [each for each in messages if each["role"] != "assistant" or each["content"] or "tool_calls" in each]


def with_one_leading_system(messages: Messages) -> Messages:
    count = count_leading_system(messages)
    return with_repeats_merged(messages[:count]) + messages[count:]


def with_later_system_as_user(messages: Messages) -> Messages:
    """Show each system message after the start as the user's. Moving it to the top would change the prefix."""
    count = count_leading_system(messages)
    return messages[:count] + with_system_as_user(messages[count:])


def with_system_as_user(messages: Messages) -> Messages:
    return [message | {"role": "user"} if message["role"] == "system" else message for message in messages]


def with_user_first(messages: Messages) -> Messages:
    count = count_leading_system(messages)
    if count < len(messages) and messages[count]["role"] == "user":
        return messages
    return [*messages[:count], FILLERS["user"], *messages[count:]]


def with_some_user(messages: Messages) -> Messages:
    return messages if any(message["role"] == "user" for message in messages) else with_user_first(messages)


def with_repeats_merged(messages: Messages) -> Messages:
    """Make one turn of those that follow each other in one role. Results stay apart."""
    merged: Messages = []
    for role, run in groupby(messages, lambda message: message["role"]):
        turns = list(run)
        merged += turns if role == "tool" else [_merge(turns)]
    return merged


def _merge(run: Messages) -> Turn:
    merged = dict(run[0])
    for field in ("content", *REASONING_FIELDS):
        if texts := [turn[field] for turn in run if turn.get(field)]:
            merged[field] = TURN_SEPARATOR.join(texts)
    if calls := [call for turn in run for call in turn.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def with_text_before_calls(messages: Messages) -> Messages:
    """Give the text of a turn with calls a turn of its own."""
    turns: Messages = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            turns += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            turns.append(message)
    return turns


def with_text_in_answer(messages: Messages) -> Messages:
    """Move the text of turns with calls into the answer that follows them, once there is one."""
    turns = list(messages)
    waiting: list[int] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            waiting.append(index)
        elif message["role"] == "assistant":
            texts = [messages[each]["content"] for each in (*waiting, index)]
            turns[index] = message | {"content": TURN_SEPARATOR.join(filter(None, texts))}
            for each in waiting:
                turns[each] = messages[each] | {"content": ""}
            waiting.clear()
    return turns


def with_alternating_roles(messages: Messages) -> Messages:
    """Add the turns that make the user and the assistant alternate, where calls and results do not count."""
    turns: Messages = []
    expected = "user"
    for message in messages:
        if message["role"] in FILLERS and "tool_calls" not in message:
            if message["role"] != expected:
                turns.append(FILLERS[expected])
            expected = "assistant" if message["role"] == "user" else "user"
        turns.append(message)
    return turns


def with_system_in_last_user(messages: Messages) -> Messages:
    """Put the system prompt into the user's last turn, as some templates do only if that turn is the final one."""
    count = count_leading_system(messages)
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not users or users[-1] == len(messages) - 1:
        return messages
    last = users[-1]
    merged = _merge([*messages[:count], messages[last]]) | {"role": "user"}
    return [*messages[count:last], merged, *messages[last + 1 :]]


# The rewrites run in this order. In a chat, `call` is a turn with only a call, and `text+call` one with text too.
RULES: dict[Rewrite, tuple[str, ...]] = {
    without_empty_answers: ("user empty user",),
    with_results_after_calls: ("user tool", "user call user tool", "user call assistant tool"),
    with_result_images_as_user: ("user call tool+image",),
    with_one_leading_system: ("system system user",),
    with_later_system_as_user: ("user system", "system user assistant system user", "user call tool system"),
    with_system_as_user: ("system user",),
    with_user_first: ("assistant user", "call tool user"),
    with_some_user: ("system", "call tool"),
    with_repeats_merged: ("user user", "user assistant assistant user"),
    with_text_before_calls: ("user text+call",),
    with_text_in_answer: ("user text+call assistant user",),
    with_alternating_roles: ("user call tool user", "user assistant call tool assistant user"),
    with_system_in_last_user: ("system user call tool",),
}


class TurnFitter:
    """The rewrites that one template needs. `render` gives its prompt for some messages, or "" if it refuses them."""

    def __init__(self, render: Callable[[Messages], str]) -> None:
        self._render = render
        self._rewrites: list[Rewrite] = []
        if not self._shows("user assistant user"):  # No rewrite would help, and some would do harm.
            return
        shows_calls = self._shows("user call tool")
        for rewrite, chats in RULES.items():
            if not all(self._shows(chat) for chat in chats if shows_calls or "call" not in chat):
                self._rewrites.append(rewrite)

    def fit(self, messages: Messages, continues: bool) -> Messages:
        """Return turns that the template takes. If the model `continues` the final one, that stays even if empty."""
        for rewrite in self._rewrites:
            if continues and rewrite is without_empty_answers:
                messages = rewrite(messages[:-1]) + messages[-1:]
            else:
                messages = rewrite(messages)
        return messages

    def _shows(self, chat: str) -> bool:
        """Tell whether the template writes every turn of one of the rules' chats, in order."""
        texts = [(kind, "" if kind == "empty" else f"turn{index}text") for index, kind in enumerate(chat.split())]
        prompt = self._render([_probe_turn(kind, text) for kind, text in texts])
        offsets = [prompt.find(text) for _, text in texts if text]
        return -1 not in offsets and offsets == sorted(offsets)


def _probe_turn(kind: str, text: str) -> Turn:
    call_id = "probecall"  # Mistral's templates need nine characters.
    if kind in ("tool", "tool+image"):
        return {"role": "tool", "tool_call_id": call_id, "content": text if kind == "tool" else text + image_mark(0)}
    if kind in ("call", "text+call"):
        content, value = ("", text) if kind == "call" else (text, "value")
        call = {"id": call_id, "type": "function", "function": {"name": "probe", "arguments": {"key": value}}}
        return {"role": "assistant", "content": content, "tool_calls": [call]}
    return {"role": "assistant" if kind == "empty" else kind, "content": text}
