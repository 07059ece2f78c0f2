"""Warnings about likely mistakes in a config. They are not errors, since the author may really have meant it."""

import os
import re
from collections.abc import Iterable, Mapping

from rawproxy.config.node import Node
from rawproxy.config.schema import ModelRoute, Provider
from rawproxy.llm.endpoints.paths import is_under
from rawproxy.llm.endpoints.table import ENDPOINTS
from rawproxy.llm.patterns import matches
from rawproxy.net.address import Address

# Matches text that looks like a file's path. A leading slash is not enough, since a key in base64 may have one too.
_PATH = (
    r"(?:file:|@/|\.{1,2}/|~/|[A-Za-z]:\\|/(?:run|etc|var|mnt|opt|srv|tmp|root|home|Users)/).*|/[a-z0-9_./-]+"
    r"|.*\.(?:key|token|txt)|(?i:(?:.*/)?(?:secret|token|key|credential)s?/.+)"
)
_VARIABLE = r"[A-Z][A-Z_]*_(?:KEY|TOKEN|SECRET)|(?i:env)[:.]\w+|%\w+%|\$[a-z_]+|\$\(\w+\)|\{\{.*\}\}"
_SECRET_MISTAKES = {
    _VARIABLE: 'looks like a variable\'s name, but is used as it stands; write "${NAME}"',
    r"<.*>|.*\.\.\.|(?i:(?:sk-)?(?:change[-_]?me|your[-_].*|x{4,}))": "looks like a placeholder; put the real one in",
    r"\".*\"|'.*'": "has quotes around it, which are used as part of it; remove them from the variable or file",
    r"[A-Z][A-Z_]*_[A-Z]+=[^=].*": "starts with NAME=, which is used as part of it; keep only what follows",
}
# These vendors' models have names such as openai/gpt-oss-120b, so a prefix is probably part of the name.
_NAMES_WITH_A_MAKER = ("openrouter", "together", "fireworks", "groq", "siliconflow", "vllm", "sglang", "ollama")
_KEY_HEADER = "^authorization$|(?:api|access|auth|subscription|functions)[-_]?key|token$|secret$"
_FIXED_ENDPOINTS = (*ENDPOINTS, "/v1/models", "/v1/tickets")
_ONLY_FOR_MODELS = (
    "retries",
    "retry_first",
    "heartbeat",
    "adapt",
    "cache",
    "first_byte",
    "first_token",
    "stall",
    "queue",
)


def warn_of_secret(node: Node, text: str) -> None:
    """Warns of a secret that looks like a path, a variable's name or a placeholder. `text` is its final value."""
    if not node.is_mapping and (re.fullmatch(_PATH, text) or os.path.isfile(node.source.folder / text)):
        fix = "write {file: PATH} to read it from that file"
        node.warn(f"a value in {node.subject} looks like a file's path, and the path itself is the secret; {fix}")
    elif mistake := next((what for form, what in _SECRET_MISTAKES.items() if re.fullmatch(form, text)), None):
        node.warn(f"a value in {node.subject} {mistake}")


def warn_of_repeats(items: Iterable[tuple[Node, str]], problem: str) -> None:
    """Warns at each node whose value an earlier one had too. Each item is a node and its value."""
    seen = set()
    for node, meaning in items:
        if meaning and meaning in seen:
            node.warn(problem)
        seen.add(meaning)


def warn_of_target_model(node: Node, model: str) -> None:
    if re.search(r"\bweight\b", model, re.IGNORECASE):
        fix = "write a priority group as [[{target: provider/model, weight: 9}, {target: other/model, weight: 1}]]"
        node.warn(f"the weight in this target is sent to the vendor as part of the model's name; {fix}")
    elif re.search(r"[\s=;|?]", model):
        fix = "write several targets as [a/m, b/m], and settings on lines of their own"
        node.warn(f"all that follows the provider in this target is sent to the vendor as the model's name; {fix}")


