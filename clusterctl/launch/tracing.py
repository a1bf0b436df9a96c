"""Read from OpenTelemetry's standard variables whether requests are traced, and with which exporters."""

from collections.abc import Mapping
from importlib.metadata import entry_points

from llm_engine.spec.errors import StartError
from router.frontend.settings import TRACE_EXPORTERS

OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def trace_exporters(environment: Mapping[str, str]) -> tuple[str, ...]:
    """Return the exporters' names among the SDK's entry points, or raise StartError. With none, tracing is off."""

    def otlp(setting: str) -> str:
        values = (environment.get(f"OTEL_EXPORTER_OTLP_{signal}{setting}", "").strip() for signal in ("TRACES_", ""))
        return next(filter(None, values), "")

    if environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return ()
    # The SDK's own default would send to localhost, although the user has configured nothing.
    wanted = environment.get("OTEL_TRACES_EXPORTER", "").strip().lower() or ("otlp" if otlp("ENDPOINT") else "none")
    names = [name for name in dict.fromkeys(map(str.strip, wanted.split(","))) if name not in ("", "none")]
    if "otlp" in names:
        if (protocol := otlp("PROTOCOL").lower() or "http/protobuf") not in OTLP_EXPORTERS:
            raise StartError(f"$OTEL_EXPORTER_OTLP_PROTOCOL cannot be {protocol!r:.80}; give http/protobuf or grpc")
        names[names.index("otlp")] = OTLP_EXPORTERS[protocol]
    for name in names:
        if name not in entry_points(group=TRACE_EXPORTERS).names:
            raise StartError(f"$OTEL_TRACES_EXPORTER names {name!r:.80}, which is not installed; give otlp or none")
    return tuple(names)
