"""Every dialect, by the name that a config gives it."""

from rawproxy.llm.formats.bedrock.description import BEDROCK_DIALECT
from rawproxy.llm.formats.chat.description import CHAT_DIALECT
from rawproxy.llm.formats.custom.description import CUSTOM_DIALECT
from rawproxy.llm.formats.dashscope.description import DASHSCOPE_DIALECT
from rawproxy.llm.formats.gemini.description import GEMINI_DIALECT
from rawproxy.llm.formats.messages.clouds import AT_BEDROCK, AT_VERTEX
from rawproxy.llm.formats.messages.description import MESSAGES_DIALECT
from rawproxy.llm.formats.ollama.description import OLLAMA_DIALECT
from rawproxy.llm.formats.responses.description import RESPONSES_DIALECT

DIALECTS = {
    dialect.name: dialect
    for dialect in (
        CHAT_DIALECT,
        RESPONSES_DIALECT,
        MESSAGES_DIALECT,
        GEMINI_DIALECT,
        DASHSCOPE_DIALECT,
        OLLAMA_DIALECT,
        CUSTOM_DIALECT,
        BEDROCK_DIALECT,
        AT_BEDROCK,
        AT_VERTEX,
    )
}
