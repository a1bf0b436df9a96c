"""A GGUF file that is cut, damaged, self-contradicting or not supported gets one line that names the cause."""

import struct

import gguf
import numpy as np
import pytest

from llm_engine.checkpoint.files import open_checkpoint
from llm_engine.checkpoint.gguf.describe import describe_files
from llm_engine.layers.parts import Matrix
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gguf_files import write_gguf

HUGE = struct.pack("<Q", 2**62)


@pytest.fixture
def path(tmp_path):
    return write_gguf(tiny_checkpoint(), tmp_path / "model.gguf", "Q8_0")


def refusal(path):
    with pytest.raises(StartError) as caught:
        open_checkpoint("model", path)
    assert "\n" not in str(caught.value)
    assert str(path) in str(caught.value)
    return str(caught.value).replace(str(path), "FILE")


def overwrite(path, start, content):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(content)


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"general.architecture": "mamba\n"}, "the architecture 'mamba"),
        ({"general.type": "adapter"}, "an adapter"),
        ({"general.type": "mmproj", "general.architecture": "clip"}, "holds a vision projector"),
        ({"general.type": "imatrix", "general.architecture": None}, "holds an importance matrix"),
        ({"llama.expert_count": 8, "llama.expert_used_count": 9}, "expert_used_count cannot be 9"),
        ({"llama.expert_count": 8, "llama.expert_used_count": 2}, "no tensor blk.0.ffn_gate_exps.weight"),
        ({"llama.attention.causal": False}, "both directions"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope'"),
        ({"llama.rope.dimension_count": 8}, "rope.dimension_count"),
        ({"llama.block_count": 2**31}, "claims 2,147,483,648 layers"),
        ({"llama.block_count": 3}, "no tensor blk.2.attn_norm.weight"),
        ({"llama.block_count": 1}, "the tensor 'blk.1."),
        ({"llama.block_count": None}, "no setting llama.block_count"),
        ({"llama.block_count": "two"}, "cannot be 'two'"),
        ({"llama.attention.head_count": 0}, "head_count cannot be 0"),
        ({"llama.attention.head_count_kv": 3}, "3 KV heads"),
        ({"llama.attention.key_length": 2**30}, "attn_q.weight has the shape [64, 64]"),
        ({"llama.embedding_length": 2**31}, "token_embd.weight has the shape"),
        ({"llama.rope.freq_base": float("nan")}, "cannot be nan"),
        ({"tokenizer.ggml.eos_token_id": 384}, "eos_token_id is 384"),
        ({"tokenizer.ggml.tokens": ["a"] * 385}, "385 tokens"),
        ({"general.alignment": 3}, "damaged header"),
    ],
)
def test_settings_that_cannot_be_right_are_named(tmp_path, metadata, words):
    assert words in refusal(write_gguf(tiny_checkpoint(), tmp_path / "model.gguf", metadata=metadata))


@pytest.mark.parametrize(
    ("anchor", "distance", "content", "words"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, HUGE, "tensors"),
        (b"GGUF", 12, HUGE, "settings"),
        (b"GGUF", 20, HUGE, "longer than 64 MiB"),
        (b"tokenizer.ggml.tokens", 8, HUGE, "items in one list"),
        (b"tokenizer.ggml.tokens", 16, HUGE, "longer than 64 MiB"),
        (b"tokenizer.ggml.tokens", 4, struct.pack("<I", 9), "list of the unknown type"),
        (b"tokenizer.ggml.token_type", 8, struct.pack("<Q", 2**20), "cut short"),
        (b"blk.0.ffn_up.weight", 0, struct.pack("<I", 2**31), "longer than 64 MiB"),
        (b"blk.0.ffn_up.weight", 4, HUGE, "overlaps"),
        (b"blk.0.ffn_up.weight", 4, struct.pack("<Q", 65), "Q8_0 cannot store"),
        (b"blk.0.ffn_up.weight", 20, struct.pack("<I", gguf.GGMLQuantizationType.Q8_K), "the type Q8_K"),
        (b"blk.0.ffn_up.weight", 20, struct.pack("<I", 999), "the type number 999"),
        (b"blk.0.ffn_up.weight", 24, HUGE, "its header describes"),
    ],
)
def test_no_size_or_count_in_a_header_is_believed(path, anchor, distance, content, words):
    overwrite(path, path.read_bytes().index(anchor) + len(anchor) + distance, content)
    assert words in refusal(path)


def test_a_file_is_refused_wherever_it_is_cut(path):
    whole = path.read_bytes()
    for length in (0, 3, 8, 23, 24, 100, *range(500, 12_000, 611), len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:length])
        assert "cut short" in refusal(path)


def test_other_files_are_told_apart(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in refusal(path)
    path.write_text("<!DOCTYPE html>")
    assert "not a GGUF file" in refusal(path)


def test_a_changed_byte_in_the_header_is_harmless_or_refused_in_one_line(path):
    whole, random, messages = path.read_bytes(), np.random.default_rng(0), []
    tensors_start = whole.index(b"tokenizer.chat_template")
    for place in [*random.integers(0, 700, 150), *random.integers(tensors_start, tensors_start + 1500, 150)]:
        overwrite(path, place, bytes([random.choice([0, 10, 255, whole[place] ^ 1])]))
        try:
            describe_files([path])
        except StartError as error:
            messages.append(str(error))
        overwrite(path, place, whole[place : place + 1])
    assert len(messages) > 100
    assert all(message.isprintable() and len(message) < 500 for message in messages)


def test_a_scale_that_is_no_number_is_refused(path):
    (stored,) = [each for each in gguf.GGUFReader(path).tensors if each.name == "output.weight"]
    overwrite(path, stored.data_offset, np.float16("nan").tobytes())
    with pytest.raises(StartError, match="a scale of lm_head"):
        open_checkpoint("model", path).gguf.matrix(Matrix("lm_head", range(384), range(64)))
