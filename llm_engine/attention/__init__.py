"""Attention over the paged KV pool, one backend per file."""
