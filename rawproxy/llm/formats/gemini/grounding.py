"""Writes what a vendor's own tools found, and its log probabilities, in Gemini's form."""

from typing import Any

from rawproxy.llm.events import Citation, CodeRun, Search, Source
from rawproxy.llm.request import Json, present

MAX_QUOTED_CHARS = 2000  # Each citation repeats the text that it supports, up to this many characters.


def grounding_metadata(searches: list[Search], citations: list[Citation], text: str) -> Json:
    """Returns searches and citations as Gemini's `groundingMetadata`. `text` is the whole answer."""
    sources = [*(citation.source for citation in citations), *(each for search in searches for each in search.sources)]
    by_url: dict[str, Source] = {}
    for source in sources:
        by_url.setdefault(source.url, source)
    indexes = {url: at for at, url in enumerate(by_url)}
    offsets = _byte_offsets(text, {edge for citation in citations for edge in (citation.start, citation.end)})
    supports = [
        {"segment": _segment(citation, text, offsets), "groundingChunkIndices": [indexes[citation.source.url]]}
        for citation in citations
    ]
    return present(
        webSearchQueries=[search.query for search in searches if search.query] or None,
        groundingChunks=[{"web": {"uri": url, "title": source.title}} for url, source in by_url.items()] or None,
        groundingSupports=supports or None,
    )


def _segment(citation: Citation, text: str, offsets: dict[int, int]) -> Json:
    quoted = text[citation.start : min(citation.end, citation.start + MAX_QUOTED_CHARS)]
    return {"startIndex": offsets[citation.start], "endIndex": offsets[citation.end], "text": quoted}


def _byte_offsets(text: str, edges: set[int]) -> dict[int, int]:
    """Maps each offset in characters to its offset in bytes of UTF-8, which is what Google counts."""
    offsets = {}
    last = size = 0
    for edge in sorted(edges):
        size += len(text[last:edge].encode(errors="replace"))
        offsets[edge] = size
        last = edge
    return offsets


def code_parts(run: CodeRun) -> list[Json]:
    outcome = "OUTCOME_FAILED" if run.failed else "OUTCOME_OK"
    return [
        {"executableCode": {"language": "PYTHON", "code": run.code}},
        {"codeExecutionResult": {"outcome": outcome, "output": run.output}},
    ]


def logprobs_result(tokens: list[dict[str, Any]]) -> Json:
    def candidate(token: dict[str, Any]) -> Json:
        return {"token": token.get("token"), "logProbability": token.get("logprob")}

    return {
        "chosenCandidates": [candidate(token) for token in tokens],
        "topCandidates": [{"candidates": list(map(candidate, token.get("top_logprobs") or ()))} for token in tokens],
    }
