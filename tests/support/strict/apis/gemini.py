"""Google's generateContent."""

import json

from tests.support.strict.apis.common import new_id
from tests.support.strict.conversation import Tool
from tests.support.strict.rules.gemini import canonical
from tests.support.strict.script import Call, Search, Thought, pieces
from tests.support.strict.signatures import sign


def read(conversation):
    body = canonical(conversation.body)
    conversation.said("system", body.get("systemInstruction", {}).get("parts"))
    for tool in body.get("tools", ()):
        conversation.can_search |= "googleSearch" in tool
        for each in tool.get("functionDeclarations", ()):
            schema = each.get("parametersJsonSchema") or each.get("parameters")
            conversation.tools.append(Tool(each["name"], each.get("description", ""), schema))
    for content in body["contents"]:
        for part in content["parts"]:
            if call := part.get("functionCall"):
                conversation.called(call.get("id"), call["name"], call.get("args", {}))
            elif result := part.get("functionResponse"):
                conversation.returned(result.get("id"), _result_text(result.get("response", {})), result["name"])
            elif part.get("thought"):
                conversation.thoughts.append(part.get("text", ""))
        spoken = [part for part in content["parts"] if not part.get("thought")]
        conversation.said("assistant" if content.get("role") == "model" else "user", spoken)


def _result_text(response):
    """Returns a tool result's text. Gemini takes only an object, so clients wrap a text under any name."""
    values = list(response.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else json.dumps(response, ensure_ascii=False)


def models(names):
    methods = ["generateContent", "countTokens"]
    return {"models": [{"name": f"models/{n}", "displayName": n, "supportedGenerationMethods": methods} for n in names]}


def count(tokens):
    return {"totalTokens": tokens}


def whole(conversation, answer):
    return _response(conversation, new_id(""), _parts(answer, lambda text: [text]), answer)


def documents(conversation, answer):
    """A stream's responses, each with one new part."""
    *most, last = _parts(answer, pieces)
    identity = new_id("")
    return [
        *(_response(conversation, identity, [part]) for part in most),
        _response(conversation, identity, [last], answer),
    ]


def frames(conversation, answer):
    return [b"data: %b\r\n\r\n" % json.dumps(each).encode() for each in documents(conversation, answer)]


def array_frames(conversation, answer):
    """The stream without `alt=sse`."""
    first, *rest = [json.dumps(each, indent=2).encode() for each in documents(conversation, answer)]
    return [b"[" + first, *(b",\r\n" + each for each in rest), b"]"]


def _parts(answer, split):
    parts = []
    for part in answer.parts:
        if isinstance(part, Thought):
            parts += [{"text": piece, "thought": True} for piece in split(part.text)]
        elif isinstance(part, Call):
            parts.append(
                {"functionCall": {"name": part.name, "args": part.arguments, **({"id": part.id} if part.id else {})}}
            )
        elif isinstance(part, str):
            parts += [{"text": piece} for piece in split(part)]
    parts = parts or [{"text": ""}]
    # The signature goes on the first call or, if there is none, on the last part.
    if answer.all(Call) or answer.all(Thought):
        next((part for part in parts if "functionCall" in part), parts[-1])["thoughtSignature"] = sign("gemini")
    return parts


def _response(conversation, identity, parts, ended=None):
    candidate = {"content": {"role": "model", "parts": parts}, "index": 0}
    response = {"candidates": [candidate], "modelVersion": conversation.model, "responseId": identity}
    if ended:
        usage = ended.usage
        candidate["finishReason"] = "STOP" if ended.finish == "stop" else "MAX_TOKENS"
        candidate |= {"groundingMetadata": _grounding(ended)} if ended.all(Search) else {}
        counts = {
            "promptTokenCount": usage.input,
            "cachedContentTokenCount": usage.cached,
            "candidatesTokenCount": usage.output - usage.reasoning,
            "thoughtsTokenCount": usage.reasoning,
            "totalTokenCount": usage.input + usage.output,
        }
        response["usageMetadata"] = {name: value for name, value in counts.items() if value}
    return response


def _grounding(answer):
    searches = answer.all(Search)
    supports = []
    start = 0
    for part, source in answer.with_sources():
        end = start + (len(part.encode()) if isinstance(part, str) else 0)  # Its offsets count bytes.
        if source:
            segment = {**({"startIndex": start} if start else {}), "endIndex": end, "text": part}
            supports.append({"segment": segment, "groundingChunkIndices": [searches.index(source)]})
        start = end
    return {
        "webSearchQueries": [search.query for search in searches],
        "groundingChunks": [{"web": {"uri": search.url, "title": search.title}} for search in searches],
        "groundingSupports": supports,
    }
