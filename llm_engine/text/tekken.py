"""A reader of tekken.json, the tokenizer format of Mistral's models, that does not need mistral-common.

mistral-common has no chat template, but writes each prompt in code, by the tokenizer's version.
"""

from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers, processors

from llm_engine.checkpoint.json_files import optional_json

FILE = "tekken.json"
_VERSIONS = {"v7": 7, "v11": 11, "v13": 13}  # those whose prompts the template writes
_TEMPLATE = """
{{- bos_token }}
{%- set asked = namespace(at=none) %}
{%- for message in messages %}
    {%- set opens = message.role == "user" and (loop.first or loop.previtem.role != "user") %}
    {%- if opens and (version < 13 or asked.at is none) %}
        {%- set asked.at = loop.index0 %}
    {%- endif %}
{%- endfor %}
{%- for message in messages %}
    {%- set continues = not loop.first and loop.previtem.role == message.role %}
    {%- set ends = loop.last or loop.nextitem.role != message.role %}
    {%- if message.role == "system" %}
        {{- "[SYSTEM_PROMPT]" + message.content + "[/SYSTEM_PROMPT]" }}
    {%- elif message.role == "user" %}
        {%- if tools and loop.index0 == asked.at %}
            {{- "[AVAILABLE_TOOLS][" }}
            {%- for tool in tools %}
                {%- set about, fields = tool.function.description or "", tool.function.parameters or {} %}
                {%- set shown = {"name": tool.function.name, "description": about, "parameters": fields} %}
                {{- {"type": "function", "function": shown} | tojson }}{{ "" if loop.last else ", " }}
            {%- endfor %}
            {{- "][/AVAILABLE_TOOLS]" }}
        {%- endif %}
        {{- ("\\n\\n" if continues else "[INST]") + message.content + ("[/INST]" if ends else "") }}
    {%- elif message.role == "assistant" %}
        {{- ("\\n\\n" if continues else "") + (message.content or "").rstrip(" ") }}
        {%- for call in message.tool_calls or () %}
            {%- if version == 7 %}
                {%- set shown = {"name": call.function.name, "arguments": call.function.arguments, "id": call.id} %}
                {{- "[TOOL_CALLS][" if loop.first else ", " }}{{ shown | tojson }}{{ "]" if loop.last else "" }}
            {%- else %}
                {{- "[TOOL_CALLS]" + call.function.name + ("[CALL_ID]" + call.id if version == 11 else "") }}
                {{- "[ARGS]" + call.function.arguments | tojson }}
            {%- endif %}
            {%- if version < 13 and call.id | length != 9 %}
                {{- raise_exception("the id of a tool call must have nine characters") }}
            {%- endif %}
        {%- endfor %}
        {{- eos_token if ends else "" }}
    {%- else %}
        {{- "[TOOL_RESULTS]" + (message.tool_call_id + "[TOOL_CONTENT]" if version < 13 else "") }}
        {{- message.content + "[/TOOL_RESULTS]" }}
    {%- endif %}
{%- endfor %}"""


def is_only_tokenizer(folder: Path) -> bool:
    return (folder / FILE).exists() and not (folder / "tokenizer.json").exists()


def load(folder: Path) -> Any:
    """Convert tekken.json into a tokenizer of Transformers that begins each text with BOS, as mistral-common does."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    if "special_tokens" not in optional_json(folder / FILE):
        raise ValueError(f"its {FILE} is of an old kind, which does not list its special tokens")
    template_file = folder / "chat_template.jinja"
    # Without a template, Transformers would look further.
    template = template_file.read_text("utf-8") if template_file.exists() else ""
    loaded = convert_tekken_tokenizer(str(folder / FILE), template)
    bos = [(loaded.bos_token, loaded.bos_token_id)]
    loaded.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{loaded.bos_token} $A", special_tokens=bos
    )
    return loaded


def correct_splitting(tokenizer: Tokenizer, folder: Path) -> None:
    """Split text by the pattern in tekken.json. Several of Mistral's tokenizer.json files have another by mistake."""
    pattern = optional_json(folder / FILE).get("config", {}).get("pattern")
    if pattern and isinstance(tokenizer.decoder, decoders.ByteLevel):
        split = pre_tokenizers.Split(Regex(pattern), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])


def chat_template(folder: Path) -> str | None:
    """Return a template that writes the prompts of the folder's tekken.json, if it has one of a known version."""
    version = _VERSIONS.get(optional_json(folder / FILE).get("config", {}).get("version"))
    return f"{{%- set version = {version} %}}{_TEMPLATE}" if version else None
