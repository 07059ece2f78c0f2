"""DashScope's native API, whose rules are those of its chat completions."""

from dataclasses import replace

from tests.support.strict.rules import chat


def check(request):
    body = request.body["parameters"] | {"messages": request.body["input"]["messages"], "stream": True}
    chat.check(replace(request, body=body))
