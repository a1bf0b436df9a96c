"""Compute paged attention for the models that run on torch, with one backend in each file."""
