"""Turns one item of `model_list` into a provider's settings and a model at it."""

import functools
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rawproxy.config.document import parse
from rawproxy.config.origins import Origins
from rawproxy.config.providers import Presets, read_provider
from rawproxy.config.source import ConfigError, Source
from rawproxy.config.values import DAY
from rawproxy.llm.patterns import matches
from rawproxy.llm.request import Json, present
from rawproxy.tools.litellm.prices import read_price
from rawproxy.tools.litellm.source import FACTS, CannotImport, Section

VARIABLE = re.compile(r"(?<!\$)\$\{(\w+)(:-[^{}]*)?\}")
MAX_WEIGHT = 10**9 - 1
SHARE_MEASURES = ("weight", "rpm", "tpm")

_RATE_LIMITS = {"rpm": "requests_per_minute", "tpm": "tokens_per_minute"}
# LiteLLM lets one of these prefixes before a model's name choose the vendor's API.
_API_CHOICE = re.compile(r"^(?:converse|invoke|responses|o_series|gpt5_series)/")
_IN_REGION = re.compile(r"([a-z]{2}(?:-[a-z]+)+-[0-9])/(.+)")
# These are Azure's serverless hosts, each of which serves one model by the chat API.
_SERVERLESS = re.compile(r"\.(?:models|inference)\.ai\.azure\.com")
_AWS_REGION_VARIABLES = ("AWS_REGION_NAME", "AWS_REGION", "AWS_DEFAULT_REGION")
_AZURE_SECRET_VARIABLES = ("AZURE_OPENAI_API_KEY", "AZURE_API_KEY", "AZURE_AD_TOKEN")
_WITH_APIS_OF_THEIR_OWN = ("anthropic", "gemini", "bedrock", "vertex")
_BEDROCK_EMBEDDERS = re.compile(r"amazon\.titan-embed|cohere\.embed")
_ENTRA_SETTINGS = ("tenant_id", "client_id", "client_secret", "azure_username", "azure_ad_token")


@dataclass(slots=True)
class Deployment:
    name: str  # The name that clients ask for.
    prefix: str  # LiteLLM's name for the provider.
    provider: Json  # The provider's settings, as our config writes them.
    model: str
    model_settings: Json  # The model's `price` and `rate`, which go under the provider's `models`.
    order: float
    # The deployment's `weight`, `rpm` and `tpm`. LiteLLM divides a name's requests by one of these.
    shares: dict[str, float]
    embeds_with: str | None  # For embeddings, the model that makes the vectors, whatever it is called here.


def read_deployment(entry: Section, shared: Section, credentials: dict[str, Any]) -> Deployment:
    """Reads one item of `model_list`, with `litellm_settings` as `shared`. Raises CannotImport."""
    entry.model = entry.text("model_name") or ""
    params = entry.section("litellm_params")
    info = entry.section("model_info")
    if (credential := params.text("litellm_credential_name")) and credential not in credentials:
        params.note("litellm_credential_name", "it is not in `credential_list`; set the provider's key and address")
    params.left = credentials.get(credential or "", {}) | params.left
    prefix, written = _prefix_and_model(params)
    model = _API_CHOICE.sub("", written)
    mode = _mode_of(info, model)
    known = FACTS["providers"].get(prefix, {})
    known = known | known.get(mode, {})
    own_address = params.text("api_base", "base_url")
    provider = present(vendor=known.get("vendor"), base_url=own_address or _implied_address(params, shared, known))
    key = params.text("api_key") or (shared.inherited("api_key") if "key" in known else None)
    match provider.get("vendor"):
        case "bedrock":
            model = _at_bedrock(params, provider, model)
        case "vertex":
            provider |= _at_vertex(params, shared, model)
        case "azure" if _SERVERLESS.search(provider["base_url"]):
            del provider["vendor"]
        case "azure":
            key = _at_azure(params, shared, provider, key)
        case "fireworks" if not {"/", "*"} & set(model):
            model = f"accounts/fireworks/{'routers' if model.endswith('-fast') else 'models'}/{model}"
        case "openai" if "//api.openai.com" not in provider.get("base_url", "//api.openai.com"):
            del provider["vendor"]  # The server is not OpenAI's, so it may have no Responses API and need no key.
            if key is None and own_address:
                params.note("api_key", f"none is given, so none is sent; LiteLLM would send {known['key']}")
                known = {}
        case "anthropic" if key is None:
            key = _anthropic_bearer_token(params, provider)
    if re.match(FACTS["other_apis"].get(provider.get("vendor"), "(?!)"), model):
        raise CannotImport("LiteLLM reaches this model by an API of the cloud's that is not spoken here")
    if written.startswith("responses/"):
        provider["dialect"] = "responses"
    if key is None and "auth" not in provider:
        key = _implied_key(params, known)
    provider |= present(keys=key) | _extras(params, provider) | read_limits(params)
    _check(entry.model, model, provider)
    _note_if_unserved(info, mode, provider.get("vendor"), model)
    base_model = str(info.left.get("base_model") or params.left.get("base_model") or model).rpartition("/")[2]
    shares = _shares(params, entry, info)
    price = read_price(params, info, provider.get("vendor"), model)
    order = params.number("order") or 0
    embeds_with = base_model if mode == "embedding" else None
    return Deployment(entry.model, prefix, provider, model, _model_settings(price, shares), order, shares, embeds_with)


