"""Turns deployments, aliases and fallbacks into providers and routes."""

import itertools
import re
from dataclasses import dataclass, field, replace
from typing import Any

from rawproxy.llm.patterns import matches, wild_part
from rawproxy.llm.request import Json, present
from rawproxy.tools.litellm.deployments import SHARE_MEASURES, Deployment
from rawproxy.tools.litellm.source import FACTS, Section

# Each kind of LiteLLM's fallbacks, and the error code that our route's `failover_on` needs in order to copy it.
_FALLBACKS = {
    "fallbacks": None,
    "context_window_fallbacks": "CONTEXT_TOO_LONG",
    "content_policy_fallbacks": "CONTENT_BLOCKED",
}


@dataclass(slots=True)
class Providers:
    """The providers made so far. Deployments with the same settings share one."""

    by_name: dict[str, Json] = field(default_factory=dict)
    _names: dict[str, str] = field(default_factory=dict)  # Each provider's name, by the text of its settings.

    def name_for(self, deployment: Deployment) -> str:
        settings = deployment.provider
        # A price or a limit belongs to one deployment, so a deployment that has any gets a provider of its own.
        stands_apart = deployment.model_settings or "max_streams" in settings
        identity = repr((settings, (deployment.model, deployment.model_settings) if stands_apart else None))
        if identity not in self._names:
            stem = settings.get("vendor") or re.sub(r"[^A-Za-z0-9_.-]", "", deployment.prefix)[:50] or "server"
            names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
            name = self._names[identity] = next(name for name in names if name not in self.by_name)
            models = {deployment.model: deployment.model_settings} if deployment.model_settings else None
            self.by_name[name] = settings | present(models=models)
        return self._names[identity]


