"""Reads a provider. The user's settings override its vendor's preset, which overrides its dialect's defaults."""

import re
from dataclasses import dataclass, replace

from rawproxy.config import addresses, clouds, fleet, models, pitfalls, profiles, values
from rawproxy.config.addresses import Url
from rawproxy.config.document import shipped_file
from rawproxy.config.node import Node
from rawproxy.config.origins import ORIGIN_KEYS, Origins
from rawproxy.config.prices import read_prices
from rawproxy.config.quotas import read_rates
from rawproxy.config.schema import Provider, ProviderDialect
from rawproxy.config.settings import SETTING_KEYS, Overrides, read_overrides
from rawproxy.config.source import Source
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.profile import Profile

Fields = dict[str, Node]

_SHARED_KEYS = (
    "dialect",
    "base_url",
    "auth",
    "headers",
    "body",
    "stream",
    "errors",
    "ask_usage",
    *models.PROVIDER_TRAITS,
    *SETTING_KEYS,
)
_PROVIDER_KEYS = (
    "vendor",
    "keys",
    "models",
    "repairs",
    *_SHARED_KEYS,
    *ORIGIN_KEYS,
    *fleet.PROVIDER_KEYS,
    *clouds.PROVIDER_KEYS,
)
_PRESET_KEYS = (*_SHARED_KEYS, "example_url", "note")

# Matches an endpoint, such as /chat/completions, at the end of a base URL, where people often paste one.
_ENDPOINT = re.compile("|".join(f"{dialect.endpoint}$" for dialect in DIALECTS.values() if dialect.endpoint))


@dataclass(frozen=True, slots=True)
class Presets:
    dialects: dict[str, Fields]
    vendors: dict[str, Fields]

    @classmethod
    def read(cls, source: Source) -> "Presets":
        dialects, vendors = (
            {name: entry.fields(_PRESET_KEYS) for name, entry in section.entries().items()}
            for section in shipped_file("vendors.yaml", source).entries().values()
        )
        return cls(dialects, vendors)


@dataclass(frozen=True, slots=True)
class ProviderEntry:
    provider: Provider | None  # None if the provider is left out because it has no key.
    missing_keys: tuple[str, ...]  # The variables or files that would give the provider a key.
    vendor: str
    preset: Overrides
    own: Overrides


def read_provider(name: str, node: Node, presets: Presets, origins: Origins) -> ProviderEntry:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
        raise node.error("a provider's name may hold only ASCII letters, digits, `_`, `.` and `-`; rename it")
    own = node.fields(_PROVIDER_KEYS)
    vendor = own["vendor"].word(presets.vendors) if "vendor" in own else ""
    preset = presets.vendors.get(vendor, {})
    replica_urls = clouds.replica_urls(vendor, own, node)
    if not replica_urls:
        if "base_url" not in preset | own:
            raise node.error(_no_address(name, preset, presets))
        replica_urls = [_base_urls(each, preset, own) for each in fleet.replica_urls((preset | own)["base_url"])]
    urls = replica_urls[0]
    layers = {dialect: [presets.dialects.get(dialect, {}), preset, own] for dialect in urls}
    auths = {dialect: [] if clouds.uses_entra(own) else _each("auth", layers[dialect]) for dialect in urls}
    auth_and_profile = {
        dialect: (profiles.read_auth(auths[dialect]), _profile(name, dialect, vendor, layers[dialect], node))
        for dialect in urls
    }
    if "stream" in own and "custom" not in urls:
        raise own["stream"].error("`stream` describes the custom dialect; add `dialect: custom`, or remove it")
    headers = {header: text for header, text in values.headers(*_each("headers", [preset, own])).items() if text}
    overrides = read_overrides(preset), read_overrides(own)

    listed = own["keys"].items() if "keys" in own else []
    written = [(item, values.secret(item)) for item in listed]
    pitfalls.warn_of_repeats(written, "`keys` has the same key twice, and it counts once; remove one")
    keys = tuple(dict.fromkeys(key for _, key in written if key))
    if listed and not keys:
        missing = tuple(dict.fromkeys(map(values.how_to_fill, listed)))
        node.warn(f"provider {name} is left out, as it has no key; set {' or '.join(missing)}")
        return ProviderEntry(None, missing, vendor, *overrides)
    identity = None if keys else clouds.read_identity(vendor, own, next(iter(urls.values())), node)
    if not (keys or identity or headers) and "base_url" not in own and any(url.secure for url in urls.values()):
        node.warn(f"provider {name} has no `keys`, and its vendor will want one; add `keys`")

    replicas = [
        {
            dialect: ProviderDialect(origins.make(url, own, node), url.path, url.query, *auth_and_profile[dialect])
            for dialect, url in each.items()
        }
        for each in replica_urls
    ]
    first = next(iter(replicas[0].values()))
    prices = read_prices(models.written_prices(own), vendor, first.origin, first.path)
    rates = read_rates(models.written_rates(own))
    provider = fleet.with_fleet(
        Provider(name, replicas[0], keys, headers, identity=identity, prices=prices, rates=rates), replicas, own
    )
    fleet.warn_of_queue(own, [provider])
    return ProviderEntry(provider, (), vendor, *overrides)


