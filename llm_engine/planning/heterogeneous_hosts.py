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
from llm_engine.spec.images import Vision

_MODEL_FIELDS = ("weights_id", "decoder", "layout", "vocab_size", "weight_formats", "quantizer_version")
_MIXED = "mixed"  # the arithmetic of a vision tower whose bits depend on the host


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
    vision, vision_notes = _cluster_vision([plan.vision for plan in plans.values()], alike)
    notes |= {note: list(plans) for note in vision_notes}
    return replace(
        first,
        vision=vision,
        max_images=first.max_images if vision else 0,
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
        vision=_worker_vision(place, plan.vision, cluster.vision),
        max_images=cluster.max_images,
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


def _cluster_vision(visions: list[Vision | None], alike: bool) -> tuple[Vision | None, list[str]]:
    """Return how the cluster takes images, and notes. The tower's libraries heed no `--instruction-set`."""
    first = next(filter(None, visions), None)
    if first is None:
        return None, []
    if not all(_has_tower_of(each, first) for each in visions):
        return None, ["The cluster serves no images, since not every host can run the same vision tower."]
    if alike and len({each.arithmetic for each in filter(None, visions)}) == 1:
        return first, []
    note = "The hosts differ, so the last bits of an image's embeddings depend on where it is encoded."
    return replace(first, fingerprint=secrets.token_hex(), arithmetic=_MIXED), [note]


def _worker_vision(place: str, own: Vision | None, cluster: Vision | None) -> Vision | None:
    """Return the cluster's way with images, which the router counts on, with this host's own files and arithmetic."""
    if cluster is None:
        return None
    remedy = "start the cluster again with that host in Ray, or with --max-images 0"
    if not (own and _has_tower_of(own, cluster)):
        raise StartError(f"{place} lacks the files or the memory for the cluster's vision tower; {remedy}")
    if cluster.arithmetic not in (own.arithmetic, _MIXED):
        raise StartError(f"{place} would encode images to other bits than the cluster's first hosts; {remedy}")
    settings = cluster.settings | {"projector": own.settings.get("projector")}
    return replace(cluster, tower_dtype=own.tower_dtype, arithmetic=own.arithmetic, settings=settings)


def _has_tower_of(own: Vision | None, other: Vision) -> bool:
    return own is not None and own.settings["tower_id"] == other.settings["tower_id"]
