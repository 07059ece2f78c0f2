"""Reads what a provider at a cloud has in place of an address and a key: its region, project and identity."""

import importlib
import re
from collections.abc import Mapping
from dataclasses import replace

from rawproxy.config import addresses, fleet
from rawproxy.config.addresses import Url
from rawproxy.config.node import Node
from rawproxy.config.schema import Identity
from rawproxy.net.address import Address

PROVIDER_KEYS = ("region", "project")

_VERTEX = "/v1/projects/{project}/locations/{region}"
# For each vendor, maps a value of the `dialect` setting to the dialect that is really spoken, and its base path.
_DIALECTS = {
    "bedrock": {
        "anthropic": ("bedrock-anthropic", ""),
        "bedrock": ("bedrock", ""),
        "openai": ("openai", "/openai/v1"),
        "responses": ("responses", "/openai/v1"),
    },
    "vertex": {
        "anthropic": ("vertex-anthropic", f"{_VERTEX}/publishers/anthropic"),
        "gemini": ("gemini", f"{_VERTEX}/publishers/google"),
        "openai": ("openai", f"{_VERTEX}/endpoints/openapi"),
    },
}
_USUAL_DIALECTS = {"bedrock": ("anthropic", "bedrock"), "vertex": ("anthropic", "gemini")}
_NAMES = {
    "region": (r"(?!.*[0-9]-?[a-z]$)[a-z][a-z0-9-]{1,40}", "a region's id, such as us-east-1 or europe-west4"),
    "project": (r"[a-z0-9][a-z0-9.:-]{0,100}", "a project's id or number, such as my-project"),
}
_AWS_DOMAINS = {"cn": "amazonaws.com.cn", "eusc": "amazonaws.eu"}  # The key is the start of a region's id.
_LIBRARIES = {"aws": "botocore.session", "google": "google.auth.transport.requests", "azure": "azure.identity"}
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


def replica_urls(vendor: str, fields: Mapping[str, Node], provider: Node) -> list[dict[str, Url]]:
    """Returns each replica's address for each dialect, or an empty list if the provider has no `region`."""
    for key, vendors in ("region", ("bedrock", "vertex")), ("project", ("vertex",)):
        if key in fields and vendor not in vendors:
            raise fields[key].error(
                f"`{key}` is for `vendor: {'` or `vendor: '.join(vendors)}`; add that, or remove it"
            )
    if vendor == "vertex" and not fields.keys() >= _NAMES.keys():
        raise provider.error("Vertex needs a `project` and a `region`; add both, as in `project: ID, region: global`")
    if "region" not in fields:
        return []
    names = {key: _name(fields[key]) for key in _NAMES if key in fields}
    if vendor == "bedrock" and names["region"] in ("global", "us", "eu"):
        raise fields["region"].must_be("one region, such as us-east-1; to span several, use a profile such as us.MODEL")
    known = _DIALECTS[vendor]
    chosen = [item.word(known) for item in fields["dialect"].items()] if "dialect" in fields else []
    paths = {known[name][0]: known[name][1].format(**names) for name in chosen or _USUAL_DIALECTS[vendor]}
    if "base_url" in fields:
        hosts = [_private_host(node) for node in fleet.replica_urls(fields["base_url"])]
    else:
        hosts = [Url(Address(_public_host(vendor, names["region"]), 443), True, "", "")]
    return [{dialect: replace(host, path=path) for dialect, path in paths.items()} for host in hosts]


def _name(node: Node) -> str:
    """Reads a region or a project. It becomes part of a host name or a path, so its form is checked strictly."""
    pattern, what = _NAMES[node.name]
    if not re.fullmatch(pattern, name := node.text().lower()):
        raise node.must_be(what)
    return name


def _public_host(vendor: str, region: str) -> str:
    if vendor == "bedrock":
        return f"bedrock-runtime.{region}.{_AWS_DOMAINS.get(region.partition('-')[0], 'amazonaws.com')}"
    if region == "global":
        return "aiplatform.googleapis.com"
    return f"{region}-aiplatform.googleapis.com" if "-" in region else f"aiplatform.{region}.rep.googleapis.com"


def _private_host(node: Node) -> Url:
    url = addresses.url(node)
    if url.path.strip("/") or url.query:
        node.warn("with a `region`, only the scheme and host of `base_url` are used; remove what follows them")
    return replace(url, query="")


def warn_of_vertex_url(node: Node, url: Url, dialects: list[str]) -> None:
    """Warns of a Vertex URL in a provider that lacks `vendor: vertex`.

    Only Vertex's OpenAI-compatible address works without that setting.
    """
    at_vertex = "aiplatform." in url.address.host or re.search("/projects/[^/]+/locations/", url.path)
    if at_vertex and "/endpoints/" not in url.path and dialects != ["custom"]:
        fix = "write `vendor: vertex` with `project` and `region`, which finds each model's path and renews the token"
        node.warn(f"`base_url` looks like Vertex's, whose paths differ from those of the {dialects[0]} dialect; {fix}")


def uses_entra(fields: Mapping[str, Node]) -> bool:
    auth = fields.get("auth")
    if auth is None or not isinstance(auth.value, str):
        return False
    if auth.text().lower() != "entra":
        raise auth.must_be("entra, or a mapping such as {header: api-key}")
    if clash := next((key for key in ("keys", "region") if key in fields), None):
        raise auth.error(f"`auth: entra` takes its tokens from Azure, so `{clash}` does not go with it; remove one")
    return True


def read_identity(vendor: str, fields: Mapping[str, Node], url: Url, provider: Node) -> Identity | None:
    """Returns the cloud identity of a provider with no keys. No credential is fetched until its first request."""
    if uses_entra(fields):
        nation = re.search(r"\.azure\.(us|cn)$", url.address.host)
        identity = Identity("azure", f"https://cognitiveservices.azure.{nation[1] if nation else 'com'}/.default")
    elif "region" in fields:
        identity = (
            Identity("aws", _name(fields["region"])) if vendor == "bedrock" else Identity("google", _GOOGLE_SCOPE)
        )
    else:
        return None
    extra = identity.cloud
    try:
        # The library is imported now, since importing it at the first request would hold up running streams.
        importlib.import_module(_LIBRARIES[extra])
    except ImportError:
        install = f"run pip install '.[{extra}]' in the clone, or pip install 'rawproxy[{extra}] @ git+URL'"
        raise provider.error(f"a provider with no `keys` at this cloud needs the `{extra}` extra; {install}") from None
    return identity