def _implied_address(params: Section, shared: Section, known: Json) -> str | None:
    """Returns the address that LiteLLM would use for a deployment with no `api_base`, or None for our preset's."""
    if known.get("shares_address") and (address := shared.inherited("api_base")):
        return address
    return params.from_variables("api_base", known.get("addresses", ())) or known.get("base_url")


def _implied_key(params: Section, known: Json) -> str | None:
    """Returns a reference to the key that LiteLLM would send for a deployment with no `api_key`, if any."""
    if key := params.reading.secret_from(known.get("keys", ())):
        return key
    return params.reading.variable(known["key"]) if "key" in known else None


def _anthropic_bearer_token(params: Section, provider: Json) -> str | None:
    """Returns a reference to ANTHROPIC_AUTH_TOKEN if LiteLLM would send it, and sets `auth` to match."""
    if params.reading.environment.first_set(["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"]) != "ANTHROPIC_AUTH_TOKEN":
        return None
    provider["auth"] = {"header": "Authorization"}
    return params.reading.variable("ANTHROPIC_AUTH_TOKEN")


def _prefix_and_model(params: Section) -> tuple[str, str]:
    model = params.text("model") or ""
    if variable := VARIABLE.fullmatch(model):
        model = os.environ.get(variable[1], "")
        if not model:
            raise CannotImport(f"its provider is in the variable {variable[1]}; set that, and import again")
        params.note("model", f"taken from the variable {variable[1]} as it is now")
    named = params.text("custom_llm_provider")
    if model == "*" and not named and not params.left.keys() & {"api_base", "base_url"}:
        raise CannotImport("`*` stands for every provider; list those that you use, as in `openai/*`, and import again")
    prefix, slash, rest = model.partition("/")
    if named:
        prefix = named
        rest = model.removeprefix(f"{named}/")
    elif not slash or prefix not in FACTS["providers"]:
        bare = FACTS["bare_models"].items()
        fitting = (name for name, patterns in bare if any(matches(pattern, model) for pattern in patterns))
        prefix, rest = (prefix, rest) if slash else (next(fitting, ""), model)
    if prefix not in FACTS["providers"]:
        if not params.left.keys() & {"api_base", "base_url"}:
            raise CannotImport(
                "its provider is not known here; add one with a `base_url`, if it speaks a dialect of ours"
            )
        params.note("model", "its provider is not known here, and is assumed to speak OpenAI's chat API")
    return prefix, rest


def _at_bedrock(params: Section, provider: Json, model: str) -> str:
    """Adds Bedrock's region and address to `provider`, and returns the model's id."""
    in_region = _IN_REGION.fullmatch(model)
    model = params.text("model_id") or (in_region[2] if in_region else model)
    named = in_region or re.match(r"arn:[^:]+:bedrock:([^:]+):", model)
    region = params.text("aws_region_name") or (named and named[1])
    region = region or params.from_variables("aws_region_name", _AWS_REGION_VARIABLES)
    if not region:
        params.note("aws_region_name", "none is given, so it is us-west-2; LiteLLM would first try AWS's profile")
        region = "${AWS_REGION_NAME:-us-west-2}"
    address = provider.get("base_url") or params.text("aws_bedrock_runtime_endpoint")
    address = address or params.from_variables("aws_bedrock_runtime_endpoint", ["AWS_BEDROCK_RUNTIME_ENDPOINT"])
    provider |= present(region=region, base_url=address)
    return model


def _at_vertex(params: Section, shared: Section, model: str) -> Json:
    def setting(name: str, default: str) -> str:
        written = params.text(f"vertex_{name}", f"vertex_ai_{name}") or shared.inherited(f"vertex_{name}")
        variables = [f"VERTEXAI_{name.upper()}", f"VERTEX_{name.upper()}"]
        return written or params.from_variables(f"vertex_{name}", variables) or default

    return present(
        project=setting("project", "${VERTEXAI_PROJECT}"),
        region=setting("location", "${VERTEXAI_LOCATION:-us-central1}"),
        # Vertex serves other makers' models, such as meta/NAME, by OpenAI's API.
        dialect="openai" if "/" in model else None,
    )


