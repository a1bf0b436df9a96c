"""Work out what each worker, or each rank of one, asks of Ray and of its host."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

from cluster.process.ports import is_loopback
from kv_store.spec import StoreSpec
from llm_engine.spec.errors import StartError

# Workers on one host share its cores among themselves, by who is busy. So Ray need not ration them,
# and a host can run more workers than it has cores.
CPUS_PER_WORKER = 0.01


class NoRoomError(StartError):
    """The workers do not fit now, but would if other models gave up theirs."""


class Shortage(NamedTuple):
    """Why new workers do not fit, and what would help without a restart."""

    problem: str
    remedy: str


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


def ray_shortage(shares: Iterable[tuple[str, float, float]], resources: Mapping[str, float]) -> Shortage | None:
    """Say why Ray would keep some of these workers waiting for ever. Each has its model, its CPUs and its GPUs."""
    cpus, gpus = 0.0, defaultdict[str, float](float)
    for model, worker_cpus, worker_gpus in shares:
        cpus += worker_cpus
        gpus[model] += worker_gpus
    # A model's pools fill the memory of its GPUs, so no other can use what is left of one.
    needs = {"CPU": round(cpus, 4), "GPU": sum(math.ceil(round(each, 4)) for each in gpus.values())}
    for resource, needed in needs.items():
        if needed > (have := resources.get(resource, 0)):
            problem = f"the workers would need {needed:g} {resource}s together, and Ray has {have:g}"
            return Shortage(problem, "lower --prefill, --decode or --tp")
    return None


def bound_stores(stores: Sequence[StoreSpec]) -> tuple[int, ...]:
    """Return the indexes of the stores that only the host of `up` can reach: a folder, a Unix socket or loopback."""
    return tuple(index for index, spec in enumerate(stores) if _is_bound(urlsplit(spec.url).hostname))


def _is_bound(host: str | None) -> bool:
    try:
        return not host or host in ("0.0.0.0", "::") or is_loopback(host)
    except StartError:
        return False  # a name that does not resolve just now is not this host's