def _each(key: str, layers: list[Fields]) -> list[Node]:
    return [layer[key] for layer in layers if key in layer]


def _no_address(name: str, preset: Fields, presets: Presets) -> str:
    if preset:
        region = ", or `region`" if preset is presets.vendors["bedrock"] else ""
        return f"provider {name} needs your own address; add `base_url: {preset['example_url'].text()}`{region}"
    vendor = name.lower() if name.lower() in presets.vendors else "NAME"
    return f"provider {name} has no address; add `vendor: {vendor}` or `base_url: URL`"


def _profile(name: str, dialect: str, vendor: str, layers: list[Fields], provider: Node) -> Profile:
    streams = _each("stream", layers)
    if dialect == "custom" and not streams:
        raise provider.error("the custom dialect needs to know where the text is; add `stream: {text: PATH}`")
    ask_usage = [values.boolean(node) for node in _each("ask_usage", layers)]
    return Profile(
        errors=profiles.read_errors(_each("errors", layers), layers[-1].get("repairs")),
        body={key: values.json_value(each) for body in _each("body", layers) for key, each in body.entries().items()},
        stream=profiles.read_stream(streams) if dialect == "custom" else None,
        vendor=vendor or name,
        models=models.model_table(dialect, vendor, *layers[-2:]),
        ask_usage=ask_usage[-1] if ask_usage else True,
    )


def _dialects(preset: Fields, own: Fields) -> list[str]:
    if "dialect" not in own and "base_url" in own and own["base_url"].is_mapping:
        node = own["base_url"]
        names = list(node.fields(DIALECTS))
    elif written := (preset | own).get("dialect"):
        node = written
        names = [item.word(DIALECTS) for item in node.items()]
    else:
        return ["openai"]
    if not names:
        raise node.error(f"{node.subject} names no dialect; use one of {', '.join(DIALECTS)}")
    return list(dict.fromkeys(names))


def _base_urls(node: Node, preset: Fields, own: Fields) -> dict[str, Url]:
    """Returns each dialect's URL.

    A `base_url` in the config replaces all of the preset's URLs, so that the key is sent to no other address.
    """
    dialects = _dialects(preset, own)
    if not node.is_mapping:
        url = addresses.url(node)
        urls = {dialect: _base_for(url, dialect, dialects) for dialect in dialects}
        _warn_of_bare_host(node, urls, preset)
        _warn_of_other_dialect(node, url, dialects)
        clouds.warn_of_vertex_url(node, url, dialects)
        return urls
    by_dialect = node.fields(DIALECTS)
    for dialect in dialects:
        if dialect not in by_dialect:
            problem = f"no address is known for the {dialect} dialect; add one to `base_url`"
            raise own.get("base_url", own["dialect"]).error(problem)
        clouds.warn_of_vertex_url(by_dialect[dialect], addresses.url(by_dialect[dialect]), [dialect])
    return {dialect: _base_for(addresses.url(by_dialect[dialect]), dialect, [dialect]) for dialect in dialects}


def _base_for(url: Url, dialect: str, sharing: list[str]) -> Url:
    """Returns the URL that a dialect adds its paths to.

    `sharing` lists all the dialects that use `url`, which may have been written with any one of them in mind.
    """
    if dialect == "custom":
        return replace(url, path=url.path or "/")
    path = _ENDPOINT.sub("", url.path.rstrip("/"))
    path = re.sub("^//", "/", path)  # "${HOST}/v1" gives two slashes if the variable ends in one.
    return replace(url, path=DIALECTS[dialect].base_path(path, sharing))


def _warn_of_other_dialect(node: Node, url: Url, dialects: list[str]) -> None:
    for dialect in DIALECTS:
        if url.path.rstrip("/").endswith(DIALECTS[dialect].telltales) and not {dialect, "custom"} & set(dialects):
            fix = f"set `dialect: {dialect}` if requests get a 404"
            node.warn(f"`base_url` looks like one for the {dialect} dialect, but {dialects[0]} will be spoken; {fix}")


def _warn_of_bare_host(node: Node, urls: dict[str, Url], preset: Fields) -> None:
    """Warns of a `base_url` that seems to lack its /v1.

    Like OpenAI's SDK, we never add /v1 ourselves. Without this warning the operator would see only the vendor's 404.
    """
    usual = preset.get("base_url") or preset.get("example_url")
    usual = usual.entries().get("openai") if usual and usual.is_mapping else usual
    if usual and "openai" in urls and not urls["openai"].path and (path := addresses.url(usual).path):
        node.warn(f"`base_url` has no path, and this vendor's usually ends in {path}; add that if requests get a 404")
