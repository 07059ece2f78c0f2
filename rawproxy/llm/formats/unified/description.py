"""Describes /v1/stream to the rest of the gateway."""

from rawproxy.llm.formats.chat.read_request import read
from rawproxy.llm.formats.common.description import Api
from rawproxy.llm.formats.unified.encode import UnifiedEncoder, error_body
from rawproxy.llm.formats.unified.read_request import check

UNIFIED_API = Api("openai", check, read, UnifiedEncoder, error_body)
