"""The dense feed-forward network."""
