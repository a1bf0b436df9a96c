"""What the supervisor is told at start."""

from dataclasses import dataclass, field
from pathlib import Path

from llm_engine.spec.config import EngineOptions
from router.front_settings import FrontSettings
from router.settings import DispatchSettings, Role


@dataclass(frozen=True)
class ClusterSettings:
    engine: EngineOptions
    dispatch: DispatchSettings
    front: FrontSettings  # with the ports already chosen
    dashboard_port: int
    pools: dict[Role, int]
    threads: int | None
    stores: tuple[str, ...] = field(repr=False)  # names or URLs, which may hold a password
    store_size_bytes: int | None
    store_password: str | None = field(repr=False)
    start_timeout_s: float
    shutdown_delay_s: float
    shutdown_grace_s: float
    run_folder: Path
    log_folder: Path

    @property
    def ranks(self) -> int:
        """Of all the workers together. Each is a process."""
        return self.pools["prefill"] * self.engine.prefill_tp + self.pools["decode"] * self.engine.decode_tp
