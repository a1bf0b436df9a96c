"""Paged attention, for our own decoder and for models that run through Transformers."""
