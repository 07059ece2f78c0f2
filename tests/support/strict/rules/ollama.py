"""Ollama's native chat. It pairs nothing, but its Go types and the model's template refuse some requests."""

from tests.support.strict.errors import refuse_if
from tests.support.strict.rules import compatible


def check(request):
    for message in request.body["messages"]:
        words = "json: cannot unmarshal array into Go struct field ChatRequest.messages.content of type string"
        refuse_if(not isinstance(message["content"], str), words)
        for call in message.get("tool_calls", ()):
            words = "Value looks like object, but can't find closing '}' symbol"
            refuse_if(not isinstance(call["function"]["arguments"], dict), words)
    compatible.templates(request)
