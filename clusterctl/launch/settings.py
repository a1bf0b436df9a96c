"""Turn checked options into the supervisor's settings, and read the files that they name."""

import difflib
import os
from pathlib import Path

import msgspec

from cluster.process.ports import PortClaims, is_loopback
from cluster.runtime.placement import PlacementRule
from cluster.settings import ClusterSettings, ModelSettings
from clusterctl.launch.options import UpOptions
from clusterctl.launch.spec import LaunchSpec
from clusterctl.launch.state import StateFolder
from clusterctl.launch.tracing import trace_exporters
from llm_engine.config import EngineOptions
from llm_engine.parallel.cores import usable_cores
from llm_engine.spec.errors import StartError
from llm_engine.spec.sizes import parse_size
from llm_engine.text.template import read_chat_template
from llm_engine.vision.urls import AllowedHosts
from router.autoscaling import ScalingTargets
from router.frontend.access import checked_key, read_keys
from router.frontend.http.sites import ANY, parse_hosts, parse_origins
from router.frontend.settings import FrontendSettings, default_processes
from router.settings import CacheSettings, ChatSettings, DispatchSettings, TenantSettings


def make_settings(
    spec: LaunchSpec, folder: StateFolder, run_folder: Path, ports: PortClaims, key: str
) -> ClusterSettings:
    """Read the files that the options name, claim the ports, and return the settings. `key` is this run's admin key."""
    options = spec.options
    api_keys = _keys(spec.secrets.api_key, "$CLUSTERCTL_API_KEY")
    tenants = tenant_settings(spec, options)
    if not (is_loopback(options.host) or api_keys or options.api_key_file or options.allow_no_key):
        raise StartError(
            f"--host {options.host} lets other machines in; give --api-key-file or $CLUSTERCTL_API_KEY, "
            "or say --allow-no-key"
        )
    try:
        store_size_bytes = parse_size(options.store_size) if options.store_size else None
    except ValueError as error:
        raise StartError(f"--store-size: {error}") from None
    AllowedHosts(options.allowed_media_domains)  # A mistake is refused here, and not by each frontend.
    keeps_prefixes = any(each.prefix_cache for each in (options, *spec.models))
    return ClusterSettings(
        models=tuple(map(model_settings, spec.models)),
        tenants=tenants,
        frontend=FrontendSettings(
            host=options.host,
            grpc_port=ports.claim(options.host, options.grpc_port, "--grpc-port"),
            http_port=ports.claim(options.host, options.http_port, "--http-port"),
            metrics_port=None
            if options.metrics_port is None
            else ports.claim(options.host, options.metrics_port, "--metrics-port"),
            api_keys=api_keys,
            admin_keys=(key, *_keys(spec.secrets.admin_key, "$CLUSTERCTL_ADMIN_KEY")),
            api_key_file=options.api_key_file,
            admin_key_file=options.admin_key_file,
            tls_cert=options.tls_cert,
            tls_key=options.tls_key,
            allowed_origins=parse_origins(options.allowed_origins),
            allowed_hosts=parse_hosts(options.allowed_hosts) + (() if is_loopback(options.host) else (ANY,)),
            allowed_media_domains=options.allowed_media_domains,
            share_cache=options.share_cache,
            responses_file=str(folder.responses_file),
            trace_exporters=tuple(exporter.class_path for exporter in trace_exporters(os.environ)),
            processes=options.frontends or default_processes(usable_cores()),
        ),
        cache=CacheSettings(options.store_cache and keeps_prefixes, str(folder.path / "pins.json")),
        memory=options.memory,
        dashboard_port=0
        if options.ray_address
        else ports.claim("127.0.0.1", options.dashboard_port, "--dashboard-port"),
        ray_address=options.ray_address,
        allow_no_key=options.allow_no_key,
        stores=options.store,
        store_size_bytes=store_size_bytes,
        store_password=spec.secrets.store_password,
        worker_timeout_s=options.worker_timeout,
        start_timeout_s=options.start_timeout,
        shutdown_delay_s=options.shutdown_delay,
        shutdown_grace_s=options.shutdown_grace,
        run_folder=run_folder,
        log_folder=folder.logs,
    )


def model_settings(options: UpOptions) -> ModelSettings:
    """Return one model's settings, or raise StartError."""
    size = options.prefill + options.decode
    wait_s = options.placement_timeout
    targets = ScalingTargets(
        options.ttft_slo, options.tpot_slo, options.min_workers or size, options.max_workers or size, options.itl_slo
    )
    template = read_chat_template(Path(options.chat_template)) if options.chat_template else None
    return ModelSettings(
        names=options.names,
        engine=msgspec.convert(options, EngineOptions, from_attributes=True),
        dispatch=DispatchSettings(
            disaggregate=options.disaggregate,
            routing=options.routing,
            request_timeout_s=options.request_timeout,
            queue_timeout_s=options.queue_timeout,
            max_queued=options.max_queued,
            worker_timeout_s=options.worker_timeout,
            objectives=options.objectives,
        ),
        chat=ChatSettings(template, options.tool_call_parser),
        pools={"prefill": options.prefill, "decode": options.decode},
        placements={
            "prefill": PlacementRule.parse("prefill", options.prefill_resource, options.prefill_label, wait_s),
            "decode": PlacementRule.parse("decode", options.decode_resource, options.decode_label, wait_s),
        },
        autoscaling=targets if options.autoscales else None,
        threads=options.threads,
        idle_timeout_s=options.idle_timeout,
        flags=msgspec.structs.asdict(options),
    )


def tenant_settings(spec: LaunchSpec, options: UpOptions) -> dict[str, TenantSettings]:
    """Return the tenants of `options`, checked against the keys that the cluster of `spec` has now."""
    api_key_file, key_names = spec.options.api_key_file, set[str]()
    for file in filter(None, (api_key_file, spec.options.admin_key_file)):
        if not (keys := read_keys(Path(file))):
            raise StartError(f"the key file {file} holds no key; write one key a line")
        key_names.update(filter(None, keys.values()))
    # Settings that apply to nobody are refused, since a misspelt name would leave its tenant without limits.
    if options.tenants and not (spec.secrets.api_key or api_key_file):
        raise StartError("tenants are told apart by their API keys; give --api-key-file, with lines of `NAME: KEY`")
    for name in options.tenants:
        if name not in key_names:
            close = difflib.get_close_matches(name, key_names, n=1)
            file = api_key_file or "an --api-key-file"
            remedy = f"did you mean {close[0]}?" if close else f"add a line `NAME: KEY` to {file}, or remove the tenant"
            raise StartError(f"tenants has {name!r:.80}, but no key has that name; {remedy}")
    return msgspec.convert(options.tenants, dict[str, TenantSettings])


def _keys(from_environment: str | None, variable: str) -> tuple[str, ...]:
    return (checked_key(from_environment.strip(), variable),) if from_environment else ()
