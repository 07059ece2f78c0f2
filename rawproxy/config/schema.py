"""A loaded config: checked, with presets and defaults merged in. The values here are the built-in ones."""

import ssl
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

from rawproxy.config.costs import Prices
from rawproxy.llm.errors.failure import Code
from rawproxy.llm.patterns import matches, wild_part
from rawproxy.llm.profile import Profile
from rawproxy.net.address import Address, Origin

KIB = 1024
MIB = 1024 * KIB
_DAY_S = 86400
_FIRST_UNIX_DAY = date(1970, 1, 1).toordinal()
MAX_PRIORITY = 1000

FileContents = Mapping[Path, bytes]


@dataclass(frozen=True, slots=True)
class Timeouts:
    """The timeouts, in seconds. docs/configuration.md says when each starts and ends."""

    connect: float = 5
    first_byte: float = 10
    first_token: float = 600
    idle: float = 60
    stall: float = 600
    response: float = 600
    queue: float = 30


@dataclass(frozen=True, slots=True)
class Flush:
    mode: str = "coalesce"  # One of coalesce, smooth or off.
    max_chars: int = 4
    max_wait: float = 0.05
    max_lag: float = 1
    tick: str = "auto"  # Whether reads are batched: auto, always or never.


@dataclass(frozen=True, slots=True)
class Settings:
    timeouts: Timeouts = Timeouts()
    flush: Flush = Flush()
    retries: int = 2
    heartbeat: float | None = 15
    adapt: bool = True  # If true, a request that the vendor refuses is repaired and sent again.
    # If true, cache marks are added to a translated request that has none, where its target needs them.
    cache: bool = True
    retry_first: int = 0  # How many times a target is retried before the next one is tried.


@dataclass(frozen=True, slots=True)
class Limits:
    head: int = 64 * KIB
    body: int = 32 * MIB
    bodies: int = 256 * MIB  # The most bytes that all requests and answers may hold in memory together.
    responses: int = 64 * MIB  # The most bytes that all stored responses may take together.
    event: int = 16 * MIB
    connections: int = 50_000
    head_timeout: float = 30
    send_timeout: float = 60


@dataclass(frozen=True, slots=True)
class Listener:
    address: Address
    tls: ssl.SSLContext | None = None


@dataclass(frozen=True, slots=True)
class Auth:
    """Where a key goes: in a query parameter if one is named, else in a header."""

    header: str = "Authorization"
    prefix: str = "Bearer "
    query: str | None = None


@dataclass(frozen=True, slots=True)
class ProviderDialect:
    """Where and how a provider speaks one dialect."""

    origin: Origin
    # The base path, with no trailing slash, since the dialect appends to it. For `custom` it is the whole path.
    path: str
    query: str  # The query of `base_url`, without its question mark.
    auth: Auth
    profile: Profile


@dataclass(frozen=True, slots=True)
class Identity:
    """The identity that this process has at a cloud, whose library hands out short-lived credentials for it."""

    cloud: str  # One of aws, google or azure. The package extra to install has the same name.
    scope: str  # The OAuth scope to request tokens for. At AWS, it is the region.


@dataclass(frozen=True, slots=True)
class Rate:
    """A vendor's rate limit for each key. All the models that match one entry under `models` share the limit."""

    name: str  # The entry's pattern, as it is written.
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