class Routes:
    def __init__(self, deployments: list[Deployment], sections: list[Section], retries: int | None) -> None:
        """`sections` are those that may hold aliases and fallbacks. `retries` is the count for all deployments."""
        self._retries = retries
        self.providers = Providers()
        self._reading = sections[0].reading
        self._groups: dict[str, list[Deployment]] = {}
        for deployment in deployments:
            self._groups.setdefault(deployment.name, []).append(deployment)
        self._fallbacks: dict[str, dict[str, list[str]]] = {kind: {} for kind in _FALLBACKS}
        self._aliases: dict[str, str] = {}
        for section in sections:
            self._read_aliases(section)
            self._read_fallbacks(section)

    def build(self) -> list[Json]:
        """Returns the routes. Exact names come first, then the narrowest patterns, since our first match wins."""
        with_fallbacks = [name for by_name in self._fallbacks.values() for name in by_name if name != "*"]
        names = dict.fromkeys([*self._groups, *self._aliases, *with_fallbacks])
        exact = [name for name in names if "*" not in name]
        patterns = sorted((name for name in names if "*" in name), key=len, reverse=True)
        return [route for name in exact + patterns if (route := self._route(name))]

    def _read_aliases(self, section: Section) -> None:
        for setting in "model_group_alias", "model_alias_map":
            for alias, meant in (section.take(setting, dict) or {}).items():
                self._aliases[alias] = str(meant.get("model") if isinstance(meant, dict) else meant)
        for setting, default_model in FACTS["default_models"].items():
            if meant := section.text(setting):
                self._aliases[default_model] = meant

    def _read_fallbacks(self, section: Section) -> None:
        for kind, by_name in self._fallbacks.items():
            for item in section.take(kind, list) or ():
                for name, others in item.items() if isinstance(item, dict) else [("*", item)]:
                    by_name.setdefault(name, []).extend(map(str, others if isinstance(others, list) else [others]))
        if defaults := section.take("default_fallbacks", list):
            self._fallbacks["fallbacks"].setdefault("*", []).extend(map(str, defaults))

    def _serving(self, name: str) -> list[Deployment]:
        """Returns the deployments that LiteLLM would choose among for a name, with each `*` in a model filled in."""
        name = self._aliases.get(name, name)
        if name in self._groups:
            return self._groups[name]
        patterns = [pattern for pattern in self._groups if pattern.count("*") == 1 and matches(pattern, name)]
        if not patterns:
            return []
        pattern = max(patterns, key=len)
        part = wild_part(pattern, name)
        return [replace(each, name=name, model=each.model.replace("*", part)) for each in self._groups[pattern]]

    def _route(self, name: str) -> Json | None:
        own = self._serving(name)
        if not own or "," in name or not name.strip() or not name.isprintable():
            self._reading.note("aliases and fallbacks", "left out, as no deployment here serves this name", name)
            return None
        pattern, strips = self._pattern(name, own)
        usable = [each for each in own if "*" not in each.model or each.model == (strips or name)]
        if len(usable) < len(own):
            self._reading.note("model_list", "a deployment is left out, as its `*` cannot be filled in", name)
        groups = self._ranked(usable)
        own_groups = len(groups)
        failover_on = []
        for kind, code in _FALLBACKS.items():
            others = self._fallback_groups(kind, name)
            groups += [group for group in others if group not in groups]
            if code and others:
                failover_on.append(code)
                self._reading.note(kind, "these join the other fallbacks, and are tried after any failure", name)
        if not usable:
            return None
        to = groups[0] if len(groups) == 1 and isinstance(groups[0], str) else groups
        # LiteLLM uses up a name's retries before it turns to a fallback, and our `retry_first` does the same.
        retry_first = usable[0].provider.get("retries", self._retries) if len(groups) > own_groups else None
        return present(
            model=pattern,
            to=to,
            strip_prefix=bool(strips) or None,
            failover_on=failover_on or None,
            retry_first=retry_first or None,
            same_vectors=self._same_vectors(name, usable) or None,
        )

    def _same_vectors(self, name: str, own: list[Deployment]) -> bool:
        """Says whether an embedding route has targets that call one model by different names."""
        fallbacks = [each for other in self._fallback_names("fallbacks", name) for each in self._serving(other)]
        targets = [*own, *fallbacks]
        if own[0].embeds_with is None or len({each.model for each in targets}) == 1:
            return False
        if len({each.embeds_with for each in targets}) == 1:
            return True
        advice = (
            "embeddings go only to targets with the first one's model name; if all are one model, set `same_vectors`"
        )
        self._reading.note("model_list", advice, name)
        return False

    def _pattern(self, name: str, own: list[Deployment]) -> tuple[str, str]:
        """Returns the route's `model` pattern, and the deployments' pattern if a prefix must be stripped, else ""."""
        model = next((each.model for each in own if "*" in each.model), name)
        if model == name or name.count("*") != 1:
            return name, ""
        if model == "*":
            return name, model
        if name.endswith(model):
            self._reading.note("model_list", "this pattern is widened, so that the prefix alone is stripped", name)
            return f"{name.removesuffix(model)}*", model
        return name, ""

    def _fallback_names(self, kind: str, name: str) -> list[str]:
        by_name = self._fallbacks[kind]
        return by_name.get(name) or by_name.get(self._aliases.get(name, "")) or by_name.get("*") or []

    def _fallback_groups(self, kind: str, name: str) -> list[Any]:
        groups = []
        for other in self._fallback_names(kind, name):
            serving = [each for each in self._serving(other) if "*" not in each.model]
            if not serving:
                self._reading.note(kind, "left out, as no deployment here serves this name", other)
            groups += self._ranked(serving)
        return [group for at, group in enumerate(groups) if group not in groups[:at]]

    def _ranked(self, deployments: list[Deployment]) -> list[Any]:
        """Sorts deployments into priority groups by their `order`. Those without one come last."""
        orders = sorted({each.order for each in deployments}, key=lambda order: (not order, order))
        return [self._priority_group([each for each in deployments if each.order == order]) for order in orders]

    def _priority_group(self, deployments: list[Deployment]) -> Any:
        """Returns one priority group as our config writes it: a target, or a list, with weights if they differ."""
        measure = _measure_of(deployments)
        weights: dict[str, float] = {}
        for each in _as_replicas(deployments):
            name = self.providers.name_for(each)
            target = name if "*" in each.model else f"{name}/{each.model}"
            weights[target] = weights.get(target, 0) + (each.shares[measure] if measure else 1)
        if len(weights) == 1:
            return next(iter(weights))
        if len(set(weights.values())) == 1 or measure is None:
            return list(weights)
        return [{"target": target, "weight": weight} for target, weight in weights.items()]


def _measure_of(deployments: list[Deployment]) -> str | None:
    """Returns which of `weight`, `rpm` and `tpm` LiteLLM would share requests by: the first that any deployment has."""
    return next((measure for measure in SHARE_MEASURES if any(each.shares[measure] for each in deployments)), None)


def _as_replicas(deployments: list[Deployment]) -> list[Deployment]:
    """Merges deployments that differ only in their address into one, whose provider has replicas.

    Replicas share one `rate`, so deployments that each have such a limit stay apart.
    """
    first = deployments[0]
    urls = list(dict.fromkeys(each.provider.get("base_url") for each in deployments))
    alike = all(replace(each, provider=each.provider | {"base_url": urls[0]}) == first for each in deployments)
    if len(urls) > 1 and None not in urls and alike and "rate" not in first.model_settings:
        return [replace(first, provider=first.provider | {"base_url": urls})]
    return deployments
