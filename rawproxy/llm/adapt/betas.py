"""Filters Anthropic's beta flags. The clouds know only some flags, and refuse a request that has any other."""

from rawproxy.llm.adapt.draft import Draft
from rawproxy.llm.patterns import matches

BETA_HEADER = "anthropic-beta"
_CLOUD_NAMES = {"advanced-tool-use-2025-11-20": "tool-search-tool-2025-10-19"}


def drop_betas(draft: Draft) -> None:
    """Keeps only the flags that the target takes, under the names that it has for them."""
    taken = draft.traits.betas
    headers = dict(draft.written.headers)
    if taken is None or BETA_HEADER not in headers:
        return
    asked = headers.pop(BETA_HEADER).replace(",", " ").split()
    flags = [_CLOUD_NAMES.get(flag, flag) for flag in asked]
    kept = [flag for flag in flags if any(matches(pattern, flag) for pattern in taken)]
    if kept == asked:
        return
    for mark in draft.each("system.*.cache_control tools.*.cache_control messages.*.content.*.cache_control"):
        mark.pop("scope", None)  # A cache mark's `scope` needs a beta flag, which may just have been removed.
    if kept:
        headers[BETA_HEADER] = ",".join(kept)
    draft.written.headers = tuple(headers.items())
    draft.note("betas")
