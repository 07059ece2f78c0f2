"""Corrects small flaws in a history. A client resends its history, so one flaw would fail every later request.

`plain_form.py` runs these passes as part of the last-resort repair. None changes what the model is told.
"""

import re
from typing import Any

from rawproxy.llm.adapt.caching import MAX_MARKS
from rawproxy.llm.adapt.draft import Draft, objects, slots
from rawproxy.llm.jsonio import dumps, is_object, loads
from rawproxy.llm.media import true_type

_SOURCES = "messages.*.content.*.source messages.*.content.*.content.*.source"
_DATA_URLS = (
    "messages.*.content.*.image_url.url input.*.content.*input_image.image_url input.*.output.*input_image.image_url"
)
_DATA_URL_HEAD = re.compile(r"data:([^;,]{0,100});base64,")
_SURROGATE = re.compile("[\ud800-\udfff]")


def correct_media_types(draft: Draft) -> None:
    """Sets each image's media type from its first bytes. Clients go by a file's suffix, or call every image PNG."""
    labelled = [(source, "media_type") for source in draft.each(_SOURCES) if source.get("type") == "base64"]
    labelled += [(blob, "mimeType") for blob in draft.each("contents.*.parts.*.inlineData") if "mimeType" in blob]
    for holder, label in labelled:
        stated, data = holder.get(label), holder.get("data")
        if isinstance(stated, str) and isinstance(data, str):
            if head := _DATA_URL_HEAD.match(data):  # `data` must be bare base64, so a data URL's prefix is removed.
                data = holder["data"] = data[head.end() :]
            holder[label] = true_type(stated, data)
            if head or holder[label] != stated:
                draft.note("media_types")
    for holder, key in slots(draft.body, _DATA_URLS):
        url = holder[key]
        if isinstance(url, str) and (head := _DATA_URL_HEAD.match(url)):
            data = url[head.end() :]
            if (media_type := true_type(head[1], data)) != head[1]:
                holder[key] = f"data:{media_type};base64,{data}"
                draft.note("media_types")


def correct_cache_marks(draft: Draft) -> None:
    """Removes all but the last MAX_MARKS cache marks, and shortens any long-lived mark that follows a short one.

    Anthropic refuses both faults. The last marks are kept because they cover the longest prefixes.
    """
    if draft.form != "anthropic":
        return
    # The objects are listed in the order in which Anthropic reads them. The body comes last, since a mark on the whole
    # request stands for one at its end.
    holders = [*draft.each("tools.* system.*"), *_blocks_in_order(draft), draft.body]
    marked = [holder for holder in holders if isinstance(holder.get("cache_control"), dict)]
    for holder in marked[:-MAX_MARKS]:
        del holder["cache_control"]
        draft.note("cache_marks")
    may_be_long = True
    for holder in marked[-MAX_MARKS:]:
        mark = holder["cache_control"]
        if mark.get("ttl") in (None, "5m"):
            may_be_long = False
        elif not may_be_long:
            del mark["ttl"]
            draft.note("cache_marks")


def _blocks_in_order(draft: Draft) -> list[Any]:
    blocks = draft.each("messages.*.content.*")
    return [each for block in blocks for each in (*objects(block, "content.*"), block)]


def make_results_text(draft: Draft) -> None:
    """Turns each tool result of a chat request into a string, where it is plain text blocks or bare JSON.

    Many servers take a result only as a string, but some clients send the tool's JSON as it is.
    """
    for turn in draft.each("messages.*") if draft.form == "openai" else ():
        content = turn.get("content")
        if turn.get("role") != "tool" or isinstance(content, str | None):
            continue
        parts = content if isinstance(content, list) else [content]
        if all(map(_is_bare_text, parts)):
            turn["content"] = "\n\n".join(part["text"] for part in parts)
        elif not any(isinstance(part, dict) and "type" in part for part in parts):
            turn["content"] = dumps(content).decode()
        else:
            continue
        draft.note("results")


def _is_bare_text(part: Any) -> bool:
    return isinstance(part, dict) and part.keys() == {"type", "text"} and isinstance(part["text"], str)


def complete_items(draft: Draft) -> None:
    """Restores a reasoning item's empty `summary`, and turns a tool search's `arguments` back into an object.

    Clients and gateways that store a Response's items may drop an empty list, or store all arguments as text.
    """
    if draft.form != "responses":
        return
    for item in draft.each("input.*reasoning"):
        if item.get("summary") is None:
            item["summary"] = []
            draft.note("items")
    for item in draft.each("input.*tool_search_call"):
        arguments = item.get("arguments")
        # A function call's arguments are text, but a tool search's must be an object.
        if isinstance(arguments, str) and is_object(arguments):
            item["arguments"] = loads(arguments.encode(errors="backslashreplace"))
            draft.note("items")


def replace_lone_surrogates(draft: Draft) -> None:
    """Replaces each lone surrogate with U+FFFD, since many servers refuse one as bad JSON.

    A client leaves a lone surrogate when it shortens a text in the middle of an emoji.
    """
    holders: list[Any] = [draft.body]
    while holders:
        holder = holders.pop()
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(value, dict | list):
                holders.append(value)
            elif isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
                holder[key] = _SURROGATE.sub("\ufffd", value)
                draft.note("surrogates")
