"""The ways in which mixtures of experts depart from Llama."""

from llm_engine.checkpoint.gguf.draft import Draft, Weight, parameter
from llm_engine.checkpoint.gguf.llama import mlp_weights
from llm_engine.checkpoint.gguf.metadata import Count
from llm_engine.checkpoint.safetensors.fused_experts import MAX_EXPERTS


def count_experts(draft: Draft) -> tuple[int, int]:
    """Return how many experts a layer has, and how many of them a token takes."""
    draft.unfollowed.pop("expert_count", None)
    count = draft.hparams.integer("expert_count", 1, MAX_EXPERTS)
    return count, draft.hparams.integer("expert_used_count", 1, count)


def sparse_layers(draft: Draft) -> range:
    """Return the layers with experts, which follow any dense ones."""
    layers = len(draft.layers)
    return range(draft.hparams.integer("leading_dense_block_count", 0, default=0), layers)


def experts(draft: Draft, default_size: int | None = None) -> None:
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
    draft.replace("mlp.", [*mlp_weights("mlp.experts.{}", hidden, size, "_exps", count), router], sparse_layers(draft))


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
