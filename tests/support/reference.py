"""The independent answer: Transformers with eager attention."""

from functools import lru_cache

import numpy as np

_PIECE_TOKENS = 256


def greedy(folder_or_id, token_ids, n) -> list[int]:
    """The `n` likeliest next tokens in turn, in float32. An end token does not stop it."""
    import torch

    model, output = _model(str(folder_or_id), "float32"), []
    inputs, cache = list(token_ids), None
    with torch.inference_mode():
        for _ in range(n):
            result = model(torch.tensor([inputs]), cache=cache, use_cache=True, logits_to_keep=1)
            inputs, cache = [int(result.logits[0, -1].argmax())], result.cache
            output += inputs
    return output


def logprobs(folder_or_id, token_ids, dtype="float32") -> np.ndarray:
    """[len(token_ids), vocab]: row i is the distribution of the token after `token_ids[i]`."""
    import torch

    with torch.inference_mode():
        logits = _model(str(folder_or_id), dtype)(torch.tensor([list(token_ids)]), use_cache=False).logits[0]
        return logits.float().log_softmax(-1).numpy()


def last_logprobs(folder_or_id, token_ids, n) -> np.ndarray:
    """The last `n` rows of `logprobs`. A long sequence goes in pieces, which halves the work of eager attention."""
    import torch

    model, cache = _model(str(folder_or_id), "float32"), None
    earlier, last = list(token_ids[:-n]), list(token_ids[-n:])
    pieces = [earlier[start : start + _PIECE_TOKENS] for start in range(0, len(earlier), _PIECE_TOKENS)]
    with torch.inference_mode():
        for piece in (*pieces, last):
            result = model(torch.tensor([piece]), cache=cache, use_cache=True, logits_to_keep=n)
            cache = result.cache
        return result.logits[0].log_softmax(-1).numpy()


@lru_cache(maxsize=3)
def _model(folder_or_id, dtype):
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    from llm_engine.checkpoint.source.find import fetch_checkpoint

    disable_progress_bar()
    folder = fetch_checkpoint(folder_or_id, None, lambda message: None)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()
