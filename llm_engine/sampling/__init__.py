"""This package turns a row of logits into a token and its logprobs."""
