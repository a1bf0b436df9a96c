"""Join the plans that each host has made for itself into one cluster, however the hosts differ.

KV has the same form on every processor, so any worker can go on from any other's. Its last bits differ, though.
"""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import replace
from hashlib import sha256

from llm_engine.backends.cpu.host import quantized_variants
from llm_engine.config import EngineConfig
from llm_engine.spec.errors import StartError

_MODEL_FIELDS = ("weights_id", "decoder", "layout", "vocab_size", "weight_formats", "quantizer_version")


def instruction_set_of(config: EngineConfig) -> str | None:
    """Name the instructions of a config's CPU kernels, if it has any."""
    return next((each.name for each in quantized_variants() if each.arithmetic == config.arithmetic), None)


def common_instruction_set(hosts: Collection[Collection[str]]) -> str | None:
    """Name the fastest instruction set that each of these hosts lists."""
    return next((each.name for each in quantized_variants() if all(each.name in host for host in hosts)), None)


def differences(plans: Mapping[str, EngineConfig]) -> list[str]:
    """Say which host computes how, or return nothing if all give the same bits. The keys name the hosts."""
    if len({plan.fingerprint for plan in plans.values()}) == 1:
        return []
    places: dict[str, list[str]] = {}
    for place, plan in plans.items():
        places.setdefault(plan.arithmetic, []).append(place)
    return [f"{arithmetic} on {', '.join(names)}" for arithmetic, names in places.items()]


def cluster_config(plans: Mapping[str, EngineConfig], alike: bool) -> EngineConfig:
    """Return the config of the router, whose limits every one of these hosts can keep.

    Unless the hosts are `alike`, a chunk's bits depend on where it was computed. No later cluster can know that, so
    the fingerprint is then new for each start.
    """
    first = next(iter(plans.values()))
    for place, plan in plans.items():
        check_same_model(place, plan, first)
    notes = {note: [place for place in plans if note in plans[place].notes] for p in plans.values() for note in p.notes}
    return replace(
        first,
        fingerprint=first.fingerprint if alike else sha256(secrets.token_bytes(32)).hexdigest(),
        max_model_len=min(plan.max_model_len for plan in plans.values()),
        token_budget=min(plan.token_budget for plan in plans.values()),
        max_num_seqs=min(plan.max_num_seqs for plan in plans.values()),
        num_blocks=min(plan.num_blocks for plan in plans.values()),
        notes=tuple(note if len(at) == len(plans) else f"On {', '.join(at)}: {note}" for note, at in notes.items()),
    )


def worker_config(place: str, plan: EngineConfig, cluster: EngineConfig, alike: bool) -> EngineConfig:
    """Fit a host's own plan into the cluster. Raise StartError if it would store other bits under the same keys."""
    check_same_model(place, plan, cluster)
    if alike and plan.fingerprint != cluster.fingerprint:
        both = instruction_set_of(plan) and instruction_set_of(cluster)
        remedy = ", or with an --instruction-set that all hosts have" if both else ""
        raise StartError(
            f"{place} would compute with {plan.arithmetic} in a cluster that began with {cluster.arithmetic} alone; "
            f"start the cluster again with that host in Ray{remedy}"
        )
    return replace(
        plan,
        fingerprint=cluster.fingerprint,
        own_fingerprint=plan.fingerprint,
        max_model_len=cluster.max_model_len,
        prefill_tp=cluster.prefill_tp,
        decode_tp=cluster.decode_tp,
        adapters=cluster.adapters,
    )


def check_same_model(place: str, plan: EngineConfig, other: EngineConfig) -> None:
    """Raise StartError unless two hosts have read the same model."""
    if plan.weights_id != other.weights_id:
        raise StartError(f"{plan.folder} on {place} holds other weights than the other hosts have; copy the same files")
    if fields := [name for name in _MODEL_FIELDS if getattr(plan, name) != getattr(other, name)]:
        raise StartError(
            f"{place} reads {plan.model} otherwise than the other hosts, in its {fields[0]}; give every host the same "
            "config.json, and the same versions of clusterctl and Transformers"
        )
