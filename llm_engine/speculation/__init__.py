"""Speculative decoding guesses the next tokens of a sequence, so that one step can verify several of them."""
