"""The families with latent attention."""

from llm_engine.families.family import Family

FAMILIES: dict[str, Family] = {}
