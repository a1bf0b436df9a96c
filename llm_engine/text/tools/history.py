"""Rewrites of a chat's messages, as templates read them, so that a template takes its tools and calls.

A message's rewrite depends on nothing after its results, so a later turn's prompt extends an earlier one's.
"""

import hashlib
import json
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from llm_engine.text.tools.format import ToolFormat
from llm_engine.text.tools.reader import ID_LENGTH
from llm_engine.text.tools.registry import GENERAL_FORMAT
from llm_engine.text.tools.sections import Kimi
from llm_engine.text.turns import Messages, count_leading_system, result_as_user, with_repeats_merged

# The text does not name the tag of results, since a small model then writes its calls and answers in that tag.
GENERAL_INSTRUCTIONS = """\
You can call functions to answer the user. You have access to the following tools:
<tools>{tools}</tools>

To call one or more of them, reply in exactly this format, with arguments of the right types:
<tool_call>[{{"name": "function_name", "arguments": {{"parameter": "value"}}}}]</tool_call>
After a call you are given its result. Do not repeat the call: tell the user the answer in a plain sentence, \
with no tags. Do the same if you need no function."""

# DeepSeek's templates up to V3.1 write calls, but show no tools. This is the layout that its model card gives them.
DESCRIPTION = "### {name}\nDescription: {description}\n\nParameters: {parameters}\n\n"
DESCRIBED_TOOLS = """\
## Tools
You have access to the following tools:

{descriptions}To call a tool, write exactly this, with its name and with JSON that fits its parameters:
{example}"""
_EXAMPLE_CALL = {"name": "tool_name", "arguments": {"parameter": "value"}}

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
PROBE_TOOL = {"name": "probe", "description": "A probe.", "parameters": _PARAMETERS}


def probe_chat(ids: Sequence[str] = ("a" * ID_LENGTH,), **fields: str) -> Messages:
    """Return a chat with a call for each id, whose rendering shows how a template treats calls."""
    calls = [
        {"id": each, "type": "function", "function": {"name": "probe", "arguments": {"key": f"value{index}"}}}
        for index, each in enumerate(ids)
    ]
    results = [{"role": "tool", "tool_call_id": each, "name": "probe", "content": "Done."} for each in ids]
    called = {"role": "assistant", "content": "", "tool_calls": calls, **fields}
    return [{"role": "user", "content": "Hello."}, called, *results]


def in_general_format(messages: Messages, tools: list[dict[str, Any]]) -> Messages:
    """Write the tools, the calls and the results as plain text."""
    if tools:
        instructions = GENERAL_INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))
        messages = _with_instructions(messages, instructions)
    turns = with_calls_as_text(messages, GENERAL_FORMAT)
    return with_repeats_merged([result_as_user(turn) if turn["role"] == "tool" else turn for turn in turns])


def with_tools_described(messages: Messages, tools: list[dict[str, Any]], tool_format: ToolFormat) -> Messages:
    """Show the tools after the system prompt, for a model whose template has its calls but not its tools."""
    descriptions = "".join(
        DESCRIPTION.format(
            name=function["name"],
            description=function.get("description", ""),
            parameters=json.dumps(function.get("parameters", {}), ensure_ascii=False),
        )
        for function in (tool["function"] for tool in tools)
    )
    example = tool_format.write_calls([_EXAMPLE_CALL])
    return _with_instructions(messages, DESCRIBED_TOOLS.format(descriptions=descriptions, example=example))


def _with_instructions(messages: Messages, instructions: str) -> Messages:
    num_system = count_leading_system(messages)
    system = with_repeats_merged([*messages[:num_system], {"role": "system", "content": instructions}])
    return system + messages[num_system:]


def with_calls_as_text(messages: Messages, tool_format: ToolFormat) -> Messages:
    """Write each turn's calls at the end of its text."""
    turns = [dict(message) for message in messages]
    for turn in turns:
        if calls := turn.pop("tool_calls", ()):
            turn["content"] += tool_format.write_calls([call["function"] for call in calls])
    return turns


def with_arguments_as_text(messages: Messages) -> Messages:
    """Give each call's arguments as JSON text, as OpenAI's API has them."""

    def rewritten(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        message | {"tool_calls": list(map(rewritten, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


def with_kimi_ids(messages: Messages, counts_by_turn: bool) -> Messages:
    """Give each call and its result the id that Kimi would have written. Its templates show a call's name only so."""
    turns: Messages = []
    number = 0
    new_ids: dict[str, list[str]] = {}  # by the client's id, which some clients repeat or leave out
    for message in messages:
        if calls := message.get("tool_calls"):
            number = 0 if counts_by_turn else number
            ids = [Kimi.call_id(call["function"]["name"], number + index) for index, call in enumerate(calls)]
            number += len(calls)
            new_ids |= {call.get("id", ""): [] for call in calls}
            for call, new_id in zip(calls, ids, strict=True):
                new_ids[call.get("id", "")].append(new_id)
            turns.append(message | {"tool_calls": [call | {"id": each} for call, each in zip(calls, ids, strict=True)]})
        elif message["role"] == "tool" and (waiting := new_ids.get(message.get("tool_call_id", ""))):
            turns.append(message | {"tool_call_id": waiting.pop(0) if len(waiting) > 1 else waiting[0]})
        else:
            turns.append(message)
    return turns


def with_one_call_per_turn(messages: Messages) -> Messages:
    """Split a turn with several calls into a turn for each, followed by that call's result."""
    turns: Messages = []
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        if len(calls := message.get("tool_calls", ())) < 2:
            turns.append(message)
            continue
        results = list(takewhile(lambda each: each["role"] == "tool", messages[position:]))
        position += len(results)
        index_of_id = {call.get("id"): index for index, call in enumerate(calls)}
        if len(index_of_id) < len(calls):  # Ids that repeat say nothing, so the results are matched in order.
            index_of_id = {}
        results_of_call: list[Messages] = [[] for _ in calls]
        for index, result in enumerate(results):
            in_order = min(index, len(calls) - 1)
            results_of_call[index_of_id.get(result.get("tool_call_id"), in_order)].append(result)
        for index, call in enumerate(calls):
            turn = {"role": "assistant", "content": ""} if index else message
            turns += [turn | {"tool_calls": [call]}, *results_of_call[index]]
    return turns


def with_short_ids(messages: Messages) -> Messages:
    """Replace each call's id, in the call and in its result, by one of nine letters and digits."""

    def short(call_id: str) -> str:
        if len(call_id) == ID_LENGTH and call_id.isascii() and call_id.isalnum():
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:ID_LENGTH]

    def rewritten(message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] == "tool":
            return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
        calls = [call | {"id": short(call.get("id", ""))} for call in message.get("tool_calls", ())]
        return message | {"tool_calls": calls} if calls else message

    return list(map(rewritten, messages))


def with_reasoning_alone(messages: Messages) -> Messages:
    """Move the text of a turn with calls into its reasoning, if it has both."""
    return [
        message | {"content": "", "thinking": f"{message['thinking']}\n{message['content']}"}
        if message.get("tool_calls") and message.get("thinking") and message["content"]
        else message
        for message in messages
    ]
