"""`rawproxy explain`: what each target of a route would be sent for a request. Nothing is sent."""

import codecs
import json
import re
import sys
from pathlib import Path
from typing import Any

from rawproxy.config.schema import Config, ModelRoute, Target
from rawproxy.credentials.redactor import REDACTED, Redactor
from rawproxy.gateway.model.plan import writer_for
from rawproxy.gateway.model.vendor_http import vendor_head
from rawproxy.llm.call import Call
from rawproxy.llm.endpoints.paths import find_way
from rawproxy.llm.endpoints.table import ENDPOINTS, Endpoint
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.routing.lease import Selection

BAD_INPUT = 2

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
    call = endpoint.parse(body, {})
    route = config.route_for(call.model)
    if route is None:
        raise Refused(Code.MODEL_NOT_FOUND, f"no route matches the model {call.model!r}")
    plans = [_plan(call, route, target) for group in route.targets for target in group]
    if route.missing_keys:
        plans.append({"target": "(others)", "skipped": f"they have no key; set {' or '.join(route.missing_keys)}"})
    return plans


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
    return {
        "target": name,
        "dialect": outbound.dialect,
        "url": site + request_line.split()[1],
        "headers": headers,
        "body": json.loads(outbound.body),
        "adapted": outbound.adapted,
    }


def _endpoint(written: str) -> Endpoint:
    """Finds the endpoint that the user wrote, which may be a whole URL or lack its /v1."""
    path = "/" + re.sub(r"^\w+://[^/]*|[?#].*", "", written.strip()).strip("/")
    if endpoint := ENDPOINTS.get(path) or ENDPOINTS.get(f"/v1{path}"):
        return endpoint
    if (way := find_way(path)) and not way.lists:
        return way.endpoint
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
            f"POST {plan['url']}",
            *(f"{name}: {value}" for name, value in plan["headers"].items()),
            "",
            _pretty(plan["body"]),
        ]
    )


def _pretty(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
