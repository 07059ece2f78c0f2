"""Reads the model routes and the path routes, and works out the settings that apply to each target."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

from rawproxy.config import addresses, fleet, pitfalls, values
from rawproxy.config.node import Node, suggest
from rawproxy.config.origins import ORIGIN_KEYS, Origins
from rawproxy.config.providers import ProviderEntry
from rawproxy.config.schema import ModelRoute, PathRoute, Target
from rawproxy.config.settings import SETTING_KEYS, Overrides, read_overrides, settings_from
from rawproxy.llm.patterns import matches

_MODEL_KEYS = ("model", "to", "drop", "strip_prefix", *fleet.ROUTE_OPTIONS, *SETTING_KEYS)
_PATH_KEYS = ("path", "to", "headers", "clients", *ORIGIN_KEYS, *SETTING_KEYS)


@dataclass(slots=True)
class Routes:
    providers: Mapping[str, ProviderEntry]
    clients: Collection[str]
    defaults: Overrides
    origins: Origins
    by_model: list[ModelRoute] = field(default_factory=list)
    by_path: list[PathRoute] = field(default_factory=list)
    path_nodes: list[Node] = field(default_factory=list)  # The `path` setting of each route in `by_path`, for warnings.

    def add(self, node: Node) -> None:
        kinds = {name.lower() for name in node.entries()} & {"model", "path"}
        if kinds == {"model"}:
            self._add_model_route(node.fields(_MODEL_KEYS, required=["to"]))
        elif kinds == {"path"}:
            self._add_path_route(node.fields(_PATH_KEYS, required=["to"]), node)
        else:
            # A misspelt setting is the likelier fault, so `fields` gets the first chance to raise an error.
            node.fields(dict.fromkeys(_MODEL_KEYS + _PATH_KEYS))
            raise node.error("a route needs either `model` or `path`; start each route with `- model:` or `- path:`")

    def _add_model_route(self, fields: dict[str, Node]) -> None:
        overrides = read_overrides(fields)
        missing: list[str] = []
        groups = [
            (group, _members(group)) for group in _at_least_one(fields["to"], "provider/model, or a list of these")
        ]
        targets = tuple(filter(None, [self._priority_group(*group, overrides, missing) for group in groups]))
        written = [member["target"] for _, members in groups for member in members]
        options = {name: read(fields[name]) for name, read in fleet.ROUTE_OPTIONS.items() if name in fields}
        options["first_model"] = self._provider_and_model(written[0])[1] or None
        drop = frozenset(map(values.name_in_list, fields["drop"].items())) if "drop" in fields else frozenset()
        for item in _at_least_one(fields["model"], "a model's name, or a list of these"):
            model = values.name_in_list(item)
            if earlier := next((route for route in self.by_model if matches(route.model, model)), None):
                item.warn(f"the route for {model} is never used, as {earlier.model} matches first; move it up")
            self._warn_of_names(item, written, "strip_prefix" in fields)
            own = _with_strip_prefix(targets, model, fields["strip_prefix"]) if "strip_prefix" in fields else targets
            self.by_model.append(ModelRoute(model, own, drop, tuple(dict.fromkeys(missing)), **options))
        fleet.warn_of_route(self.by_model[-1], fields)

    def _warn_of_names(self, item: Node, targets: list[Node], says_strip_prefix: bool) -> None:
        """Warns of likely mistakes in a route's model pattern and in its targets' names.

        Targets that were left out for lack of a key are checked too, so that every machine gives the same warnings.
        """
        pattern = item.text()
        sent = []
        pitfalls.warn_of_pattern(item, pattern)
        for node in targets:
            name, model = self._provider_and_model(node)
            pitfalls.warn_of_target_model(node, model)
            if not (model or says_strip_prefix):
                pitfalls.warn_of_prefix(item, pattern, name, self.providers[name].vendor)
            sent.append((node, f"{name}/{model or pattern}"))
        fix = "remove one, and use `retries` to try again or `weight` for a larger share"
        pitfalls.warn_of_repeats(sent, f"`to` has the same target twice, so one is no fallback for the other; {fix}")

    def _priority_group(
        self, group: Node, items: list[dict[str, Node]], overrides: Overrides, missing: list[str]
    ) -> tuple[Target, ...]:
        weights = fleet.weights_of(group, [item.get("weight") for item in items])
        default = None if set(weights) == {None} else 1
        targets = [
            self._target(item["target"], default if weight is None else weight, overrides, missing)
            for item, weight in zip(items, weights, strict=True)
        ]
        return tuple(filter(None, targets))

    def _provider_and_model(self, node: Node) -> tuple[str, str]:
        """Returns a target's provider and model. The model is empty if the target takes the one the client asks for."""
        name, slash, model = (part.strip() for part in node.text().partition("/"))
        if name not in self.providers:
            known = f"one of {', '.join(self.providers)}" if self.providers else "one that is listed under `providers`"
            fix = suggest(name, self.providers) or f"; write provider/model, where the provider is {known}"
            fix = "; write a weight as {target: provider/model, weight: 9}" if "weight=" in name else fix
            raise node.error(f"`to` names an unknown provider{fix}")
        if (slash and not model) or "," in model or ("*" in model and model != "*"):
            raise node.must_be(f"{name}/MODEL, or {name} alone to keep the model asked for; put several in [...]")
        return name, model.strip("*")

    def _target(self, node: Node, weight: float | None, overrides: Overrides, missing: list[str]) -> Target | None:
        """Returns the target, or None if its provider has no key.

        In that case the variables or files that would supply a key are added to `missing`.
        """
        name, model = self._provider_and_model(node)
        entry = self.providers[name]
        if entry.provider is None:
            missing += entry.missing_keys
            return None
        settings = settings_from(entry.preset | self.defaults | entry.own | overrides)
        return Target(entry.provider, model or None, settings, weight)

    def _add_path_route(self, fields: dict[str, Node], node: Node) -> None:
        prefix = _prefix(fields["path"])
        url = addresses.url(fields["to"])
        if url.query:
            raise fields["to"].error("a path route passes on the client's own query; remove the one in `to`")
        if earlier := next((route for route in self.by_path if f"{prefix}/".startswith(f"{route.prefix}/")), None):
            node.warn(f"the route for {prefix}/ is never used, as {earlier.prefix}/ matches first; move it up")
        route = PathRoute(
            prefix=prefix,
            origin=self.origins.make(url, fields, node),
            path=url.path.rstrip("/") if url.path else None,
            settings=settings_from(self.defaults | read_overrides(fields)),
            headers=values.headers(fields["headers"]) if "headers" in fields else {},
            clients=self._allowed(fields["clients"]) if "clients" in fields else None,
        )
        pitfalls.warn_of_open_path(fields, {name: text for name, text in route.headers.items() if text}, node)
        pitfalls.warn_of_model_settings(fields)
        self.by_path.append(route)
        self.path_nodes.append(fields["path"])

    def _allowed(self, node: Node) -> frozenset[str]:
        items = _at_least_one(node, "a list of clients' names; remove it to let everyone in")
        for item in items:
            if item.text() not in self.clients:
                fix = suggest(item.text(), self.clients) or "; add it under the top-level `clients`"
                raise item.error(f"`clients` names an unknown client{fix}")
        return frozenset(item.text() for item in items)


