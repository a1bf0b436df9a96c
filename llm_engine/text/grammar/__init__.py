"""Structured output is enforced by a grammar, which gives the mask of the tokens that may come next.

`build`, `schema` and `lark` write the grammar, `checker` tries it in the router, and `matcher` computes its masks,
from a `cursor` for each sample, and `bounds` narrows them. What a grammar cannot enforce, `validation` checks in the
finished answer. In a cluster that work runs in the processes of `server`, so that it never holds the GIL of a router
or a worker.
"""
