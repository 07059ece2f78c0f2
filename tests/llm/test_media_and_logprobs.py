"""Sound, video and documents on their way in; logprobs and code that a vendor ran on their way back."""

import base64
import json

import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from rawproxy.llm.errors.failure import Refused
from tests.llm.drive import CHAT, HELLO, MESSAGES, RESPONSES, answer, named, sent
from tests.llm.vendor_types import CHECKS
from tests.support import captures
from tests.support.vendor import DONE, finish, sse

NOTES = base64.b64encode(b"Some notes").decode()
SOUND = {"type": "input_audio", "input_audio": {"data": "SUQz", "format": "mp3"}}
VIDEO = {"type": "video_url", "video_url": {"url": "https://example.com/a.webm"}}
TEXT_FILE = {"type": "file", "file": {"filename": "a.txt", "file_data": NOTES}}
LINKED = {"type": "document", "source": {"type": "url", "url": "https://example.com/a"}}
AUDIO_URL = {"type": "input_audio", "audio_url": "data:audio/wav;base64,UklG"}


def user_sends(path, part):
    return {"input" if path == RESPONSES else "messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("path", "part", "dialect", "vendor", "expected"),
    [
        (CHAT, SOUND, "gemini", "", {"inlineData": {"mimeType": "audio/mpeg", "data": "SUQz"}}),
        (CHAT, SOUND, "dashscope", "", {"audio": "data:audio/mp3;base64,SUQz"}),
        (RESPONSES, AUDIO_URL, "openai", "", {"type": "input_audio", "input_audio": {"data": "UklG", "format": "wav"}}),
        (CHAT, VIDEO, "gemini", "", {"fileData": {"mimeType": "video/webm", "fileUri": "https://example.com/a.webm"}}),
        (CHAT, VIDEO, "dashscope", "", {"video": "https://example.com/a.webm"}),
        (CHAT, TEXT_FILE, "anthropic", "", {"type": "text", "media_type": "text/plain", "data": "Some notes"}),
        (CHAT, TEXT_FILE, "ollama", "", "Some notes"),
        (MESSAGES, LINKED, "responses", "", {"type": "input_file", "file_url": "https://example.com/a"}),
        (MESSAGES, LINKED, "openai", "mistral", {"type": "document_url", "document_url": "https://example.com/a"}),
        (MESSAGES, LINKED, "openai", "openrouter", {"filename": "document.pdf", "file_data": "https://example.com/a"}),
    ],
)
def test_media_take_the_targets_form(path, part, dialect, vendor, expected):
    assert json.dumps(expected) in json.dumps(sent(path, user_sends(path, part), dialect, vendor=vendor))


@pytest.mark.parametrize(
    ("path", "part", "dialect", "model"),
    [
        (CHAT, SOUND, "anthropic", "m"),
        (CHAT, VIDEO, "responses", "m"),
        (MESSAGES, LINKED, "openai", "m"),
        (RESPONSES, AUDIO_URL, "openai", "gpt-4.1"),
    ],
)
def test_a_medium_that_the_target_lacks_is_refused_and_never_dropped(path, part, dialect, model):
    with pytest.raises(Refused, match=r"content\[0\].*cannot"):
        sent(path, user_sends(path, part), dialect, model)


WEIGHT = {"token": "Hé", "logprob": -0.5, "top_logprobs": [{"token": "Ho", "logprob": -2.0}]}
GOOGLE = {
    "chosenCandidates": [{"token": "Hé", "logProbability": -0.5}],
    "topCandidates": [{"candidates": [{"token": "Ho", "logProbability": -2.0}]}],
}
WEIGHED = {
    "openai": sse({"choices": [{"delta": {"content": "Hé"}, "logprobs": {"content": [WEIGHT]}}]}) + finish() + DONE,
    "responses": named("response.output_text.delta", delta="Hé", logprobs=[WEIGHT])
    + named("response.completed", response={}),
    "gemini": sse(
        {"candidates": [{"content": {"parts": [{"text": "Hé"}]}, "logprobsResult": GOOGLE, "finishReason": "STOP"}]}
    ),
    "ollama": json.dumps({"message": {"content": "Hé"}, "logprobs": [WEIGHT], "done": True}).encode() + b"\n",
}


@pytest.mark.parametrize(
    ("path", "dialect"), [(CHAT, "responses"), (CHAT, "gemini"), (CHAT, "ollama"), (RESPONSES, "openai")]
)
def test_logprobs_cross_both_ways(path, dialect):
    fields = {"top_logprobs": 1, "stream": False}
    body = sent(path, fields, dialect)
    CHECKS[dialect](body)
    assert 'logprobs": 1' in json.dumps(body)
    whole = answer(path, dialect, WEIGHED[dialect], fields)
    if path == CHAT:
        (token,) = ChatCompletion.model_validate_json(whole).choices[0].logprobs.content
    else:
        (token,) = Response.model_validate_json(whole).output[0].content[0].logprobs
    assert (token.token, token.logprob, bytes(token.bytes), token.top_logprobs[0].token) == (
        "Hé",
        -0.5,
        "Hé".encode(),
        "Ho",
    )
    assert b'"logprob":-0.5' in answer(path, dialect, WEIGHED[dialect], fields | {"stream": True})


def test_code_that_google_ran_shows_in_the_clients_form_and_goes_back_to_google_alone():
    stream = captures.load("gemini/google-code-execution").body
    fields = {"stream": False, "tools": [{"type": "code_execution_20250825", "name": "code_execution"}]}
    assert sent(MESSAGES, fields, "gemini")["tools"] == [{"codeExecution": {}}]
    assert sent(MESSAGES, fields, "responses")["tools"] == [{"type": "code_interpreter", "container": {"type": "auto"}}]
    message = Message.model_validate_json(answer(MESSAGES, "gemini", stream, fields))
    use, result = message.content[:2]
    assert "print(result)" in use.input["code"] and result.content.stdout == "-428330955.97745\n"
    fields["messages"] = [*HELLO, {"role": "assistant", "content": message.to_dict()["content"]}, *HELLO]
    parts = sent(MESSAGES, fields, "gemini")["contents"][1]["parts"]
    assert [set(part) for part in parts] == [{"executableCode", "thoughtSignature"}, {"codeExecutionResult"}, {"text"}]
    assert [block["type"] for block in sent(MESSAGES, fields, "anthropic")["messages"][1]["content"]] == ["text"]
    fields = {"stream": False, "tools": [{"type": "code_interpreter", "container": {"type": "auto"}}]}
    run = Response.model_validate_json(answer(RESPONSES, "gemini", stream, fields)).output[0]
    assert run.outputs[0].logs == "-428330955.97745\n"


def test_a_recorded_citation_keeps_its_place():
    capture = captures.load("responses/openai-web-search-cjk")
    whole = answer(CHAT, "responses", capture.body, {"stream": False})
    message = ChatCompletion.model_validate_json(whole).choices[0].message
    note = message.annotations[0].url_citation
    assert (note.start_index, note.end_index) == (239, 333) and note.url in message.content[239:333]


def test_mistrals_word_for_a_required_tool_and_json_mode_cross():
    fields = {"tools": [{"function": {"name": "read"}}], "tool_choice": "any"}
    assert sent(CHAT, fields, "anthropic")["tool_choice"] == {"type": "any"}
    fields = {"response_format": {"type": "json_object"}}
    assert "JSON" in sent(CHAT, fields, "anthropic")["system"]
    assert "JSON" in json.dumps(sent(CHAT, fields, "responses", "gpt-4.1")["input"])
