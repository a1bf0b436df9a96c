"""The families with Mamba-2 layers."""

from llm_engine.families.family import Family

FAMILIES: dict[str, Family] = {}
