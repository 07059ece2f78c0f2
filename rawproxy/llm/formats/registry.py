"""Every dialect, by name."""

from rawproxy.llm.formats import custom, dashscope, ollama
from rawproxy.llm.formats.bedrock import write_request as bedrock
from rawproxy.llm.formats.chat import decode as openai
from rawproxy.llm.formats.gemini import decode as gemini
from rawproxy.llm.formats.messages import clouds as anthropic_clouds
from rawproxy.llm.formats.messages import decode as anthropic
from rawproxy.llm.formats.responses import decode as responses

DIALECTS = {
    dialect.name: dialect
    for dialect in (
        openai.DIALECT,
        responses.DIALECT,
        anthropic.DIALECT,
        gemini.DIALECT,
        dashscope.DIALECT,
        ollama.DIALECT,
        custom.DIALECT,
        bedrock.DIALECT,
        anthropic_clouds.AT_BEDROCK,
        anthropic_clouds.AT_VERTEX,
    )
}