def _members(group: Node) -> list[dict[str, Node]]:
    return [
        item.fields(["target", "weight"], required=["target"]) if item.is_mapping else {"target": item}
        for item in _at_least_one(group, "provider/model")
    ]


def _with_strip_prefix(
    groups: tuple[tuple[Target, ...], ...], pattern: str, node: Node
) -> tuple[tuple[Target, ...], ...]:
    if not values.boolean(node):
        return groups
    if pattern.count("*") != 1:
        raise node.error("`strip_prefix` sends what the `*` matched, so `model` needs exactly one, as in openai/*")
    if groups and all(target.model for group in groups for target in group):
        node.warn("`strip_prefix` has no effect, as each target names its model; write the provider alone")
    return tuple(tuple(replace(target, strips=pattern) for target in group) for group in groups)


def _at_least_one(node: Node, what: str) -> list[Node]:
    if not node.items():
        raise node.must_be(what)
    return node.items()


def _prefix(node: Node) -> str:
    prefix = node.text().removesuffix("/*").rstrip("/")
    segments = unquote(prefix).split("/")
    if segments[0] or re.search("[?#*]", prefix) or {"", ".", ".."} & set(segments[1:]):
        raise node.must_be("a plain prefix that starts with a slash, such as /app/")
    return addresses.escape(prefix)
