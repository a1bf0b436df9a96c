"""A receiver of traces that speaks OTLP, over gRPC and over HTTP, through the protocol's own generated service."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.support.clusters import wait_until
from tests.support.http_servers import QuietHandler, serving


@dataclass(frozen=True)
class Span:
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    start_ns: int
    end_ns: int
    is_server: bool
    is_error: bool
    attributes: dict
    resource: dict


class Receiver(service.TraceServiceServicer):
    def __init__(self):
        self.spans, self.paths, self.received = [], set(), b""

    def Export(self, request, context=None):
        self.received += request.SerializeToString()
        for resource_spans in request.resource_spans:
            resource = _attributes(resource_spans.resource.attributes)
            for span in (span for scope in resource_spans.scope_spans for span in scope.spans):
                ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                times = span.start_time_unix_nano, span.end_time_unix_nano
                kinds = span.kind == span.SPAN_KIND_SERVER, span.status.code == span.status.STATUS_CODE_ERROR
                self.spans.append(Span(span.name, *ids, *times, *kinds, _attributes(span.attributes), resource))
        return pb.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """Wait for a trace, whose server span is sent last. Return that, and the others in their order."""
        [root] = wait_until(lambda: [span for span in self.spans if span.trace_id == trace_id and span.is_server])
        return root, [span for span in self.spans if span.trace_id == trace_id and span is not root]


def _attributes(pairs):
    def plain(value):
        content = getattr(value, value.WhichOneof("value"))
        return [plain(each) for each in content.values] if value.HasField("array_value") else content

    return {pair.key: plain(pair.value) for pair in pairs}


@contextmanager
def otlp_receiver():
    """Yield a `Receiver`, whose `http_url` and `grpc_url` are on loopback."""
    receiver = Receiver()

    class Handler(QuietHandler):
        def do_POST(self):
            receiver.paths.add(self.path)
            body = self.rfile.read(int(self.headers["content-length"]))
            if is_right := (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf"):
                receiver.Export(pb.ExportTraceServiceRequest.FromString(body))
            self.send_response(200 if is_right else 404)
            self.send_header("content-length", "0")
            self.end_headers()

    grpc_server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(receiver, grpc_server)
    receiver.grpc_url = f"http://127.0.0.1:{grpc_server.add_insecure_port('127.0.0.1:0')}"
    grpc_server.start()
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler), poll_s=0.2) as http_server:
        receiver.http_url = f"http://127.0.0.1:{http_server.server_port}"
        try:
            yield receiver
        finally:
            grpc_server.stop(0).wait()
