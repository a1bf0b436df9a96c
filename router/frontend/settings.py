"""The settings of the HTTP and gRPC servers."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class FrontendSettings:
    """Where the frontends listen, and who may call them."""

    host: str = "127.0.0.1"
    http_port: int = 8000  # 0 picks a free port
    grpc_port: int = 50051
    metrics_port: int | None = None  # None: no port serves /metrics without a key
    api_keys: tuple[str, ...] = field(default=(), repr=False)  # with no file either, inference needs no key
    admin_keys: tuple[str, ...] = field(default=(), repr=False)  # with no file either, every admin call is refused
    api_key_file: str | None = None  # paths of files with more keys, which may change while the cluster serves
    admin_key_file: str | None = None
    tls_cert: str | None = None  # paths of PEM files
    tls_key: str | None = None
    allowed_origins: tuple[str, ...] = ()  # none: no web page may call the HTTP frontend
    allowed_hosts: tuple[str, ...] = ()  # more `Host` names that a keyless loopback cluster answers to
    allowed_media_domains: tuple[str, ...] = ()  # the hosts that images may be fetched from
    share_cache: bool = False  # whether all tenants share one prefix cache
    responses_file: str | None = None  # without one, each frontend keeps its stored responses in memory
    trace_exporters: tuple[str, ...] = ()  # classes, as MODULE:NAME; with none, nothing is traced
    processes: int = 1  # If there are several, they share the ports.


def default_processes(cores: int) -> int:
    """Return how many frontends a host gets. One carries far more tokens than its own cores can make."""
    return min(max(1, cores // 8), 8)
