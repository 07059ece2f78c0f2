"""Which route serves a model's name, and the request for one of its targets."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from rawproxy.config.schema import Client, Config, ModelRoute, Target
from rawproxy.gateway.access import may_use
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.work import MAX_INLINE_BYTES
from rawproxy.llm.adapt.server_tools import served_by
from rawproxy.llm.call import Call
from rawproxy.llm.errors.failure import Code, Failure, Refused, Repair
from rawproxy.llm.outbound import Outbound
from rawproxy.llm.profile import Profile
from rawproxy.observe.record import Record


def find_route(config: Config, client: Client | None, model: str, record: Record) -> ModelRoute:
    """One with a target. Notes in `record` how far it got. Raises Refused."""
    record.model = model
    if not may_use(client, model):
        raise Refused(Code.FORBIDDEN, f"this token may not use the model {model!r}", "model")
    route = config.route_for(model)
    if route is None:
        raise Refused(Code.MODEL_NOT_FOUND, f"no route matches the model {model!r}; GET /v1/models lists them", "model")
    record.route = route.model
    if not route.targets:
        wanted = " or ".join(route.missing_keys)
        message = f"no provider of the route {route.model!r} has a key: set {wanted}"
        raise Refused.of(Failure(Code.AUTH_FAILED, message, is_final=True))
    return route


async def parse_call(exchange: Exchange, body: bytes, headers: Mapping[str, str]) -> tuple[Call, ModelRoute]:
    """Raises Refused."""
    if len(body) > MAX_INLINE_BYTES:
        exchange.share.take(len(body))  # for the copy that comes back from the child process
    call = await exchange.gateway.work.run(len(body), exchange.endpoint.parse, body, headers)
    return call, find_route(exchange.config, exchange.client, call.model, exchange.record)


def writer_for(call: Call, route: ModelRoute, target: Target, repairs: Sequence[Repair] = ()) -> Callable[[], Outbound]:
    """A job for `Work`, which raises Refused if the target cannot carry the call."""
    served = frozenset[str]()
    if call.form not in target.provider.dialects or repairs:
        everywhere = [(_profiles(each), each.model_for(call.model)) for equals in route.targets for each in equals]
        served = served_by(everywhere, call.form)
    smooth, cache = target.settings.flush.mode == "smooth", target.settings.cache
    return partial(
        call.prepare, _profiles(target), target.model_for(call.model), route.drop, smooth, served, cache, repairs
    )


def _profiles(target: Target) -> dict[str, Profile]:
    return {name: dialect.profile for name, dialect in target.provider.dialects.items()}
