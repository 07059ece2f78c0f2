"""Tells a client which models it may use."""

from collections.abc import Iterator

from rawproxy.config.schema import Config, ModelRoute, Target
from rawproxy.gateway.access import may_use
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.model.plan import find_route
from rawproxy.llm.call import MAX_MODEL_CHARS
from rawproxy.llm.endpoints.model_list import describe_model, models_body
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.jsonio import dumps
from rawproxy.wire.heads import Request

_JSON = [("Content-Type", "application/json")]


async def list_models(exchange: Exchange, request: Request) -> None:
    """Lists the client's models, or describes the one that the path names.

    Any name that a route matches is described, listed or not, since providers do not list their aliases.
    """
    exchange.authenticate(request)
    model = exchange.endpoint.model
    # Google's SDKs may ask under /v1 too, so the path alone does not say which API the client speaks.
    form = "gemini" if "x-goog-api-client" in request.headers else exchange.endpoint.api.form
    if model is None:
        exchange.respond(200, _JSON, models_body(await _usable_models(exchange), form))
    elif len(model) > MAX_MODEL_CHARS or not model.isprintable():
        raise Refused(Code.MODEL_NOT_FOUND, "no model can have this name", "model")
    else:
        find_route(exchange.config, exchange.client, model, exchange.record)
        exchange.respond(200, _JSON, dumps(describe_model(model, form)))


async def _usable_models(exchange: Exchange) -> list[str]:
    """Returns the names that a route, the client's `models` or a provider spells out. A wildcard is never listed."""
    config = exchange.config
    client = exchange.client
    spelled_out = [route.model for route in config.model_routes] + list(client.models or () if client else ())
    names = [name for name in spelled_out if "*" not in name and (route := config.route_for(name)) and route.targets]
    wild = list(_wildcard_targets(config))
    lists = await exchange.gateway.provider_models.names([target for _, target in wild])
    for (route, target), listed in zip(wild, lists, strict=True):
        asked = (target.strips.replace("*", name) if target.strips else name for name in listed)
        names += [name for name in asked if config.route_for(name) is route]
    return [name for name in dict.fromkeys(names) if may_use(client, name)]


def _wildcard_targets(config: Config) -> Iterator[tuple[ModelRoute, Target]]:
    """Yields the targets that have no model of their own, and so are sent the one that the client asked for."""
    for route in config.model_routes:
        if "*" in route.model:
            yield from ((route, target) for group in route.targets for target in group if target.model is None)
