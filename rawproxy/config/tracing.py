"""Reads `tracing`. OpenTelemetry's SDK takes any other settings from the standard OTEL_* variables."""

import importlib

from rawproxy.config import addresses, values
from rawproxy.config.node import Node
from rawproxy.config.schema import Tracing

TRACES_PATH = "/v1/traces"

_MODULES = ("opentelemetry.sdk.trace", "opentelemetry.exporter.otlp.proto.http.trace_exporter")
_GRPC_PORT = 4317


def read_tracing(node: Node) -> Tracing | None:
    if not node.is_mapping and ":" in node.text():
        raise node.must_be("true, false or {endpoint: URL}")
    if not node.is_mapping and not values.boolean(node):
        return None
    fields = node.fields(["endpoint"]) if node.is_mapping else {}
    tracing = Tracing(_endpoint(fields["endpoint"]) if "endpoint" in fields else None)

    def variable(name: str) -> str:
        return node.source.environ.get(f"OTEL_{name}", "").strip().lower()

    if variable("SDK_DISABLED") == "true" or variable("TRACES_EXPORTER") == "none":
        return None
    if (variable("EXPORTER_OTLP_TRACES_PROTOCOL") or variable("EXPORTER_OTLP_PROTOCOL")) not in ("", "http/protobuf"):
        node.warn("traces are sent as http/protobuf, whatever OTEL_EXPORTER_OTLP_PROTOCOL says; use that port (4318)")
    try:
        for module in _MODULES:
            # The modules are imported now, since a later import would hold up running streams.
            importlib.import_module(module)
    except ImportError:
        install = "run pip install '.[otel]' in the clone, or pip install 'rawproxy[otel] @ git+URL'"
        raise node.error(f"`tracing` needs the `otel` extra; {install}") from None
    return tracing


def _endpoint(node: Node) -> str:
    parts = addresses.split_url(node.text())
    if not parts or parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
        raise node.must_be("a collector's URL, such as http://127.0.0.1:4318, with no password in it")
    if parts.port == _GRPC_PORT:
        node.warn(f"port {_GRPC_PORT} is usually OTLP over gRPC, and traces are sent over HTTP; use port 4318")
    return parts._replace(path=parts.path.rstrip("/").removesuffix(TRACES_PATH) + TRACES_PATH).geturl()