@dataclass(frozen=True, slots=True)
class Provider:
    name: str
    dialects: Mapping[str, ProviderDialect]  # Keyed by the dialect's name, in order of preference.
    # A provider with no keys either has a cloud `identity` or needs no auth.
    keys: tuple[str, ...] = field(default=(), repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Maps each replica's name to the dialects at that replica's address.
    replicas: Mapping[str, Mapping[str, ProviderDialect]] = field(default_factory=dict)
    discover: str | None = None  # A host name. Each IP address that it resolves to is a replica.
    max_streams: int | None = None  # The most requests that each replica may serve at once.
    identity: Identity | None = None
    prices: Prices = field(default_factory=Prices)
    # The vendor's rate limits, each with its pattern of model names. The most specific pattern comes first.
    rates: tuple[tuple[str, Rate], ...] = ()

    # Caches the unchanging start of the HTTP heads that are sent to this provider. The cache is kept here so that a
    # reload discards it with the provider.
    known_heads: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    profiles: Mapping[str, Profile] = field(init=False, repr=False, compare=False)  # Each dialect's profile.

    def __post_init__(self) -> None:
        object.__setattr__(self, "profiles", {name: dialect.profile for name, dialect in self.dialects.items()})

    def rate_for(self, model: str) -> Rate | None:
        for pattern, rate in self.rates:
            if matches(pattern, model.lower()):
                return rate
        return None

    @property
    def has_replicas(self) -> bool:
        return bool(self.replicas or self.discover)

    def dialect_at(self, replica: str, name: str) -> ProviderDialect:
        """Returns where and how one replica speaks a dialect.

        A discovered replica is named by its IP address. For a provider without replicas, `replica` is empty.
        """
        dialect = self.replicas.get(replica, self.dialects)[name]
        return replace(dialect, origin=dialect.origin.at(replica)) if self.discover and replica else dialect


@dataclass(frozen=True, slots=True)
class Target:
    provider: Provider
    model: str | None  # None means that the target is sent the model that the client asked for.
    settings: Settings
    weight: float | None = None  # In a priority group, either every target has a weight or none has.
    strips: str | None = None  # With `strip_prefix`, the route's pattern. The target is sent only what its `*` matched.

    # The target's name in metrics. It never holds a name that a client chose, so the set of labels is bounded.
    label: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "label", f"{self.provider.name}/{self.model or '*'}")

    def model_for(self, asked: str) -> str:
        return self.model or (self.strips and wild_part(self.strips, asked)) or asked


@dataclass(frozen=True, slots=True)
class ModelRoute:
    model: str  # A name, in which `*` stands for any run of characters.
    targets: tuple[tuple[Target, ...], ...]  # The priority groups, in order of preference.
    drop: frozenset[str] = frozenset()  # These server tools are removed from requests.
    missing_keys: tuple[str, ...] = ()  # The variables that would give keys to the targets that were left out.
    balance: str = "least_streams"  # Either least_streams or affinity.
    hedge: float | None = None  # After this many seconds without output, a second attempt starts.
    resume: bool = False
    # The seconds for which an answer to a ticket is kept for a disconnected browser to come back.
    reconnect: float | None = None
    failover_on: frozenset[Code] = frozenset()  # The further failures after which the next target is tried.
    first_model: str | None = None  # The model that the first target in `to` names, even if that one was left out.
    # True if all its targets give compatible embeddings, even where their models' names differ.
    same_vectors: bool = False

    # True if the route has one target, with at most one key and no replicas. Only then do the vendor's rate limits
    # describe the whole route, so that they can be passed on to clients.
    has_one_account: bool = field(init=False)

    def __post_init__(self) -> None:
        providers = [target.provider for group in self.targets for target in group]
        has_one = len(providers) == 1 and len(providers[0].keys) <= 1 and not providers[0].has_replicas
        object.__setattr__(self, "has_one_account", has_one)


@dataclass(frozen=True, slots=True)
class PathRoute:
    prefix: str  # The prefix has no trailing slash, so a route for the root has an empty one.
    origin: Origin
    path: str | None  # Replaces the prefix in the upstream's URL, and has no trailing slash. None keeps the prefix.
    settings: Settings
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    clients: frozenset[str] | None = None  # None lets everyone in.


@dataclass(frozen=True, slots=True)
class Tunnel:
    listeners: tuple[Listener, ...]
    to: Address
    connect_timeout: float = 5


@dataclass(frozen=True, slots=True)
class Quota:
    requests_per_minute: int | None = None
    tokens_per_day: int | None = None
    streams: int | None = None
    tokens_per_month: int | None = None
    cost_per_day: Decimal | None = None  # Costs are in US dollars.
    cost_per_month: Decimal | None = None
    tokens_per_minute: int | None = None

    @property
    def limits_cost(self) -> bool:
        return bool(self.cost_per_day or self.cost_per_month)

    @property
    def has_budget(self) -> bool:
        """Whether the quota limits the tokens or the cost of a day or a month."""
        return bool(self.tokens_per_day or self.tokens_per_month) or self.limits_cost


@dataclass(frozen=True, slots=True)
class Users:
    """How a client names the person or job behind each request, and what each of them may spend."""

    # The header that names the user, in lower case. If None, the name is read from the request's body.
    header: str | None = None
    quota: Quota = Quota()


