"""Work out what each worker, or each rank of one, asks of Ray and of its host."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from cluster.process.ports import is_loopback
from kv_store.spec import StoreSpec
from llm_engine.config import EngineConfig
from llm_engine.planning.host_memory import GPU_PROCESS_BYTES
from llm_engine.planning.sizing import CPU_PROCESS_BYTES
from llm_engine.spec.errors import StartError

# Workers on one host share its cores among themselves, by who is busy. So Ray need not ration them,
# and a host can run more workers than it has cores.
CPUS_PER_WORKER = 0.01


class NoRoomError(StartError):
    """The workers do not fit now, but would if other models gave up theirs."""


@dataclass(frozen=True)
class PlacementRule:
    """Where the workers of one role may run."""

    resources: dict[str, float]  # of Ray, for each rank, over those of `worker_resources`
    labels: dict[str, str]  # a selector of Ray's nodes
    timeout_s: float

    @classmethod
    def parse(cls, role: str, resources: Sequence[str], labels: Sequence[str], timeout_s: float) -> "PlacementRule":
        """Read the values of the role's resource and label flags, or raise StartError."""
        amounts = {}
        for name, text in _pairs(resources, f"--{role}-resource", "NAME=AMOUNT").items():
            try:
                amounts[name] = float(text)
            except ValueError:
                amounts[name] = math.nan
            if not CPUS_PER_WORKER <= amounts[name] < math.inf or name == "GPU":
                remedy = (
                    "--device cuda shares out the GPUs by itself" if name == "GPU" else "give an amount of 0.01 or more"
                )
                raise StartError(f"--{role}-resource {name} cannot be {text!r}; {remedy}")
        return cls(amounts, _pairs(labels, f"--{role}-label", "KEY=VALUE"), timeout_s)


def _pairs(texts: Sequence[str], flag: str, form: str) -> dict[str, str]:
    pairs = {}
    for text in texts:
        key, _, value = (part.strip() for part in text.partition("="))
        if not (key and value):
            raise StartError(f"{flag} cannot be {text!r}; write {form}")
        if key in pairs:
            raise StartError(f"{flag} names {key} twice; keep one")
        pairs[key] = value
    return pairs


def worker_resources(device: str, ranks_per_gpu: int = 1) -> dict[str, float]:
    """Return the Ray resources that one rank takes by default."""
    share = 10_000 // ranks_per_gpu / 10_000  # Ray counts in ten-thousandths, and the shares must fit into one GPU.
    return {"CPU": CPUS_PER_WORKER, "GPU": share if device == "cuda" else 0}


def check_room(ranks: int, device: str, free: Mapping[str, float], ranks_per_gpu: int = 1) -> None:
    """Refuse workers that Ray would keep waiting for ever."""
    for resource, each in worker_resources(device, ranks_per_gpu).items():
        needed, have = round(ranks * each, 4), free.get(resource, 0)
        if needed > have:
            raise StartError(
                f"{ranks} worker processes need {needed:g} {resource}s and Ray has {have:g} free; "
                "lower --prefill, --decode or --tp"
            )


def rank_bytes(config: EngineConfig, degree: int) -> int:
    """Return the memory that one more rank takes of its host, once its KV cache is full."""
    if config.device == "cuda":
        return GPU_PROCESS_BYTES
    size_bytes = CPU_PROCESS_BYTES + config.num_blocks * config.layout.split(degree).block_bytes
    if config.draft:
        size_bytes += config.draft.num_blocks * config.draft.layout.block_bytes // degree  # rank 0 alone has this pool
    if config.path == "tuned":
        return size_bytes  # the ranks of a host map the same weights
    return size_bytes + config.weight_bytes // degree


def check_memory(host: str, needed_bytes: int, free_bytes: int, within: str = "") -> None:
    if needed_bytes > free_bytes:
        raise StartError(
            f"the new workers need {needed_bytes / 2**20:,.0f} MiB of memory, and {host} has "
            f"{max(0, free_bytes) / 2**20:,.0f} MiB to spare{within}; ask for fewer, or start with a lower --num-blocks"
        )


def bound_stores(stores: Sequence[StoreSpec]) -> tuple[int, ...]:
    """Return the indexes of the stores that only the host of `up` can reach: a folder, a Unix socket or loopback."""
    return tuple(index for index, spec in enumerate(stores) if _is_bound(urlsplit(spec.url).hostname))


def _is_bound(host: str | None) -> bool:
    try:
        return not host or host in ("0.0.0.0", "::") or is_loopback(host)
    except StartError:
        return False  # a name that does not resolve just now is not this host's