def warn_of_pattern(node: Node, pattern: str) -> None:
    if re.search(r"^\^|\$$|\.[*+]$|[?|]", pattern) and not re.search(r"[0-9]\.\*$", pattern):
        fix = 'write "gpt-*" for any ending, and [a, b] for several'
        node.warn(f"{pattern} looks like a regular expression, but only `*` is special in a model's name; {fix}")


def warn_of_prefix(node: Node, pattern: str, provider: str, vendor: str) -> None:
    """Warns if a route such as `openai/*` would send its prefix to the vendor, as part of the model's name."""
    prefix, mark, rest = pattern.partition("/" if "/" in pattern else ":")
    if not mark or "*" in prefix:
        return
    is_ours = prefix.lower() in (provider.lower(), vendor)
    if is_ours or (mark + rest == "/*" and vendor not in _NAMES_WITH_A_MAKER):
        fix = "add `strip_prefix: true`" if rest == "*" else f"write `to: {provider}/MODEL`"
        problem = f"{provider} is sent the model's name with {prefix}{mark} still in front"
        node.warn(f"{problem}; {fix}, or `strip_prefix: false` if its models are so named")


def endpoints_under(prefix: str) -> list[str]:
    """Returns the model endpoints under a prefix. They are matched first, so a path route never gets them."""
    return [path for path in _FIXED_ENDPOINTS if is_under(path, prefix)]


def warn_of_hidden_path(node: Node, prefix: str) -> None:
    """Warns of a path route that the model endpoints partly hide.

    The root gets no warning, since a route for it is clearly meant to take whatever is left.
    """
    if prefix and (hidden := endpoints_under(prefix)):
        fix = "give it another `path`, or a narrower one"
        node.warn(f"the route for {prefix}/ never gets {', '.join(hidden)}, as the model endpoints come first; {fix}")


def warn_of_open_path(fields: Mapping[str, Node], headers: Mapping[str, str], route: Node) -> None:
    written = fields["headers"].entries() if "headers" in fields else {}
    from_files = {name.lower() for name, node in written.items() if node.is_mapping}
    keys = [
        f"the key in {name}"
        for name, value in headers.items()
        if value in route.source.secrets or name.lower() in from_files or _is_key(name)
    ]
    added = [*keys, "your client certificate"] if "client_cert" in fields else keys
    if added and "clients" not in fields:
        fix = "add `clients: [NAME]` to the route, with a token for each under the top-level `clients`"
        route.warn(f"this route adds {added[0]} and lets everyone in, so anyone who can connect can use it; {fix}")


def _is_key(header: str) -> bool:
    return bool(re.search(_KEY_HEADER, header, re.IGNORECASE))


def warn_of_model_settings(fields: Mapping[str, Node]) -> None:
    """Warns of each setting of a path route that applies only to model routes."""
    timeouts = fields["timeouts"].entries() if "timeouts" in fields else {}
    for name, node in {**fields, **timeouts}.items():
        if name.lower() in _ONLY_FOR_MODELS:
            fix = "remove it (its timeouts are `connect`, `response` and `idle`)"
            node.warn(f"`{name}` has no effect on a path route; {fix}")


def check_for_loop(node: Node, provider: Provider, listening: Iterable[Address], routes: Iterable[ModelRoute]) -> None:
    """Raises ConfigError for a provider at our own address if a request would loop, and warns if none would."""
    has_preset_address = not any(name.lower() == "base_url" for name in node.entries())
    would_loop = any(
        has_preset_address or target.model is None or matches(route.model, target.model)
        for route in routes
        for group in route.targets
        for target in group
        if target.provider is provider
    )
    ports = {each.port for each in listening if each.port and each.host in ("127.0.0.1", "localhost", "0.0.0.0")}
    for dialects in provider.replicas.values() or [provider.dialects]:
        for address in (dialect.origin.address for dialect in dialects.values()):
            if address.host in ("127.0.0.1", "localhost") and address.port in ports:
                fix = "give it another `base_url`, or change `listen`"
                problem = f"provider {provider.name} is at {address}, where rawproxy itself listens; {fix}"
                if would_loop:
                    raise node.error(problem)
                node.warn(problem)
