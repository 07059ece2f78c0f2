"""The plain form corrects the small flaws that would otherwise have every turn of a conversation refused."""

import json

import pytest

from tests.llm.adapt.test_sound_history import plainest

JPEG = "/9j/4AAQ"
SHORT, LONG = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}


def said(*blocks):
    return {"max_tokens": 9, "messages": [{"role": "user", "content": list(blocks)}]}


def with_image(api, label):
    url = f"data:{label};base64,{JPEG}"
    return {
        "anthropic": said({"type": "image", "source": {"type": "base64", "media_type": label, "data": JPEG}}),
        "openai": said({"type": "image_url", "image_url": {"url": url}}),
        "responses": {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]},
        "gemini": {"contents": [{"role": "user", "parts": [{"inlineData": {"mimeType": label, "data": JPEG}}]}]},
    }[api]


@pytest.mark.parametrize("api", ["anthropic", "openai", "responses", "gemini"])
def test_an_image_is_labelled_as_what_it_is(api):
    wrong, right = (plainest(api, with_image(api, label)) for label in ("image/png", "image/jpeg"))
    assert json.loads(wrong.body) == json.loads(right.body)
    assert (wrong.adapted, right.adapted) == (["plain_form"], [])


@pytest.mark.parametrize(
    ("marks", "sent"),
    [([SHORT] * 5, [None, *[SHORT] * 4]), ([LONG, SHORT, LONG], [LONG, SHORT, SHORT]), ([LONG, SHORT], [LONG, SHORT])],
)
def test_cache_marks_keep_to_their_number_and_order(marks, sent):
    outbound = plainest("anthropic", said(*({"type": "text", "text": "a", "cache_control": each} for each in marks)))
    assert [block.get("cache_control") for block in json.loads(outbound.body)["messages"][0]["content"]] == sent
    assert bool(outbound.adapted) == (marks != sent)


def test_half_an_emoji_is_replaced_and_a_whole_one_is_not():
    outbound = plainest("anthropic", said({"type": "text", "text": "😀 \ud83d"}))
    assert json.loads(outbound.body)["messages"][0]["content"][0]["text"] == "😀 \ufffd"
    assert outbound.adapted == ["plain_form"]
