"""Read from OpenTelemetry's standard variables whether requests are traced, and refuse what could not work."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import NamedTuple

from yarl import URL

from llm_engine.spec.errors import StartError

TRACE_EXPORTERS = "opentelemetry_traces_exporter"  # the SDK's group of entry points
OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
GRPC_PORT, HTTP_PORT, HTTP_PATH = 4317, 4318, "/v1/traces"


class TraceExporter(NamedTuple):
    name: str  # among the SDK's entry points
    description: str  # for the user

    @property
    def class_path(self) -> str:
        return entry_points(group=TRACE_EXPORTERS)[self.name].value


def trace_exporters(environment: Mapping[str, str]) -> list[TraceExporter]:
    """Return the exporters that are asked for, or raise StartError. With none, tracing is off."""
    settings = {name: value.strip() for name, value in environment.items() if value.strip()}
    if settings.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return []
    # The SDK's own default would send to localhost, although the user has configured nothing.
    default = "otlp" if _otlp_variable(settings, "ENDPOINT") in settings else "none"
    names = _names(settings.get("OTEL_TRACES_EXPORTER", default))
    if names:
        _check_installed(settings, "OTEL_TRACES_EXPORTER", TRACE_EXPORTERS, "otlp")
        _check_installed(settings, "OTEL_PROPAGATORS", "opentelemetry_propagator")
        _check_installed(settings, "OTEL_TRACES_SAMPLER", "opentelemetry_traces_sampler")
    return [_otlp(settings) if name == "otlp" else TraceExporter(name, f"the exporter {name}") for name in names]


def _otlp(settings: Mapping[str, str]) -> TraceExporter:
    variable, protocol_variable = _otlp_variable(settings, "ENDPOINT"), _otlp_variable(settings, "PROTOCOL")
    endpoint = settings.get(variable, "")
    try:
        url = URL(endpoint if "://" in endpoint else f"//{endpoint or 'localhost'}")
    except ValueError as error:
        raise StartError(f"${variable} is not a URL ({error}); give one such as http://127.0.0.1:4318") from None
    # The standard's default is HTTP and that of Python's SDK is gRPC, so users leave the protocol out for either port.
    protocol = settings.get(protocol_variable, "grpc" if url.port == GRPC_PORT else "http/protobuf").lower()
    if protocol not in OTLP_EXPORTERS:
        raise StartError(f"${protocol_variable} cannot be {protocol!r:.80}; give http/protobuf or grpc")
    if protocol == "grpc":
        insecure = settings.get(_otlp_variable(settings, "INSECURE"), str(url.scheme == "http" or not endpoint))
        has_tls = url.scheme == "https" or insecure.lower() != "true"
        place = url.host_port_subcomponent if endpoint else f"localhost:{GRPC_PORT}"
        return TraceExporter(OTLP_EXPORTERS[protocol], f"{place} over gRPC, {'with' if has_tls else 'without'} TLS")
    if not endpoint:
        url = url.with_scheme("http").with_port(HTTP_PORT)
    if url.scheme not in ("http", "https"):
        raise StartError(f"${variable} must begin with http:// or https://")
    if "TRACES" not in variable:
        if url.path.rstrip("/").endswith(HTTP_PATH):
            raise StartError(f"${variable} must not end with {HTTP_PATH}, which is added to it")
        url = url.with_path(url.path.rstrip("/") + HTTP_PATH)
    return TraceExporter(OTLP_EXPORTERS[protocol], str(url.with_user(None).with_query(None)))


def _otlp_variable(settings: Mapping[str, str], setting: str) -> str:
    """Return the name of the variable that counts: that for traces if it is set, or else the general one."""
    own = f"OTEL_EXPORTER_OTLP_TRACES_{setting}"
    return own if own in settings else f"OTEL_EXPORTER_OTLP_{setting}"


def _names(value: str) -> list[str]:
    return [name for name in dict.fromkeys(map(str.strip, value.lower().split(","))) if name not in ("", "none")]


def _check_installed(settings: Mapping[str, str], variable: str, group: str, *also: str) -> None:
    known = sorted({*also, *entry_points(group=group).names})
    for name in _names(settings.get(variable, "")):
        if name not in known:
            remedy = f"install its package, or choose from {', '.join(known)}"
            raise StartError(f"${variable} names {name!r:.80}, which is not installed; {remedy}")
