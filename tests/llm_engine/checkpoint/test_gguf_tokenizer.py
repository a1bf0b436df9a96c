"""The tokenizer in a GGUF file gives the tokens of the original, and `--tokenizer` can replace it."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
from gguf import TokenType
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import GemmaTokenizer, LlamaTokenizer, Qwen2Tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import convert_gguf_tokenizer

from clusterctl.launch.config import make_launch_spec
from llm_engine.checkpoint.gguf.metadata import Metadata
from llm_engine.checkpoint.gguf.tokenizer import build_tokenizer, end_token_ids
from llm_engine.checkpoint.source.find import fetch_checkpoint
from llm_engine.config import EngineOptions
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import StartError
from llm_engine.text.tokenizer import prepare_tokenizer
from tests.support.checkpoints import CHAT_TEMPLATE, SMOLLM2, tiny_checkpoint
from tests.support.gguf_files import tokenizer_metadata, write_gguf

MANUAL = (Path(__file__).parents[3] / "docs/architecture.md").read_text()
TEXTS = [
    MANUAL,
    "",
    " leading and trailing  ",
    "It's 12345678 o'clock, I'LL say:   3.14159\n\n\n\tdef f(x):\r\n        return x/2  # /a/b\n",
    "naïve cafe\N{COMBINING ACUTE ACCENT} Ünïcödé ß 你好，世界 こんにちは Привет مرحبا 🦙👩‍👩‍👧 \x00\x7f",  # noqa: RUF001
    "<|im_start|>user\nCamelCaseWords HTTPServer<|im_end|> <s>[INST] hi </s> again",
]
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def assert_same_tokens(metadata, original, add_special_tokens=False):
    ours = Tokenizer.from_str(build_tokenizer(Metadata("model", metadata)).to_str())
    for text in TEXTS:
        expected = original.encode(text, add_special_tokens=add_special_tokens).ids
        assert ours.encode(text, add_special_tokens=add_special_tokens).ids == expected
        assert ours.decode(expected, skip_special_tokens=False) == original.decode(expected, skip_special_tokens=False)


@cache
def smollm2():
    return fetch_checkpoint(SMOLLM2, None, lambda message: None)


def test_smollm2_gives_the_tokens_of_its_tokenizer_json():
    original = Tokenizer.from_file(str(smollm2() / "tokenizer.json"))
    assert_same_tokens(tokenizer_metadata(smollm2(), "smollm"), original, add_special_tokens=True)


@pytest.mark.parametrize("pre", ["gpt-2", "llama-bpe", "tekken", "qwen2", "gpt-4o", "lfm2", "dbrx"])
def test_each_byte_level_rule_cuts_words_as_transformers_does(tmp_path, pre):
    # Merges that are learnt across words make a wrong cut show in the tokens.
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    trained.train_from_iterator([MANUAL[:2000], *TEXTS[2:] * 3], trainer)
    model = json.loads(trained.to_str())["model"]
    tokens, merges = sorted(model["vocab"], key=model["vocab"].get), list(map(" ".join, model["merges"]))
    if pre == "qwen2":
        original = Qwen2Tokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"]))).backend_tokenizer
    else:
        stated = {"tokenizer_type": "gpt2", "pre_tokenizer_type": pre, "tokens": tokens, "merges": merges}
        original, _ = convert_gguf_tokenizer("llama", stated)
        # as in the tokenizer.json of Llama 3 and of Mistral NeMo
        original.model.ignore_merges = pre not in ("gpt-2", "dbrx")
    stated = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": merges}
    assert_same_tokens({f"tokenizer.ggml.{key}": value for key, value in stated.items()}, original)


@pytest.mark.parametrize(
    ("pre", "text", "words"),
    [
        ("falcon3", "It's 2024, ok?!", "It|'|s| |2|0|2|4|,| ok|?!"),
        ("deepseek-coder", "x += f(12);\n\n  ok 你好", "x| +=| f|(|1|2|);|\n|\n| | ok| |你好"),
        ("deepseek-llm", "x += éa 12\n ok 你好。  ", "x| +=| é|a| |1|2|\n| ok| |你好|。|  "),  # a-z are punctuation too
        ("deepseek-v3", "a.b  12345 ok你好 ->\n", "a|.b|  |123|45| ok|你好| ->\n"),
        ("pixtral", "CamelCase's 12 ;\n/", "Camel|Case|'s| |1|2| ;\n/"),
        ("tekken-num3", "CamelCase 12345", "Camel|Case| |12|345"),
        ("seed-coder", "CamelCase's 12 ;\n", "CamelCase|'s| |1|2| ;|\n"),
        ("minicpm5", "it's  12345 ;\n", "it|'s|  |123|45| ;\n"),
        ("glm4", "it's  12345 ;\n", "it|'s| | |123|45| ;\n"),
        ("kimi-k2", "CamelCase's你好ok 12345 ;\n/", "Camel|Case's|你好|ok| |123|45| ;\n|/"),
        ("minimax-m2", "CamelCase's你好ok 12345 ;\n/", "Camel|Case's|你好ok| |123|45| ;\n/"),
        ("granite-docling", "a  12345", "a| | 12345"),
        ("refact", "a  12", "a|  |1|2"),
        ("refact granitemoe", "a  12", "a| | 12"),
    ],
)
def test_each_other_rule_cuts_words_as_the_original_does(pre, text, words):
    name, _, architecture = pre.partition(" ")
    stated = {"model": "gpt2", "pre": name, "tokens": pre_tokenizers.ByteLevel.alphabet(), "merges": []}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in stated.items()}
    tokenizer = build_tokenizer(Metadata("model", metadata | {"general.architecture": architecture or "llama"}))
    cuts = Tokenizer.from_str(tokenizer.to_str()).pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in cuts) == words


def test_gemma_4_lists_its_merges():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator([MANUAL], trainers.BpeTrainer(vocab_size=700, show_progress=False))
    merges = json.loads(trained.to_str())["model"]["merges"]
    pieces = sorted(trained.get_vocab(), key=trained.token_to_id, reverse=True)  # Ids say nothing of the merges' order.
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    original = GemmaTokenizer(
        vocab={token: index for index, token in enumerate(tokens)}, merges=list(map(tuple, merges))
    )
    types = [TokenType.CONTROL] * 5 + [TokenType.BYTE] * 256 + [TokenType.NORMAL] * len(pieces)
    stated = {"model": "gemma4", "tokens": tokens, "merges": list(map(" ".join, merges)), "add_space_prefix": False}
    stated |= {"token_type": list(map(int, types)), "scores": [-1000.0] * len(tokens)}
    assert_same_tokens({f"tokenizer.ggml.{key}": value for key, value in stated.items()}, original.backend_tokenizer)


@pytest.mark.parametrize(("architecture", "expected"), [("llama", [1, 2, 3, 0, 2]), ("phi3", [1, 3, 0, 2])])
def test_the_turn_markers_of_phi_3_swallow_the_spaces_after_them(architecture, expected):
    types = [int(each) for each in (TokenType.CONTROL, TokenType.CONTROL, TokenType.NORMAL, TokenType.NORMAL)]
    stated = {"model": "llama", "tokens": ["<s>", "<|user|>", "\n", "a"], "scores": [0.0] * 4, "token_type": types}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in stated.items()} | {
        "general.architecture": architecture
    }
    assert build_tokenizer(Metadata("model", metadata)).encode("<|user|>\na<s>\n").ids == expected


@pytest.mark.parametrize("has_scores", [True, False])
@pytest.mark.parametrize("kind", [LlamaTokenizer, GemmaTokenizer])
def test_a_sentencepiece_vocabulary_is_merged_by_its_scores_or_else_by_its_ids(kind, has_scores):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator([MANUAL], trainers.BpeTrainer(vocab_size=700, show_progress=False))
    pieces = sorted(trained.get_vocab(), key=trained.token_to_id)
    runs = [SPACE * 2, SPACE * 3, SPACE * 4] if kind is GemmaTokenizer else []
    groups = {
        TokenType.UNKNOWN: ["<unk>"],
        TokenType.CONTROL: ["<s>", "</s>"],
        TokenType.BYTE: [f"<0x{byte:02X}>" for byte in range(256)],
        TokenType.USER_DEFINED: runs,
        TokenType.NORMAL: pieces,
    }
    tokens = [token for group in groups.values() for token in group]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = [(run[:-1], SPACE) for run in reversed(runs)]
    merges += [(p[:n], p[n:]) for p in pieces for n in range(len(p) - 1, 0, -1) if {p[:n], p[n:]} <= vocabulary.keys()]
    original = kind(vocab=vocabulary, merges=merges, bos_token="<s>", eos_token="</s>", add_bos_token=True)
    stated = {
        "model": "llama",
        "tokens": [*tokens, "[PAD]"],
        "scores": [-float(index) if has_scores else -1000.0 for index in range(len(tokens))] + [-10000.0],
        "token_type": [*(int(each) for each, group in groups.items() for _ in group), int(TokenType.UNUSED)],
        "bos_token_id": 1,
        "add_space_prefix": kind is LlamaTokenizer,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in stated.items()}
    assert_same_tokens(metadata, original.backend_tokenizer, add_special_tokens=True)


@pytest.mark.parametrize(
    ("others", "ends"),
    [
        ({"<eos>": TokenType.CONTROL, "</s>": TokenType.USER_DEFINED}, {"<eos>"}),  # Gemma
        ({"</s>": TokenType.CONTROL}, {"</s>"}),  # a chat fine-tune of Mistral
        ({"<end_of_utterance>": TokenType.CONTROL}, {"<end_of_utterance>"}),  # SmolVLM
        ({"</s>": TokenType.NORMAL}, set()),  # Qwen
    ],
)
def test_the_end_of_text_ends_an_answer_although_the_file_names_the_end_of_a_turn(others, ends):
    tokens = {"a": TokenType.NORMAL, "<end of a turn>": TokenType.CONTROL} | others
    stated = {"tokens": list(tokens), "token_type": list(map(int, tokens.values())), "eos_token_id": 1}
    ids = end_token_ids(Metadata("model", {f"tokenizer.ggml.{key}": value for key, value in stated.items()}), 4)
    assert {list(tokens)[each] for each in ids} == {"<end of a turn>", *ends}


def plan(path, **options):
    return plan_engine(EngineOptions(str(path), device="cpu", **options))


def test_the_chat_template_and_its_special_tokens_come_from_the_file(tmp_path):
    path = write_gguf(tiny_checkpoint(), tmp_path / "a.gguf", metadata={"tokenizer.chat_template.tool_use": "tools"})
    resolved = prepare_tokenizer(plan(path))
    assert resolved.chat_templates == {"default": CHAT_TEMPLATE, "tool_use": "tools"}
    assert resolved.special_tokens == {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"pre": "novel"}, "pre-tokenizer 'novel'.*--tokenizer"),
        ({"pre": None}, "pre-tokenizer 'default'.*--tokenizer"),
        ({"model": "bert"}, "kind 'bert'.*--tokenizer"),
        ({"merges": ["no such"]}, "the merge 'no such'"),
        ({"token_type": [1, 1]}, "token_type cannot be"),
        ({"bos_token_id": 999}, "bos_token_id is 999"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused(tmp_path, stated, words):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in stated.items()}
    with pytest.raises(StartError, match=words):
        prepare_tokenizer(plan(write_gguf(tiny_checkpoint(), tmp_path / "model.gguf", metadata=metadata)))


def test_another_tokenizer_replaces_the_models_own_and_adds_its_end_token(tmp_path, monkeypatch):
    other = shutil.copytree(tiny_checkpoint(), tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    settings = json.loads((other / "tokenizer_config.json").read_text())
    (other / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "<|im_start|>"}))
    path = write_gguf(tiny_checkpoint(), tmp_path / "model.gguf", metadata={"tokenizer.ggml.pre": "novel"})
    monkeypatch.chdir(tmp_path)
    assert make_launch_spec({"tokenizer": "other"}).options.tokenizer == str(other)
    for model in (path, tiny_checkpoint()):
        config = plan(model, tokenizer="other")
        assert prepare_tokenizer(config).special_tokens["eos_token"] == "<|im_start|>"
        assert {1, 2} <= set(config.eos_token_ids)
    with pytest.raises(StartError, match="--tokenizer: there is no folder"):
        plan(path, tokenizer="./absent")
    with pytest.raises(StartError, match="has no tokenizer files"):
        plan(path, tokenizer=str(tmp_path))
