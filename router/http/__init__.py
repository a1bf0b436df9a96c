"""The HTTP front serves the OpenAI-compatible API. `operations` lists its routes."""
