"""A tokenizer and its chat template are found in every file that Transformers or mistral-common keeps them in."""

import base64
import codecs
import io
import json
import shutil

import pytest

from llm_engine.spec.errors import StartError
from llm_engine.text.chat_format import load_chat_formats
from llm_engine.text.request import Chat
from llm_engine.text.tokenizer import Tokenizer, folder_tokenizer
from tests.support.checkpoints import CHAT_TEMPLATE, tiny_checkpoint

SPECIAL = [
    "<unk>",
    "<s>",
    "</s>",
    "[INST]",
    "[/INST]",
    "[AVAILABLE_TOOLS]",
    "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]",
    "[TOOL_CALLS]",
    "<pad>",
    "[SYSTEM_PROMPT]",
    "[/SYSTEM_PROMPT]",
    "[TOOL_CONTENT]",
    "[ARGS]",
    "[CALL_ID]",
]
TOOLS = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}]
CALL = {"id": "abcdefgh1", "type": "function", "function": {"name": "now", "arguments": {"in": "Köln"}}}
MESSAGES = [
    {"role": "system", "content": "Be terse."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello "},
    {"role": "user", "content": "Time?"},
    {"role": "user", "content": "Here."},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "noon", "tool_call_id": "abcdefgh1"},
]
# These are the prompts that mistral-common 1.13 writes.
SYSTEM, GREETING = "<s>[SYSTEM_PROMPT]Be terse.[/SYSTEM_PROMPT]", "[INST]Hi[/INST]Hello</s>"
QUESTION = "[INST]Time?\n\nHere.[/INST]"
OFFER = (
    '[AVAILABLE_TOOLS][{"type": "function", "function": {"name": "now", "description": "", '
    '"parameters": {"type": "object"}}}][/AVAILABLE_TOOLS]'
)
RESULT = "</s>[TOOL_RESULTS]abcdefgh1[TOOL_CONTENT]noon[/TOOL_RESULTS]"
PROMPTS = {
    "v7": f"{SYSTEM}{GREETING}{OFFER}{QUESTION}"
    f'[TOOL_CALLS][{{"name": "now", "arguments": {{"in": "Köln"}}, "id": "abcdefgh1"}}]{RESULT}',
    "v11": f'{SYSTEM}{GREETING}{OFFER}{QUESTION}[TOOL_CALLS]now[CALL_ID]abcdefgh1[ARGS]{{"in": "Köln"}}{RESULT}',
    "v13": f"{SYSTEM}{OFFER}{GREETING}{QUESTION}"
    '[TOOL_CALLS]now[ARGS]{"in": "Köln"}</s>[TOOL_RESULTS]noon[/TOOL_RESULTS]',
}


def write_tekken(folder, version="v13", pattern=r"\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+"):
    pieces = [bytes([byte]) for byte in range(256)] + [b"Hi"]
    sizes = {"num_vocab_tokens": 257, "default_vocab_size": 277, "default_num_special_tokens": 20}
    tekken = {
        "config": {"pattern": pattern, "version": version, **sizes},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(SPECIAL)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))


@pytest.fixture
def folder(tmp_path):
    """It has a tokenizer, but no chat template."""
    shutil.copytree(tiny_checkpoint(), tmp_path, dirs_exist_ok=True)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": None}))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.json", json.dumps({"chat_template": CHAT_TEMPLATE})),
        ("chat_template.json", json.dumps({"chat_template": [{"name": "default", "template": CHAT_TEMPLATE}]})),
        ("processor_config.json", json.dumps({"chat_template": CHAT_TEMPLATE})),
        ("chat_template.jinja", CHAT_TEMPLATE.replace("\n", "\r\n")),
    ],
)
def test_a_chat_template_is_found_even_in_files_that_an_editor_has_saved(folder, name, content):
    (folder / name).write_bytes(content.encode())
    for path in (folder / name, folder / "tokenizer_config.json", folder / "config.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert folder_tokenizer("model", folder).chat_templates == {"default": CHAT_TEMPLATE}


def test_a_chat_template_that_is_no_text_is_named(folder):
    (folder / "chat_template.json").write_text('{"chat_template": 5}')
    with pytest.raises(StartError, match=r"chat_template\.json is not a text"):
        folder_tokenizer("model", folder)


@pytest.mark.parametrize("version", PROMPTS)
def test_tekken_alone_gives_the_prompts_of_mistral_common(tmp_path, version):
    write_tekken(tmp_path, version)
    resolved = folder_tokenizer("model", tmp_path)
    form = load_chat_formats(resolved, None, "auto")["tool_use"]
    assert form.render(Chat(MESSAGES), MESSAGES, TOOLS) == PROMPTS[version]
    assert form.tool_format.markers[0] == "[TOOL_CALLS]"
    assert Tokenizer(resolved.json).encode("[INST]Hi!", add_special_tokens=True) == [1, 3, 276, 20 + ord("!")]


def test_tekken_decides_how_text_is_split(folder):
    whole = Tokenizer(folder_tokenizer("model", folder).json).encode(" the", False)
    write_tekken(folder, pattern=".")
    assert (len(whole), len(Tokenizer(folder_tokenizer("model", folder).json).encode(" the", False))) == (1, 4)


def test_a_sentencepiece_model_alone_is_a_tokenizer(tmp_path):
    import sentencepiece

    model, text = io.BytesIO(), "why is the sky blue and the water light"
    options = {"model_type": "bpe", "vocab_size": 300, "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([text]), model_writer=model, **options)
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(text)
    assert Tokenizer(folder_tokenizer("model", tmp_path).json).encode(text, False) == expected
