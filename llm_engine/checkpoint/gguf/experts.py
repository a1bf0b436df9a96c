"""The ways in which mixtures of experts depart from Llama."""

from collections.abc import Iterable

from llm_engine.checkpoint.gguf import dense
from llm_engine.checkpoint.gguf.draft import Draft, Weight, parameter
from llm_engine.checkpoint.gguf.llama import mlp_weights
from llm_engine.checkpoint.gguf.metadata import Count, Positive, Size
from llm_engine.checkpoint.safetensors.fused_experts import MAX_EXPERTS

_GATING = "expert_gating_func"
_SOFTMAX, _SIGMOID = 1, 2
_SCORE_BIAS = "exp_probs_b.bias"


def count_experts(draft: Draft) -> tuple[int, int]:
    """Return how many experts a layer has, and how many of them a token takes."""
    draft.unfollowed.pop("expert_count", None)
    count = draft.hparams.integer("expert_count", 1, MAX_EXPERTS)
    return count, draft.hparams.integer("expert_used_count", 1, count)


def sparse_layers(draft: Draft) -> range:
    """Return the layers with experts, which follow any dense ones."""
    return range(draft.hparams.get("leading_dense_block_count", Size, 0), len(draft.layers))


def experts(draft: Draft, layers: range | None = None, default_size: int | None = None) -> None:
    """Experts replace the MLPs, under the names that Qwen uses. Older files give only the size of a dense MLP."""
    count, top_k = count_experts(draft)
    hidden = draft.hidden_size
    size = draft.hparams.get("expert_feed_forward_length", Count, default_size or draft.settings["intermediate_size"])
    draft.settings |= {
        "num_experts": count,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": size,
        "norm_topk_prob": True,
    }
    router = Weight("ffn_gate_inp", "mlp.gate", (count, hidden))
    draft.replace("mlp.", [*mlp_weights("mlp.experts.{}", hidden, size, "_exps", count), router], layers)


def qwen_experts(draft: Draft) -> None:
    """Qwen's mixtures may have a shared expert, with a gate."""
    hidden, dense_size = draft.hidden_size, draft.settings["intermediate_size"]
    _, top_k = count_experts(draft)
    experts(draft, default_size=dense_size // top_k)
    if draft.has("ffn_up_shexp.weight"):
        size = draft.hparams.get("expert_shared_feed_forward_length", Count, dense_size)
        draft.settings["shared_expert_intermediate_size"] = size
        draft.add(mlp_weights("mlp.shared_expert", hidden, size, "_shexp"))
        draft.add([Weight("ffn_gate_inp_shexp", "mlp.shared_expert_gate", (1, hidden))])


def not_renormalized(draft: Draft) -> None:
    """No file states this, and llama.cpp goes by the architecture too."""
    draft.settings["norm_topk_prob"] = False


def mixtral(draft: Draft) -> None:
    """A Llama with experts is a Mixtral."""
    if draft.hparams.get("expert_count", int, 0):
        experts(draft)
        draft.settings["model_type"] = "mixtral"


def gpt_oss(draft: Draft) -> None:
    draft.settings["sliding_window"] = draft.hparams.get("attention.sliding_window", Count)
    draft.rope.setdefault("truncate", False)
    draft.change("ffn_gate_inp", name="mlp.router")
    draft.add([parameter("attn_sinks.weight", "self_attn.sinks", draft.settings["num_attention_heads"])])


def uses_sigmoid(draft: Draft) -> bool:
    """Tell whether the experts' scores are sigmoids, or a softmax. Where no file says so, a bias shows the former."""
    function = draft.hparams.get(_GATING, int, 0)
    if function not in (0, _SOFTMAX, _SIGMOID):
        raise draft.hparams.unsupported(f"the {_GATING} {function}")
    return function == _SIGMOID if function else draft.has(_SCORE_BIAS)


def score_bias(draft: Draft, name: str, layers: Iterable[int]) -> None:
    """The experts are chosen by their sigmoid scores plus a bias, which Transformers calls `name`."""
    if draft.hparams.has(_GATING) and not uses_sigmoid(draft):
        raise draft.hparams.unsupported("experts with softmax scores in an architecture with sigmoids")
    draft.add([parameter(_SCORE_BIAS, name, count_experts(draft)[0])], layers)


def grouped_routing(draft: Draft) -> None:
    """Read the routing of DeepSeek and those that follow it. As in llama.cpp, a file that states no groups has one."""
    hparams = draft.hparams
    count, top_k = count_experts(draft)
    groups = hparams.integer("expert_group_count", 0, count, default=0) or 1
    draft.settings |= {
        "n_routed_experts": count,
        "num_experts_per_tok": top_k,
        "n_group": groups,
        "topk_group": hparams.integer("expert_group_used_count", 1, groups) if groups > 1 else 1,
        "norm_topk_prob": hparams.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": routing_scale(draft),
    }


def routing_scale(draft: Draft) -> float:
    """Return the factor of the experts' weights. To llama.cpp, 0 stands for none."""
    is_stated = draft.hparams.get("expert_weights_scale", float, 0.0) != 0
    return draft.hparams.get("expert_weights_scale", Positive) if is_stated else 1.0


def deepseek_experts(draft: Draft) -> None:
    """After some dense layers come mixtures with DeepSeek's routing, and shared experts that are one MLP."""
    layers = sparse_layers(draft)
    draft.settings["first_k_dense_replace"] = layers.start
    if not layers:
        draft.unfollowed.pop("expert_count", None)
        return
    experts(draft, layers)
    grouped_routing(draft)
    del draft.settings["num_experts"]
    shared = draft.settings["n_shared_experts"] = draft.hparams.integer("expert_shared_count", 0, MAX_EXPERTS)
    if size := shared * draft.settings["moe_intermediate_size"]:
        draft.add(mlp_weights("mlp.shared_experts", draft.hidden_size, size, "_shexp"), layers)


def glm(draft: Draft) -> None:
    """Only some sizes of GLM-4.5 norm their query and key heads."""
    draft.settings["use_qk_norm"] = draft.has("attn_q_norm.weight")
    if draft.settings["use_qk_norm"]:
        dense.head_norms(draft)
    deepseek_experts(draft)
    if layers := sparse_layers(draft):
        score_bias(draft, "mlp.gate.e_score_correction_bias", layers)


def minimax(draft: Draft) -> None:
    experts(draft)
    draft.settings["intermediate_size"] = draft.settings["moe_intermediate_size"]
    score_bias(draft, "mlp.e_score_correction_bias", draft.all_layers)
