"""From a row of logits to a token and its logprobs, on the host or on a GPU."""
