"""Tokenizers and chat templates in the manner of the supported families, for tests that need no weights."""

import json
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from llm_engine.config import EngineOptions
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.sampling import Token
from llm_engine.text.request import Request
from llm_engine.text.result import CompletionOutput
from tests.support.checkpoints import SMOLLM2

# ChatML with tools and, unless `enable_thinking` is false, reasoning.
HERMES_TEMPLATE = """\
{% if tools %}<|im_start|>system
You may call these tools, each as <tool_call>{"name": NAME, "arguments": OBJECT}</tool_call>:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif open_thinking %}<think>
{% endif %}
{% endif %}
"""  # noqa: E501

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 20}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time"}}


@cache
def smollm2_config():
    return plan_engine(EngineOptions(SMOLLM2, num_blocks=1024))


def sentencepiece_config(folder, chat_template=None, markers=(), plain_markers=()):
    """A Llama 2 kind of tokenizer: it adds a BOS and a first space, and spells what it lacks in bytes."""
    from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

    letters = "\N{LOWER ONE EIGHTH BLOCK}abcdefghijklmnopqrstuvwxyz\N{LATIN SMALL LETTER E WITH ACUTE}"
    merges = [(letters[0], letter) for letter in letters[1:]]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: place for place, token in enumerate(tokens)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(letters[0]), normalizers.Replace(" ", letters[0])])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(letters[0], " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens([*tokens[:3], *markers])
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in plain_markers])
    folder = Path(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": chat_template}))
    # As in many checkpoints, the model has more rows than the tokenizer has tokens.
    return replace(smollm2_config(), folder=str(folder), vocab_size=tokenizer.get_vocab_size() + 9, eos_token_ids=(2,))


def read_tokens(text, request, token_ids):
    """The choice and the deltas that `request` gives if the model writes `token_ids`, up to their end or a stop."""
    prepared = text.prepare(request) if isinstance(request, Request) else request
    detokenizer, choice, deltas = text.detokenizer(prepared, 0), CompletionOutput(0), []
    for count, token_id in enumerate(token_ids, 1):
        finish_reason = prepared.engine_request.sampling.finish_reason(token_id, count)
        deltas.append(
            detokenizer.decode(Token(token_id), finish_reason or ("length" if count == len(token_ids) else None))
        )
        choice.add(deltas[-1])
        if choice.finish_reason:
            break
    return choice, deltas


def spelled_tokens(text, output, markers):
    """Tokens for a `sentencepiece_config`: the markers that it has, and bytes, so that no space comes first."""
    pieces = re.split("(" + "|".join(map(re.escape, markers)) + ")", output)
    ids = [text.tokenizer.token_id(piece) if piece in markers else None for piece in pieces]
    return [
        each
        for piece, one in zip(pieces, ids, strict=True)
        for each in ([one] if one else [3 + byte for byte in piece.encode()])
    ]


def allowed_ids(matcher, token_ids):
    """The tokens that a grammar's first sample may take after these new ones."""
    return (
        np.unpackbits(np.frombuffer(matcher.next_mask(0, token_ids), np.uint8), bitorder="little").nonzero()[0].tolist()
    )
