"""The families with Mamba-2 layers, and the Granites that have just their experts."""

from llm_engine.families import dense, experts, granite, mamba2, nemotron_h
from llm_engine.families.family import Family

_GRANITE_MOE = Family((dense.granite, experts.granite))

FAMILIES = {
    "granitemoe": _GRANITE_MOE,
    "granitemoeshared": Family((*_GRANITE_MOE.departures, granite.shared_mlp)),
    "granitemoehybrid": Family(
        (*_GRANITE_MOE.departures, granite.shared_mlp, granite.mamba_layers), layer_types=mamba2.LAYER_TYPES
    ),
    "nemotron_h": Family(
        (nemotron_h.one_operation_per_layer, nemotron_h.feed_forwards),
        unless=("moe_latent_size",),
        layer_types=nemotron_h.LAYER_TYPES,
        eps_setting="layer_norm_epsilon",
    ),
}
