"""Builds the request for each hop: a URL from the command line, or a target of a config file's route."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from rawproxy.config import addresses, values
from rawproxy.config.loader import load
from rawproxy.config.node import Node
from rawproxy.config.origins import Origins
from rawproxy.config.source import Source
from rawproxy.credentials.redactor import Redactor
from rawproxy.gateway.model.plan import writer_for
from rawproxy.gateway.model.vendor_http import vendor_head
from rawproxy.llm.endpoints.table import ENDPOINTS
from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.jsonio import dumps, loads
from rawproxy.llm.profile import Profile
from rawproxy.net.address import Origin
from rawproxy.routing.lease import Selection
from rawproxy.tools.probe.wording import printable
from rawproxy.wire.heads import request_head

PROMPT = "In about 200 words of plain prose, explain how rain forms."
MAX_TOKENS = 1024  # The limit that we send to the legacy completions API, which would otherwise stop after 16 tokens.
_TOKEN = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_PUBLIC_HEADERS = ("accept", "accept-encoding", "content-type", "host", "origin", "user-agent", "anthropic-version")
_TICKET = re.compile(r"(?<=/v1/stream/)[^/]+$")


@dataclass(frozen=True, slots=True)
class Hop:
    label: str  # The label holds no secret, so it can be printed.
    origin: Origin
    method: str
    request: bytes = field(repr=False)
    profile: Profile | None = None  # It is None unless the hop is a route's target.


class Planner:
    """Builds hops from the command's options. It reads them as config values, so that no error quotes a secret."""

    def __init__(self, environ: Mapping[str, str], model: str | None, prompt: str) -> None:
        # The made-up file name makes relative paths start at the current folder.
        self._source = Source(Path("probe"), environ)
        # All the hops share one set of secrets, since one hop may pass on what another was told.
        self.secrets = self._source.secrets
        self._origins = Origins()
        self._model = model
        self._prompt = prompt
        self._headers: list[tuple[str, str]] = []
        self._body: bytes | None = None

    def option(self, name: str, text: str) -> Node:
        return Node(text, True, name, "rawproxy probe", self._source)

    def add_header(self, text: str) -> None:
        node = self.option("--header", text)
        name, colon, value = node.text().partition(":")
        if not colon or not _TOKEN.fullmatch(name):
            raise node.must_be("'Name: value'")
        if name.lower() in ("content-length", "transfer-encoding"):
            raise node.error(f"the probe sets {name} itself; remove it")
        value = values.header_text(node, value.strip())
        self._headers.append((name, value))
        if name.lower() not in _PUBLIC_HEADERS:  # Any other header may be a credential, or hold one.
            self.secrets.update((value, value.rpartition(" ")[2], *re.findall(r"=([^;,\s]{8,})", value)))

    def set_body(self, text: str) -> None:
        node = self.option("--body", text[1:])
        self._body = node.read() if text.startswith("@") else text.encode(errors="surrogateescape")
        for name, value in re.findall(r'"(\w{1,64})"\s*:\s*"([^"]*)"', self._body.decode(errors="replace")):
            values.note_if_secret(node, name, value)

    def url(self, text: str, method: str | None, ca_file: str | None) -> Hop:
        node = self.option("URL", text)
        url = addresses.url(node)
        origin = self._origins.make(url, {"ca_file": self.option("--ca-file", ca_file)} if ca_file else {}, node)
        self.secrets.update(value for _, value in parse_qsl(url.query) if len(value) >= 8)
        self.secrets.update(_TICKET.findall(url.path))
        body, api_headers = self._request_for(url.path)
        method = (method or ("GET" if body is None else "POST")).upper()
        if not _TOKEN.fullmatch(method):
            raise self.option("--method", method).must_be("a word such as GET or POST")
        if method == "GET" and self._body is None:
            body = None
        defaults = [
            ("Host", origin.authority),
            ("User-Agent", "rawproxy-probe"),
            ("Accept", "text/event-stream, */*"),
            ("Accept-Encoding", "gzip, deflate"),
            *api_headers,
            *([] if body is None else [("Content-Type", "application/json"), ("Content-Length", str(len(body)))]),
        ]
        given = {name.lower() for name, _ in self._headers}
        fields = [field for field in defaults if field[0].lower() not in given] + self._headers
        head = request_head(method, (url.path or "/") + (f"?{url.query}" if url.query else ""), fields)
        scheme = "https" if url.secure else "http"
        where = f"{url.address}:" if url.address.unix else f"{scheme}://{origin.authority}"
        return Hop(printable(where + Redactor(self.secrets).hide(url.path)), origin, method, head + (body or b""))

    def route(self, config_path: Path, model: str) -> list[Hop]:
        """Returns a hop for each of a route's targets.

        Each is sent what the gateway would send it, with the provider's first key. `--header` does not apply.
        """
        config = load(config_path, self._source.environ)
        self.secrets.update(config.secrets)
        node = self.option("--route", model)
        route = config.route_for(model)
        if route is None:
            known = ", ".join(route.model for route in config.model_routes) or "none"
            raise node.error(f"no model route matches `--route`; {config_path} has: {known}")
        if not route.targets:
            raise node.error(f"no provider of that route has a key; set {' or '.join(route.missing_keys)}")
        hops = []
        for target in (target for group in route.targets for target in group):
            provider = target.provider
            selection = Selection(target, target.model_for(model), next(iter(provider.keys), ""))
            label = printable(f"{provider.name}/{selection.model}")
            if provider.identity:
                raise node.error(f"{label} has a cloud identity, which only the gateway uses; probe the gateway's URL")
            try:
                call = ENDPOINTS["/v1/stream"].parse(self._chat_body(model), {})
                outbound = writer_for(call, route, target)()
            except Refused as refusal:
                why = printable(Redactor(self.secrets).hide(str(refusal)))
                raise node.error(f"{label} cannot take this request: {why}") from None
            dialect = provider.dialects[outbound.dialect]
            hops.append(
                Hop(
                    label, dialect.origin, "POST", vendor_head(selection, outbound, []) + outbound.body, dialect.profile
                )
            )
        return hops

    def _chat_body(self, model: str) -> bytes:
        try:
            return dumps((self._chat() if self._body is None else loads(self._body)) | {"model": model})
        except (ValueError, TypeError):
            raise self.option("--body", "").must_be("a chat-completions request, to go with `--route`") from None

    def _chat(self) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": self._prompt}], "stream": True}

    def _request_for(self, path: str) -> tuple[bytes | None, list[tuple[str, str]]]:
        """Returns the body and headers that the API at this path expects.

        A path that names no API gets a chat request if there is a model, and otherwise no body.
        """
        prompt = self._prompt
        chat = self._chat()
        model = {"model": self._model} if self._model else {}
        samples = [
            *(dialect.sample(prompt) for dialect in DIALECTS.values() if dialect.sample),
            Written("/v1/stream", chat),
            Written("/completions", {"prompt": prompt, "max_tokens": MAX_TOKENS, "stream": True}),
            Written("/api/generate", {"prompt": prompt}),
        ]
        sample = next((each for each in samples if path.rstrip("/").endswith(each.path)), None)
        sample = sample or Written("", chat if model else {})
        # Gemini's paths end in `MODEL:method`, so its body names no model.
        document = sample.body if sample.path.startswith(":") else model | sample.body
        if self._body is not None:
            return self._body, list(sample.headers)
        return dumps(document) if document else None, list(sample.headers)
