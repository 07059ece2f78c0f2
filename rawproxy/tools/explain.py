"""`rawproxy explain`: what each target of a route would be sent for a request. Nothing is sent."""

import codecs
import json
import re
import sys
from pathlib import Path
from typing import Any

from rawproxy.config.schema import Config, ModelRoute, Target
from rawproxy.credentials.redactor import REDACTED, Redactor
from rawproxy.gateway.model.plan import for_embeddings, writer_for
from rawproxy.gateway.model.vendor_http import vendor_head
from rawproxy.llm.call import Call
from rawproxy.llm.endpoints.embeddings import EmbeddingRequest
from rawproxy.llm.endpoints.multipart import is_form, read_form
from rawproxy.llm.endpoints.paths import match_path
from rawproxy.llm.endpoints.realtime import RealtimeCall
from rawproxy.llm.endpoints.table import ENDPOINTS, REALTIME, Endpoint
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.routing.lease import Selection

BAD_INPUT = 2
MAX_SHOWN_PART_BYTES = 1024

Plan = dict[str, Any]


def run(config: Config, path: str, file: str, as_json: bool) -> int:
    hide = Redactor(config.secrets).hide
    try:
        plans = explain(config, _endpoint(path), _read(file))
    except Refused as refusal:
        print(hide(f"rawproxy explain: {refusal}"), file=sys.stderr)
        return BAD_INPUT
    text = _pretty(plans) if as_json else "\n\n".join(map(_describe, plans))
    sys.stdout.buffer.write(hide(text).encode(errors="backslashreplace") + b"\n")
    return 0


def explain(config: Config, endpoint: Endpoint, body: bytes) -> list[Plan]:
    """Returns a plan for each target. Raises Refused if the gateway would refuse the request before trying any."""
    call = _parse(endpoint, body)
    route = config.route_for(call.model)
    if route is None:
        raise Refused(Code.MODEL_NOT_FOUND, f"no route matches the model {call.model!r}")
    usable = (for_embeddings(route, call.model) if endpoint.embeds and route.targets else route).targets
    plans = [
        _plan(call, route, target)
        if any(target in each for each in usable)
        else _skipped_as_another_model(call, target)
        for group in route.targets
        for target in group
    ]
    if route.missing_keys:
        plans.append({"target": "(others)", "skipped": f"they have no key; set {' or '.join(route.missing_keys)}"})
    return plans


def _parse(endpoint: Endpoint, body: bytes) -> Call:
    """Parses a request from a file. A file has no headers, so a multipart form is recognised by its first line."""
    if boundary := re.match(rb"--([ -~]+)\r?\n", body):
        return endpoint.parse(body, {"content-type": f'multipart/form-data; boundary="{boundary[1].decode()}"'})
    call = endpoint.parse(body, {})
    return RealtimeCall(endpoint, {"model": call.model}, {}, False) if endpoint.path == REALTIME.path else call


def _skipped_as_another_model(call: Call, target: Target) -> Plan:
    reason = "its vectors would be another model's; if it is the same model, set `same_vectors: true` on the route"
    return {"target": f"{target.provider.name}/{target.model_for(call.model)}", "skipped": reason}


def _plan(call: Call, route: ModelRoute, target: Target) -> Plan:
    provider = target.provider
    selection = Selection(target, target.model_for(call.model), REDACTED if provider.keys else "")
    name = f"{provider.name}/{selection.model}"
    try:
        outbound = writer_for(call, route, target)()
    except Refused as refusal:
        return {"target": name, "skipped": str(refusal)}
    request_line, *lines = vendor_head(selection, outbound, []).decode("latin-1").strip().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines)
    if provider.identity:
        headers["Authorization"] = "(from the cloud's own credentials, when the request is sent)"
    origin = provider.dialects[outbound.dialect].origin
    scheme = "https" if origin.tls else "http"
    site = f"{origin.address}:" if origin.address.unix else f"{scheme}://{origin.authority}"
    plan = {
        "target": name,
        "dialect": outbound.dialect,
        "method": request_line.split()[0],
        "url": site + request_line.split()[1],
        "headers": headers,
        "body": _shown_body(outbound.body, headers.get("Content-Type", "")),
        "adapted": outbound.adapted,
    }
    if isinstance(outbound, EmbeddingRequest) and outbound.sent.later_parts:
        plan["parts"] = 1 + len(outbound.sent.later_parts)
    return plan


def _shown_body(body: bytes, content_type: str) -> Any:
    """Returns a body for display. A multipart form becomes a list of its parts, with sizes in place of files."""
    if not is_form(content_type):
        return json.loads(body) if body else None
    parts = []
    for name, start, end in read_form(body, content_type).parts:
        text = body[start:end].decode(errors="replace") if end - start <= MAX_SHOWN_PART_BYTES else "\ufffd"
        parts.append({name: f"({end - start} bytes)" if "\ufffd" in text else text})
    return parts


def _endpoint(written: str) -> Endpoint:
    """Finds the endpoint that the user wrote, which may be a whole URL or lack its /v1."""
    path = "/" + re.sub(r"^\w+://[^/]*|[?#].*", "", written.strip()).strip("/")
    if endpoint := ENDPOINTS.get(path) or ENDPOINTS.get(f"/v1{path}"):
        return endpoint
    if (matched := match_path(path)) and not matched.lists:
        return matched.endpoint
    raise Refused(Code.NOT_FOUND, f"ENDPOINT must be a model endpoint's path, such as {', '.join(list(ENDPOINTS)[:4])}")


def _read(file: str) -> bytes:
    try:
        return (sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise Refused(Code.BAD_REQUEST, f"cannot read {file}: {error.strerror}") from None


def _describe(plan: Plan) -> str:
    if "skipped" in plan:
        return f"== {plan['target']}\nskipped: {plan['skipped']}"
    return "\n".join(
        [
            f"== {plan['target']} ({plan['dialect']})",
            f"adapted: {', '.join(plan['adapted']) or 'nothing'}",
            *([f"split into {plan['parts']} requests, of which this is the first"] if "parts" in plan else []),
            f"{plan['method']} {plan['url']}",
            *(f"{name}: {value}" for name, value in plan["headers"].items()),
            "",
            "" if plan["body"] is None else _pretty(plan["body"]),
        ]
    )


def _pretty(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
