"""The description of Gemini's API."""

from dataclasses import replace

from rawproxy.llm.formats.common.encode import Api
from rawproxy.llm.formats.gemini.encode import ArrayEncoder, GeminiEncoder
from rawproxy.llm.formats.gemini.errors import error_body
from rawproxy.llm.formats.gemini.read_request import check, is_pinned, read, wants_thoughts
from rawproxy.llm.formats.gemini.signatures import holds_ours, scrub

API = Api("gemini", check, read, GeminiEncoder, error_body, scrub, is_pinned, holds_ours, wants_thoughts)
ARRAY_API = replace(API, encoder=ArrayEncoder)
