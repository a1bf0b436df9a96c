"""What each worker, or each rank of one, asks of Ray."""

from collections.abc import Mapping

from llm_engine.spec.errors import StartError

# Workers on one host share its cores among themselves, by who is busy. So Ray need not ration them,
# and a host can run more workers than it has cores.
CPUS_PER_WORKER = 0.01


def worker_resources(device: str) -> dict[str, float]:
    return {"CPU": CPUS_PER_WORKER, "GPU": 1 if device == "cuda" else 0}


def check_room(ranks: int, device: str, free: Mapping[str, float]) -> None:
    """Refuses workers that Ray would keep waiting for ever."""
    for resource, each in worker_resources(device).items():
        needed, have = round(ranks * each, 4), free.get(resource, 0)
        if needed > have:
            raise StartError(
                f"{ranks} worker processes need {needed:g} {resource}s and Ray has {have:g} free; "
                "lower --prefill, --decode or --tp"
            )
