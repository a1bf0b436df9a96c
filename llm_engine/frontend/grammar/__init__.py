"""Structured output is enforced by a grammar, which gives the mask of the tokens that may come next.

`build`, `schema` and `lark` write the grammar, `checker` tries it in the router, and `matcher` computes its masks,
which `bounds` narrows. In a cluster that work runs in the processes of `server`, so that it never holds the GIL of a
router or a worker.
"""
