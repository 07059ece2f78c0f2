"""What `rawproxy check` prints: each route with the settings that will apply to it, and no secret."""

from collections.abc import Iterator
from dataclasses import asdict

from rawproxy.config.pitfalls import endpoints_under
from rawproxy.config.schema import (
    Client,
    Config,
    Listener,
    ModelRoute,
    PathRoute,
    Provider,
    ProviderDialect,
    Quota,
    Responses,
    Settings,
    Users,
)
from rawproxy.config.values import show_duration, show_size
from rawproxy.llm.endpoints.paths import hidden_by
from rawproxy.net.address import Origin


def describe(config: Config) -> str:
    """Returns the whole listing. It leaves out the warnings, which go to standard error."""
    blocks = [
        _process(config),
        *map(_provider, config.providers.values()),
        *map(_model_route, config.model_routes),
        *(_path_route(route, bool(config.model_routes)) for route in config.path_routes),
        (
            f"tunnel {_listeners(*tunnel.listeners)} -> {tunnel.to}, connect {show_duration(tunnel.connect_timeout)}"
            for tunnel in config.tunnels
        ),
        map(_client, config.clients.values()),
    ]
    return "\n\n".join(filter(None, map("\n".join, blocks)))


def _process(config: Config) -> Iterator[str]:
    yield f"listen {_listeners(*config.listeners)}"
    if config.admin:
        yield f"admin {_listeners(config.admin)}"
    yield f"workers {config.workers}, drain {show_duration(config.drain)}"
    if config.store:
        scheme, is_url, rest = config.store.partition("://")
        yield f"store {scheme}{is_url}{rest.rpartition('@')[2].partition('?')[0]}"
    if config.cors:
        yield f"cors {', '.join(sorted(config.cors))}"
    if config.model_routes:
        who = "clients with a token" if config.clients else "anyone" if config.anonymous else "this machine only"
        yield f"models are open to {who}"
    if config.responses != Responses():
        keep = config.responses.keep
        where = "the store" if config.responses.shared else "memory"
        yield f"responses are kept in {where} for {show_duration(keep)}" if keep else "responses are not kept"
    limits = config.limits
    sizes = ", ".join(
        f"{name} {show_size(getattr(limits, name))}" for name in ("head", "body", "bodies", "event", "responses")
    )
    waits = f"head_timeout {show_duration(limits.head_timeout)}, send_timeout {show_duration(limits.send_timeout)}"
    yield f"limits: {sizes}, connections {limits.connections}, {waits}"


def _listeners(*listeners: Listener) -> str:
    return ", ".join(f"{listener.address}{_tls(listener)}" for listener in listeners)


def _tls(listener: Listener) -> str:
    return "" if listener.tls is None else " (mutual TLS)" if listener.tls.verify_mode else " (TLS)"


def _url(origin: Origin, path: str) -> str:
    if origin.address.unix:
        return f"{origin.address}:{path}".removesuffix(":")
    via = f" via {origin.proxy.address}" if origin.proxy else ""
    return f"{'https' if origin.tls else 'http'}://{origin.authority}{path}{via}"


def _provider(provider: Provider) -> Iterator[str]:
    count = len(provider.keys)
    keys = f"{count} keys" if count > 1 else f"{count or 'no'} key"
    yield f"provider {provider.name}: {f'its own identity at {provider.identity.cloud}' if provider.identity else keys}"
    for name, dialect in provider.dialects.items():
        yield f"  {name} at {_dialect(dialect, bool(count))}"
    if provider.replicas:
        yield f"  {len(provider.replicas)} replicas: {', '.join(provider.replicas)}"
    if provider.discover:
        yield f"  replicas: each address of {provider.discover}"
    if provider.max_streams:
        yield f"  max_streams {provider.max_streams}{' for each replica' if provider.has_replicas else ''}"
    for rate in dict.fromkeys(rate for _, rate in provider.rates):
        limits = [f"{name} {most}" for name, most in asdict(rate).items() if name != "name" and most]
        yield f"  rate of {rate.name}, for each key: {', '.join(limits) or 'no limit'}"
    if provider.headers:
        yield f"  sets the headers {', '.join(provider.headers)}"


