"""The ways in which Liquid's models depart from Llama: most of their mixers are short convolutions."""

from llm_engine.checkpoint.gguf.draft import FULL, KV_HEADS, Draft, Weight
from llm_engine.checkpoint.gguf.llama import read_window
from llm_engine.checkpoint.gguf.metadata import Count


def short_convolutions(draft: Draft) -> None:
    """They are in the layers without KV heads."""
    hidden, size = draft.hidden_size, draft.hparams.get("shortconv.l_cache", Count)
    layers = draft.layers_without(KV_HEADS)
    draft.settings |= {
        "layer_types": ["conv" if index in layers else FULL for index in draft.all_layers],
        "conv_L_cache": size,
        "conv_bias": draft.has("shortconv.conv.bias"),
    }
    weights = [
        Weight("shortconv.in_proj", "conv.in_proj", (3 * hidden, hidden)),
        Weight("shortconv.conv", "conv.conv", (hidden, 1, size)),
        Weight("shortconv.out_proj", "conv.out_proj", (hidden, hidden)),
    ]
    draft.replace("self_attn.", weights, layers)


def names(draft: Draft) -> None:
    """All of them have these names of their own."""
    draft.settings["norm_eps"] = draft.settings.pop("rms_norm_eps")
    draft.rename(mlp="feed_forward", gate_proj="w1", up_proj="w3", down_proj="w2")
    draft.change("attn_norm", name="operator_norm")
    draft.change("ffn_norm", name="ffn_norm")
    stored_name = "token_embd_norm" if "token_embd_norm.weight" in draft.tensors else "output_norm"
    draft.change("output_norm", stored_name=stored_name, name="embedding_norm")


def lfm2(draft: Draft) -> None:
    """The file has the size of the MLP after the adjustment that LFM2's config asks for."""
    if read_window(draft.hparams):
        raise draft.hparams.unsupported("an LFM2 with a sliding window")
    draft.settings["block_auto_adjust_ff_dim"] = False
    draft.rename(q_norm="q_layernorm", k_norm="k_layernorm", o_proj="out_proj")
