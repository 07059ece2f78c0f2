"""Reads the usage of a whole answer that passes to the client unchanged."""

from typing import Any

from rawproxy.llm.events import Usage
from rawproxy.llm.formats.common.decode import count
from rawproxy.llm.formats.common.usage import chat_usage, gemini_usage, messages_usage, responses_usage


def usage_of(document: Any) -> Usage | None:
    """Returns the usage in an answer of any API that we relay. The APIs are told apart by the names of the counts."""
    if not isinstance(document, dict):
        return None
    if isinstance(document.get("usageMetadata"), dict):
        return gemini_usage(document)
    usage = document.get("usage")
    if not isinstance(usage, dict):
        return None
    if "prompt_tokens" in usage:
        return chat_usage(document, usage)
    if "input_tokens" in usage:
        return responses_usage(document) if "total_tokens" in usage else messages_usage(document)
    return Usage(count(usage, "total_tokens"), 0)