def _dialect(dialect: ProviderDialect, has_key: bool) -> str:
    words = [_url(dialect.origin, f"{dialect.path}?..." if dialect.query else dialect.path)]
    if has_key:
        words.append(f"key in ?{dialect.auth.query}" if dialect.auth.query else f"key in {dialect.auth.header}")
    if dialect.profile.body:
        words.append(f"sets the fields {', '.join(dialect.profile.body)}")
    return ", ".join(words)


def _model_route(route: ModelRoute) -> Iterator[str]:
    yield f"model {route.model}"
    for rank, group in enumerate(route.targets, 1):
        total = sum(target.weight or 0 for target in group)
        shared = "conversations" if route.balance == "affinity" else "requests"
        for target in group:
            share = f", {100 * (target.weight or 0) / total:.3g}% of {shared}" if total else ""
            yield f"  {rank}. {target.label}{share}"
            yield from (f"     {line}" for line in _settings(target.settings, _has_queue(target.provider)))
    if route.balance == "affinity":
        yield "  balance affinity"
    if route.hedge:
        yield f"  hedges after {show_duration(route.hedge)}"
    if route.reconnect:
        yield f"  a ticket's browser may reconnect within {show_duration(route.reconnect)}"
    if route.resume:
        yield "  resumes an answer that is cut"
    if any(target.strips for group in route.targets for target in group):
        yield "  sends only what the * matched"
    if route.same_vectors:
        yield "  sends embeddings to any of its targets"
    if route.drop:
        yield f"  drops {', '.join(sorted(route.drop))}"
    if route.missing_keys:
        yield f"  {'more targets' if route.targets else 'no target'}: set {' or '.join(route.missing_keys)}"


def _has_queue(provider: Provider) -> bool:
    return bool(provider.max_streams or provider.rates)


def _settings(settings: Settings, queues: bool) -> Iterator[str]:
    timeouts = {name: each for name, each in asdict(settings.timeouts).items() if queues or name != "queue"}
    yield "timeouts: " + ", ".join(f"{name} {show_duration(each)}" for name, each in timeouts.items())
    yield _flush(settings)
    yield f"retries {settings.retries}, heartbeat {show_duration(settings.heartbeat) if settings.heartbeat else 'off'}"
    if settings.retry_first:
        yield f"retry_first {settings.retry_first}"
    if not settings.adapt:
        yield "repairs nothing"
    if not settings.cache:
        yield "adds no cache marks"


def _flush(settings: Settings) -> str:
    flush = settings.flush
    waits = f"max_wait {show_duration(flush.max_wait)}, max_lag {show_duration(flush.max_lag)}"
    return f"flush: mode {flush.mode}, max_chars {flush.max_chars}, {waits}, tick {flush.tick}"


def _path_route(route: PathRoute, has_models: bool) -> Iterator[str]:
    yield f"path {route.prefix}/ -> {_url(route.origin, (route.prefix if route.path is None else route.path) + '/')}"
    timeouts = asdict(route.settings.timeouts)
    yield "  timeouts: " + ", ".join(
        f"{name} {show_duration(timeouts[name])}" for name in ("connect", "response", "idle")
    )
    yield f"  {_flush(route.settings)}"
    if route.headers:
        yield f"  sets the headers {', '.join(route.headers)}"
    yield f"  open to {'everyone' if route.clients is None else ', '.join(sorted(route.clients))}"
    if has_models and (taken := endpoints_under(route.prefix)):
        yield f"  never gets {', '.join(taken)}"
    if has_models and (hidden := hidden_by(route.prefix)):
        yield f"  hides the model endpoints {', '.join(hidden)}"


def _client(client: Client) -> str:
    models = "all models" if client.models is None else f"models [{', '.join(client.models)}]"
    quota = _quota(client.quota)
    users = f"\n  {_users(client.users)}" if client.users else ""
    priority = f", priority {client.priority}" if client.priority else ""
    expires = f", expires {client.expires}" if client.expires else ""
    revoked = "" if client.tokens or client.token_hashes else " (revoked)"
    return f"client {client.name}: {', '.join((models, *quota))}{priority}{expires}{revoked}{users}"


def _quota(quota: Quota) -> list[str]:
    return [f"{name} {most}" for name, most in asdict(quota).items() if most]


def _users(users: Users) -> str:
    where = f"the header {users.header}" if users.header else "the body"
    quota = ", ".join(_quota(users.quota))
    return f"users are named in {where}" + (f", each with {quota}" if quota else "")
