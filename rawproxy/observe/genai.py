"""Names operations and vendors as OpenTelemetry's GenAI convention does, for both metrics and traces."""

import re
from typing import NamedTuple

from rawproxy.config.schema import Provider

# The key is the end of a request's path, so that the client's prefix does not matter. Any other path counts as chat.
_OPERATIONS = {
    "chat/completions": "chat",
    "completions": "text_completion",
    "embeddings": "embeddings",
    "embedContent": "embeddings",
    "batchEmbedContents": "embeddings",
    "audio/speech": "speech",
    "audio/transcriptions": "transcription",
    "audio/translations": "translation",
    "images/generations": "image_generation",
    "images/edits": "image_edit",
    "moderations": "moderation",
    "realtime": "realtime",
    "generateContent": "generate_content",
    "streamGenerateContent": "generate_content",
    "rerank": "rerank",
    "count_tokens": "count_tokens",
    "countTokens": "count_tokens",
    "input_tokens": "count_tokens",
    "compact": "compact",
}
_ENDING = re.compile(f"[/:]({'|'.join(_OPERATIONS)})/?$")
# These are the convention's names for vendors, where they differ from ours.
_SYSTEMS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


class VendorServer(NamedTuple):
    system: str = ""
    address: str = ""
    port: str = ""


def operation_of(path: str) -> str:
    return _OPERATIONS[found[1]] if (found := _ENDING.search(path)) else "chat"


def server_of(provider: Provider, replica: str = "") -> VendorServer:
    """Returns the vendor's name and the address of a replica, or of the provider if no replica is given.

    The address is left empty for a provider that lists replicas, since it has no single one.
    """
    dialect = provider.dialect_at(replica, next(iter(provider.dialects)))
    vendor = dialect.profile.vendor or next(iter(provider.dialects))
    system = _SYSTEMS.get(vendor, vendor)
    address = dialect.origin.destination
    if provider.replicas and not replica:
        return VendorServer(system)
    return VendorServer(system, address.host, str(address.port or ""))
