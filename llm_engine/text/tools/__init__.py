"""Tool calling shows a model its tools, holds its calls to a grammar, and takes them out of its answer.

A family's way of writing calls is one `ToolFormat`, which `registry` names. `plan` applies a request's tool choice,
`parser` reads the answer, and `history` rewrites the calls of past turns for the chat template.
"""