def _at_azure(params: Section, shared: Section, provider: Json, key: str | None) -> str | None:
    """Sets Azure's address and way of authenticating in `provider`, and returns the key, if there is one."""
    address, _, query = provider["base_url"].partition("?")
    if query:
        params.note("api_base", "its query is left out; Azure's v1 API has no versions")
    resource = re.sub(r"((?<!/)/openai(/.*)?|/models(/chat/completions)?)?/*$", "", address, count=1)
    if "/anthropic" in resource:
        provider["vendor"] = "anthropic"
    else:
        provider["base_url"] = f"{resource}/openai/v1"
    if key is None and not str(params.left.get("azure_ad_token", "oidc/")).startswith("oidc/"):
        provider["auth"] = {"header": "Authorization"}
        return params.text("azure_ad_token")
    if key is None and params.reading.environment.first_set(_AZURE_SECRET_VARIABLES) == "AZURE_AD_TOKEN":
        provider["auth"] = {"header": "Authorization"}
        return params.reading.variable("AZURE_AD_TOKEN")
    if key is None and (params.left.keys() & _ENTRA_SETTINGS or shared.left.get("enable_azure_ad_token_refresh")):
        provider["auth"] = "entra"
    return key


def _extras(params: Section, provider: Json) -> Json:
    headers = (params.take("extra_headers", dict) or {}) | (params.take("headers", dict) or {})
    organization = params.text("organization")
    if provider.get("vendor") == "openai":
        organization = organization or params.reading.secret_from(["OPENAI_ORGANIZATION"])
    headers |= present(**{"OpenAI-Organization": organization})
    speaks_chat = provider.get("vendor") not in _WITH_APIS_OF_THEIR_OWN
    return present(headers=headers or None, body=params.take("extra_body", dict) if speaks_chat else None)


def read_limits(section: Section) -> Json:
    """Returns our timeouts, retries and `max_streams` for one deployment, or the defaults for all.

    For a stream, LiteLLM's timeout covers only the wait for its start, so it becomes `first_byte` and `first_token`.
    """
    whole = section.number("timeout", 0.001, 7 * DAY) or section.number("request_timeout", 0.001, 7 * DAY)
    start = section.number("stream_timeout", 0.001, 7 * DAY) or whole
    waits = present(first_byte=start, first_token=start, response=whole)
    retries = [section.number(name, most=20) for name in ("num_retries", "max_retries")]
    return present(
        timeouts={name: f"{seconds}s" for name, seconds in waits.items()} or None,
        retries=next((int(count) for count in retries if count is not None), None),
        max_streams=section.number("max_parallel_requests", 1) if section.model else None,
    )


def _shares(*sections: Section) -> dict[str, float]:
    """Reads `weight`, `rpm` and `tpm`, each from the first section that has it. A missing one is 0."""
    shares = {}
    for measure in SHARE_MEASURES:
        values = [section.number(measure, most=MAX_WEIGHT) for section in sections]
        shares[measure] = round(next(filter(None, values), 0), 4)
    return shares


def _model_settings(price: Json | None, shares: dict[str, float]) -> Json:
    rate = {ours: int(shares[theirs]) for theirs, ours in _RATE_LIMITS.items() if shares[theirs] >= 1}
    return present(price=price, rate=rate or None)


def _mode_of(info: Section, model: str) -> str:
    """Returns the deployment's `mode`, such as chat. If none is given, we guess it from the model's name."""
    guesses = (mode for mode, pattern in FACTS["modes"].items() if re.search(pattern, model, re.IGNORECASE))
    return info.text("mode") or next(guesses, "chat")


def _note_if_unserved(info: Section, mode: str, vendor: str | None, model: str) -> None:
    if mode in ("chat", "responses"):
        return
    if mode not in FACTS["modes"]:
        info.note("mode", "this kind of call is served only by a route with `path`")
    elif mode == "embedding":
        if vendor == "bedrock" and not _BEDROCK_EMBEDDERS.search(model):
            info.note("mode", "of Bedrock's embedding models, only Titan's and Cohere's are served")
    elif vendor in _WITH_APIS_OF_THEIR_OWN:
        info.note("mode", "this kind of call is not translated, so its provider must speak OpenAI's API")


def _check(name: str, model: str, provider: Json) -> None:
    """Raises CannotImport if our config reader would refuse the provider.

    Each deployment is checked alone, so that one odd deployment does not spoil the whole file.
    """
    for text in name, model:
        if not text or "," in text or not text.isprintable():
            raise CannotImport("`model_name` and `model` must each be one name, with no comma")
    # The check uses a dummy key in place of a cloud's identity, since the cloud's library may not be installed here.
    trial = {"keys": "key"} | {setting: value for setting, value in provider.items() if value != "entra"}
    if "base_url" in trial:
        trial["base_url"] = re.sub(rf"^{VARIABLE.pattern}", "http://127.0.0.1", trial["base_url"])
    text = VARIABLE.sub(
        "80" if "base_url" in trial and "region" not in trial else "any", json.dumps(trial, default=str)
    )
    source = Source(Path(os.devnull), {})
    try:
        read_provider("trial", parse(text, "", source), *_readers())
    except ConfigError as error:
        raise CannotImport(str(error).partition(": ")[2]) from None


@functools.cache
def _readers() -> tuple[Presets, Origins]:
    return Presets.read(Source(Path(os.devnull), {})), Origins()
