"""Which route serves a model's name, and how a request is written for one of that route's targets."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from rawproxy.config.schema import Client, Config, ModelRoute, Target
from rawproxy.gateway.access import may_use
from rawproxy.llm.adapt.server_tools import served_by
from rawproxy.llm.call import Call
from rawproxy.llm.errors.failure import Code, Failure, Refused, Repair
from rawproxy.llm.outbound import Outbound
from rawproxy.observe.record import Record


def find_route(config: Config, client: Client | None, model: str, record: Record) -> ModelRoute:
    """Returns a route that has at least one target, or raises Refused. The model and the route go in `record`."""
    record.model = model
    if not may_use(client, model):
        raise Refused(Code.FORBIDDEN, f"this token may not use the model {model!r}", "model")
    route = config.route_for(model)
    if route is None:
        raise Refused(Code.MODEL_NOT_FOUND, f"no route matches the model {model!r}; GET /v1/models lists them", "model")
    record.route = route.model
    if not route.targets:
        raise _lacks_keys(route, f"the route {route.model!r}")
    return route


def for_embeddings(route: ModelRoute, asked: str) -> ModelRoute:
    """Returns the route with only the targets of its first model. Raises Refused if all those were left out.

    Another model's vectors would look just as good, and would silently spoil whatever index they were stored in.
    """
    if route.same_vectors:
        return route
    model = replace(route.targets[0][0], model=route.first_model).model_for(asked)
    groups = [tuple(target for target in group if target.model_for(asked) == model) for group in route.targets]
    if not any(groups):
        raise _lacks_keys(route, f"the embedding model {model!r}")
    return replace(route, targets=tuple(filter(None, groups)))


def _lacks_keys(route: ModelRoute, what: str) -> Refused:
    message = f"no provider of {what} has a key: set {' or '.join(route.missing_keys)}"
    return Refused.of(Failure(Code.AUTH_FAILED, message, is_final=True))


def writer_for(call: Call, route: ModelRoute, target: Target, repairs: Sequence[Repair] = ()) -> Callable[[], Outbound]:
    """Returns a function that writes the target's request, or raises Refused if the target cannot carry the call.

    The function can be pickled, so that a large request can be written in the child process.
    """
    profiles = target.provider.profiles
    served: frozenset[str] = frozenset()
    if call.form not in profiles or repairs:
        everywhere = [(each.provider.profiles, each.model_for(call.model)) for group in route.targets for each in group]
        served = served_by(everywhere, call.form)
    settings = target.settings
    smooth = settings.flush.mode == "smooth"
    model = target.model_for(call.model)
    return partial(call.prepare, profiles, model, route.drop, smooth, served, settings.cache, repairs, settings.adapt)
