"""Adds Gemini's chunks up into one response. The other way needs no code, since a whole response is a valid chunk."""

from rawproxy.llm.request import Json


def response_of(chunks: list[Json]) -> Json:
    response: Json = {}
    candidates: dict[int, Json] = {}
    parts: dict[int, list[Json]] = {}
    for chunk in chunks:
        response |= chunk
        for candidate in chunk.get("candidates") or ():
            index = candidate.get("index") or 0
            candidates[index] = candidates.get(index, {}) | candidate
            for part in (candidate.get("content") or {}).get("parts") or ():
                _add_part(parts.setdefault(index, []), part)
    for index, joined in parts.items():
        candidates[index]["content"] = {"role": "model", "parts": joined}
    return response | {"candidates": list(candidates.values())} if candidates else response


def _add_part(parts: list[Json], part: Json) -> None:
    """Appends a part, or joins its text to the last one's. A part with a signature takes no more text."""
    last = parts[-1] if parts else {}
    if (
        "text" in last
        and "text" in part
        and last.get("thought") == part.get("thought")
        and "thoughtSignature" not in last
    ):
        last |= part | {"text": last["text"] + part["text"]}
    elif part != {"text": ""} or not parts:
        parts.append(part)
