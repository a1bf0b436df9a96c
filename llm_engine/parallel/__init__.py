"""Divide work among cores, and a model among tensor-parallel ranks."""
