"""The ways in which Liquid's models depart from Llama: most of their mixers are short convolutions."""

from llm_engine.checkpoint.gguf import experts
from llm_engine.checkpoint.gguf.draft import FULL, KV_HEADS, SLIDING, Draft, Weight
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


def mixtures(draft: Draft) -> None:
    """After some dense layers come mixtures of experts whose scores are sigmoids."""
    layers = experts.sparse_layers(draft)
    experts.experts(draft, layers)
    draft.settings |= {"num_dense_layers": layers.start, "routed_scaling_factor": experts.routing_scale(draft)}
    experts.score_bias(draft, "mlp.expert_bias", layers)


def lfm3(draft: Draft) -> None:
    """LFM3 has windows, and may gate each of its heads and norm each operation's result."""
    settings, hidden = draft.settings, draft.hidden_size
    is_sliding = draft.for_each_layer("attention.sliding_window_pattern", bool)
    attention_layers = [index for index, kind in enumerate(settings["layer_types"]) if kind == FULL]
    for index in attention_layers:
        settings["layer_types"][index] = SLIDING if is_sliding[index] else FULL
    settings["sliding_window"] = draft.hparams.get("attention.sliding_window", Count)
    settings["use_attention_gate"] = draft.has("attn_gate.weight")
    settings["use_sandwich_norm"] = draft.has("post_ffw_norm.weight")
    if settings["use_attention_gate"]:
        gate = Weight("attn_gate", "self_attn.g_proj", (settings["num_attention_heads"], hidden))
        draft.add([gate], attention_layers)
    if settings["use_sandwich_norm"]:
        draft.add([Weight("post_attention_norm", "post_operator_norm", (hidden,))])
        draft.add([Weight("post_ffw_norm", "post_ffn_norm", (hidden,))])
