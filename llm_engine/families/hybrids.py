"""The families with Mamba-2 layers, and the Granite whose experts they have."""

from llm_engine.families import dense, granite
from llm_engine.families.family import Family

FAMILIES: dict[str, Family] = {
    "granitemoehybrid": Family((dense.granite, granite.shared_mlp), unless=("num_local_experts",)),
}
