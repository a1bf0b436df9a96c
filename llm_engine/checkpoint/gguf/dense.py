"""The ways in which dense architectures depart from Llama."""

from llm_engine.checkpoint.gguf.draft import FULL, SLIDING, Draft, Weight, parameter
from llm_engine.checkpoint.gguf.llama import (
    ATTENTION_FACTOR,
    ROTARY_DIM,
    YARN_MULTIPLIER,
    layer_types,
    read_window,
    unscaled_rope,
)
from llm_engine.checkpoint.gguf.metadata import Count, Positive
from llm_engine.checkpoint.gguf.model import LONG_ROPE_DIVISORS, ROPE_DIVISORS


def interleaved_rotation(draft: Draft) -> None:
    """Neighbouring rows of the queries and keys rotate together."""
    draft.change("attn_q", interleaved=True)
    draft.change("attn_k", interleaved=True)


def partial_rotation(draft: Draft) -> None:
    """Only the first channels of each head are rotated."""
    head_dim = draft.settings["head_dim"]
    draft.unfollowed.pop(ROTARY_DIM, None)
    rotary_dim = draft.hparams.integer(ROTARY_DIM, 2, min(head_dim, 2**16), default=head_dim)
    draft.rope["partial_rotary_factor"] = rotary_dim / head_dim


def rotation_by_layer_type(draft: Draft) -> None:
    """The window layers have a rotation of their own, which is not scaled."""
    draft.settings["rope_parameters"] = {FULL: draft.rope, SLIDING: unscaled_rope(draft.hparams, "rope.freq_base_swa")}


def head_norms(draft: Draft) -> None:
    draft.add([Weight(f"attn_{n}_norm", f"self_attn.{n}_norm", (draft.settings["head_dim"],)) for n in "qk"])


def norms_across_heads(draft: Draft) -> None:
    settings = draft.settings
    heads = {"q": settings["num_attention_heads"], "k": settings["num_key_value_heads"]}
    draft.add([Weight(f"attn_{n}_norm", f"self_attn.{n}_norm", (heads[n] * settings["head_dim"],)) for n in "qk"])


def post_attention_norm(draft: Draft) -> None:
    """The file names the norm before the MLP as Transformers does."""
    draft.change("ffn_norm", stored_name="post_attention_norm")


def post_norms(draft: Draft) -> None:
    """There are norms after the operations too."""
    draft.change("ffn_norm", name="pre_feedforward_layernorm")
    names = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
    draft.add([Weight(stored_name, name, (draft.hidden_size,)) for stored_name, name in names.items()])


def mistral(draft: Draft) -> None:
    """A Llama with a window is a Mistral."""
    if window := read_window(draft.hparams):
        draft.settings |= {"model_type": "mistral", "sliding_window": window}


def ministral3(draft: Draft) -> None:
    if multiplier := draft.follow(YARN_MULTIPLIER, float, 0.0):
        draft.rope.update(mscale=1.0, mscale_all_dim=multiplier)
    if beta := draft.hparams.get("attention.temperature_scale", float, 0.0):
        original = draft.hparams.get("rope.scaling.original_context_length", Count)
        draft.rope.update(llama_4_scaling_beta=beta, original_max_position_embeddings=original)
    draft.settings["sliding_window"] = read_window(draft.hparams) or None


def olmo2(draft: Draft) -> None:
    """OLMo 2 has post-norms only. With a window it is an OLMo 3, whose window layers take no rotary scaling."""
    draft.replace("input_layernorm", [])
    draft.replace("pre_feedforward_layernorm", [])
    if window := read_window(draft.hparams):
        pattern = [(layer + 1) % 4 != 0 for layer in draft.all_layers]
        draft.settings |= {
            "model_type": "olmo3",
            "sliding_window": window,
            "layer_types": layer_types(draft.for_each_layer("attention.sliding_window_pattern", bool, pattern)),
            "rope_parameters": {FULL: draft.rope, SLIDING: unscaled_rope(draft.hparams, "rope.freq_base")},
        }


def phi3(draft: Draft) -> None:
    """Phi-3 stacks its projections."""
    settings, hidden = draft.settings, draft.hidden_size
    settings["sliding_window"] = read_window(draft.hparams) or None
    heads = settings["num_attention_heads"] + 2 * settings["num_key_value_heads"]
    for module in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj"):
        draft.replace(module, [])
    draft.add([Weight("attn_qkv", "self_attn.qkv_proj", (heads * settings["head_dim"], hidden))])
    draft.change("ffn_up", name="mlp.gate_up_proj", shape=(2 * settings["intermediate_size"], hidden))


def long_rope(draft: Draft) -> None:
    """LongRoPE's factors are tensors that divide the frequencies, so the config gets factors of one."""
    attention_factor = draft.follow(ATTENTION_FACTOR, Positive, 1.0)
    if "rope_factors_long.weight" not in draft.tensors:
        return
    original = draft.hparams.get("rope.scaling.original_context_length", Count)
    draft.settings["original_max_position_embeddings"] = original
    draft.rope.update(rope_type="longrope", attention_factor=attention_factor)
    frequencies = draft.hparams.integer(ROTARY_DIM, 2, 2**16, default=min(draft.settings["head_dim"], 2**16)) // 2
    for length, name in (("short", ROPE_DIVISORS), ("long", LONG_ROPE_DIVISORS)):
        draft.outer.append(parameter(f"rope_factors_{length}.weight", name, frequencies))
        draft.rope[f"{length}_factor"] = [1.0] * frequencies
