"""Tiny checkpoints of the families with recurrent layers, under the published tensor names, and their checks."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from llm_engine.cache.spec import SNAPSHOT_TOKENS
from llm_engine.core.loader import load_model
from llm_engine.parallel.cores import CoreShare
from tests.support import reference
from tests.support.checkpoints import _new_folder, tiny_checkpoint
from tests.support.families import SEQUENCES
from tests.support.local_cluster import LocalCluster, random_prompt
from tests.support.stepping import Tables

_DOCUMENT = random_prompt(SNAPSHOT_TOKENS + 90)
_LINEAR, _FULL = "linear_attention", "full_attention"
_TEXT = {
    "num_hidden_layers": 5,
    "layer_types": [_LINEAR, _FULL, _LINEAR, _FULL, _LINEAR],
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 24,
    "linear_conv_kernel_dim": 4,
}
_DENSE = {"intermediate_size": 96}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
RECURRENT_FAMILIES = {"qwen3_5": _DENSE, "qwen3_5_moe": _EXPERTS, "qwen3_next": _DENSE | _EXPERTS}


@cache
def recurrent_checkpoint(family="qwen3_5", dtype="float32"):
    """Qwen3.5 is published with a vision tower and a head that predicts further tokens; one tensor stands for each."""
    import torch
    from safetensors.torch import load_file, save_file

    text_family = family if family == "qwen3_next" else f"{family}_text"
    folder = _new_folder(family)
    source = tiny_checkpoint(text_family, dtype, **_TEXT, **RECURRENT_FAMILIES[family])
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        # Heads remember for a few tokens, or for hundreds. One that forgot at once would often read nearly nothing,
        # and its norm would magnify rounding until Transformers' own two forms of the rule disagreed.
        if name.endswith("A_log"):
            tensors[name] = tensor.float() + torch.linspace(-7, -2, len(tensor))
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            tensors[name] = tensor - 1
    hidden = tensors["lm_head.weight"].shape[1]
    tensors["mtp.fc.weight"] = torch.ones(hidden, 2 * hidden, dtype=getattr(torch, dtype))
    if family != text_family:
        prefix = "model.language_model."
        tensors = {name.replace(prefix, "model.").replace("model.", prefix): each for name, each in tensors.items()}
        tensors["model.visual.pos_embed.weight"] = torch.ones(4, 8, dtype=getattr(torch, dtype))
        text = json.loads((folder / "config.json").read_text())
        settings = {"model_type": family, "text_config": text, "tie_word_embeddings": False}
        (folder / "config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def scores(reply):
    return [[(token.id, token.logprob) for token in tokens] for tokens in reply.tokens]


def check_tentative_tokens(config, ends, tentative, accepted):
    """Four sequences take back what they do not accept, go on to token 12, and give the logits of a plain run."""
    tokens, tables = [SEQUENCES[2]] * 4, Tables(config, 4, 30)
    with closing(load_model(config, CoreShare(1))) as model:
        expected = model.forward(tables.batch({0: range(12)}, tokens))[-1].copy()
        batch = tables.batch(dict(enumerate(map(range, ends))), tokens)
        model.forward(replace(batch, states=batch.states._replace(tentative=np.array(tentative, np.int32))))
        model.accept(np.array(accepted, np.int32))
        rest = tables.batch({i: range(ends[i] - tentative[i] + accepted[i], 12) for i in range(4)}, tokens)
        for logits in model.forward(rest)[rest.query_starts[1:] - 1]:
            np.testing.assert_allclose(logits, expected, rtol=0, atol=0 if config.backend == "cpu" else 1e-3)


def check_routes_change_no_bit(folder, num_blocks):
    asked = {"max_tokens": 300, "n": 2, "temperature": 1.0, "seed": 3, "logprobs": 0}
    with LocalCluster(folder, device="cpu", num_blocks=num_blocks, decode=2) as cluster:
        cold = cluster.generate(_DOCUMENT, **asked)
        assert (cold.route.disaggregated, cold.route.cached_tokens, cold.route.recomputed_tokens) == (True, 0, 0)

        cluster.forget_on_workers()
        stream = cluster.submit(_DOCUMENT, **asked).wait_for(5)
        cluster.call(cluster.dispatcher.drain(stream.route.decode_worker))
        assert scores(stream.result()) == scores(cold)
        assert (stream.route.cached_tokens, stream.route.recomputed_tokens) == (SNAPSHOT_TOKENS, 0)
        cluster.wait_until_at_rest()


def check_state_passes_between_degrees(folder, backend, degrees):
    options = {"attention_backend": backend, "prefill_tp": degrees[0], "decode_tp": degrees[1]}
    with LocalCluster(folder, device="cpu", num_blocks=200, **options) as cluster:
        cluster.generate(_DOCUMENT, 1)
        reply = cluster.generate(_DOCUMENT, 20, logprobs=0)
    route = reply.route
    assert (route.disaggregated, route.cached_tokens, route.recomputed_tokens) == (True, SNAPSHOT_TOKENS, 0)
    expected = reference.logprobs(folder, _DOCUMENT + reply.token_ids[:-1])[-20:]
    assert [token.logprob for token in reply.tokens[0]] == pytest.approx(expected.max(-1), abs=1e-3)
