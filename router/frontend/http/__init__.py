"""The HTTP frontend serves the OpenAI-compatible API. `operations` lists its routes."""