@dataclass(frozen=True, slots=True)
class Client:
    name: str
    tokens: tuple[str, ...] = field(repr=False)
    models: tuple[str, ...] | None = None  # Patterns of the models that the client may use. None allows all.
    quota: Quota = Quota()
    priority: int = 0  # In a queue, requests of a client with a higher priority go first.
    token_hashes: tuple[str, ...] = field(default=(), repr=False)  # The SHA-256 of further tokens, in hex.
    expires: date | None = None  # The last day on which its tokens work, in UTC.
    users: Users | None = None

    @property
    def quotas(self) -> tuple[Quota, ...]:
        """The client's own quota, and the quota for each of its users if it has `users`."""
        return (self.quota, self.users.quota) if self.users else (self.quota,)

    @property
    def limits_cost(self) -> bool:
        return any(quota.limits_cost for quota in self.quotas)

    @property
    def limits_spending(self) -> bool:
        """Whether the client or its users have any quota of tokens or cost."""
        return any(quota.has_budget or quota.tokens_per_minute for quota in self.quotas)

    def has_expired(self, now: float) -> bool:
        """Whether the client's last day has passed. `now` is in seconds since the epoch."""
        return self.expires is not None and now // _DAY_S > self.expires.toordinal() - _FIRST_UNIX_DAY

    def has_access(self, now: float) -> bool:
        """Says whether any of its tokens still works."""
        return bool(self.tokens or self.token_hashes) and not self.has_expired(now)


@dataclass(frozen=True, slots=True)
class Outline:
    """How the config's file is written. A reload uses it to tell an edit from a file that is only half written."""

    inode: int = 0  # The file's inode, which stays the same when the file is rewritten in place.
    # The names of the settings of each client and provider, by section and name, as in ("clients", "web").
    settings: Mapping[tuple[str, str], frozenset[str]] = field(default_factory=dict)
    open_end: tuple[str, ...] = ()  # The last section and entry, to which lines added at the end would belong.


@dataclass(frozen=True, slots=True)
class Tracing:
    endpoint: str | None = None  # The collector's whole URL. If None, the OTEL_* variables give the URL.


@dataclass(frozen=True, slots=True)
class Responses:
    """How translated answers of the Responses API are stored."""

    keep: float | None = 3600  # The seconds for which a response is kept after its last use. None stores nothing.
    shared: bool = False  # If true, responses are kept in the `store`, and not in the instance's memory.


@dataclass(frozen=True, slots=True)
class Config:
    listeners: tuple[Listener, ...] = (Listener(Address("127.0.0.1", 8080)),)
    admin: Listener | None = None
    workers: int = 1
    drain: float = 25
    store: str | None = field(default=None, repr=False)  # A Redis URL, or the absolute path of a SQLite file.
    cors: frozenset[str] = frozenset()  # Each is an origin as browsers send it, or `*`.
    anonymous: bool = False
    log_vendor_errors: bool = False
    providers: Mapping[str, Provider] = field(default_factory=dict)
    left_out: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # Providers with no key, and what to set.
    model_routes: tuple[ModelRoute, ...] = ()
    path_routes: tuple[PathRoute, ...] = ()
    tunnels: tuple[Tunnel, ...] = ()
    clients: Mapping[str, Client] = field(default_factory=dict)
    limits: Limits = Limits()
    responses: Responses = Responses()
    tracing: Tracing | None = None
    secrets: tuple[str, ...] = field(default=(), repr=False)  # Every key, token and password, to keep out of messages.
    files: tuple[Path, ...] = ()  # The config and each file that it names. A change in one causes a reload.
    token_files: Mapping[Path, str] = field(default_factory=dict, repr=False)  # Maps each token file to its token.
    revoked_files: frozenset[Path] = frozenset()  # The token files that have gone since this was loaded.
    # What each of `files` held, so that workers can load the very same config.
    contents: FileContents = field(default_factory=dict, repr=False)
    digest: str = ""  # A hash of the contents of `files`.
    outline: Outline = field(default_factory=Outline, compare=False)
    warnings: tuple[str, ...] = ()

    @property
    def short_digest(self) -> str:
        return self.digest[:12]

    def route_for(self, model: str) -> ModelRoute | None:
        for route in self.model_routes:
            if route.model == model or ("*" in route.model and matches(route.model, model)):
                return route
        return None
