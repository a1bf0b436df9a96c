"""The families that our own decoder runs, and how a config of each becomes a `Decoder`."""

from llm_engine.families.family import NotTuned
from llm_engine.families.read import draft_decoder, read_decoder
from llm_engine.families.table import FAMILIES

__all__ = ["FAMILIES", "NotTuned", "draft_decoder", "read_decoder"]
