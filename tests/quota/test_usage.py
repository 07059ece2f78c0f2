"""What is charged where the vendor's count is missing or unfinished."""

import base64
import json
import random

import pytest

from tests.llm.drive import named
from tests.quota.parts import ENDLESS, WEB, ask, config
from tests.support.harness import HELLO, events
from tests.support.vendor import DONE, finish, hang, stream, text, usage, whole

PHOTO = "data:image/jpeg;base64," + base64.b64encode(random.Random(1).randbytes(1_500_000)).decode()
PAGE = text("word " * 400)


@pytest.mark.parametrize(
    ("part", "least", "most"),
    [
        ({"type": "image_url", "image_url": {"url": PHOTO}}, 1_000, 6_000),
        ({"type": "text", "text": "word " * 40_000}, 50_000, 50_100),
    ],
    ids=["photo", "prose"],
)
def test_leaving_early_costs_about_what_the_prompt_does(start, vendor, part, least, most):
    vendor.plays(ENDLESS)
    proxy = start()
    proxy.stream(headers=WEB, messages=[{"role": "user", "content": [part]}]).close()
    assert least <= proxy.record().input_tokens <= most


@pytest.mark.parametrize(
    "script", [stream(usage(7, 1), PAGE), stream(PAGE, finish(), usage(0, 0), DONE)], ids=["cut", "zeros"]
)
def test_an_early_or_empty_count_is_not_the_last_word(start, vendor, script):
    vendor.plays(script)
    proxy = start()
    ask(proxy)
    assert proxy.record().usage_estimated
    assert proxy.spending("web")["output_tokens_today"] >= 400


SAID = {"choices": [{"message": {"content": "word " * 400}}]}
CALLED = {"content": [{"type": "tool_use", "name": "note", "input": {"words": "word " * 400}}]}


@pytest.mark.parametrize(
    ("path", "answer", "estimated"),
    [
        *(
            ("chat/completions", SAID | {"usage": {"prompt_tokens": 7, "completion_tokens": claimed}}, True)
            for claimed in (-1, 0, 1e300, "many", None)
        ),
        ("messages", CALLED | {"usage": {"input_tokens": 7}}, True),
        ("messages", {"content": [], "usage": {"input_tokens": 7, "output_tokens": 0}}, False),
        ("completions", {"choices": [{"text": "Echo"}], "usage": {"prompt_tokens": 7, "completion_tokens": 0}}, False),
        ("embeddings", {"data": [{"embedding": [0.5] * 20_000}], "usage": {"prompt_tokens": 7}}, False),
    ],
)
def test_a_whole_answer_is_free_of_output_only_if_it_has_none(start, vendor, path, answer, estimated):
    vendor.plays(whole(answer))
    proxy = start()
    proxy.reload(config(vendor).replace("dialect: openai", "dialect: [openai, anthropic]"))
    body = {"model": "chat", "messages": HELLO, "max_tokens": 1000}
    assert proxy.request("POST", f"/v1/{path}", body, WEB).status == 200
    record = proxy.record()
    assert (record.input_tokens, record.usage_estimated) == (7, estimated)
    assert record.output_tokens in (range(500, 600) if estimated else [0])


def test_claudes_opening_count_does_not_stand_in_for_its_last(start, vendor):
    vendor.plays(
        stream(
            named("message_start", message={"usage": {"input_tokens": 7, "output_tokens": 1}}),
            named("content_block_start", index=0, content_block={"type": "text", "text": ""}),
            named("content_block_delta", index=0, delta={"type": "text_delta", "text": "word " * 400}),
            named("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": -1}),
            named("message_stop"),
        )
    )
    proxy = start()
    proxy.reload(config(vendor).replace("dialect: openai", "dialect: anthropic"))
    ask(proxy)
    record = proxy.record()
    assert (record.input_tokens, record.output_tokens, record.usage_estimated) == (7, 500, True)


def test_a_final_count_stands_though_the_client_leaves(start, vendor):
    vendor.plays(stream(PAGE + finish() + usage(7, 100), hang))
    proxy = start()
    with proxy.stream(headers=WEB) as response:
        next(events(response))
    assert (proxy.record().output_tokens, proxy.record().usage_estimated) == (100, False)


def test_vectors_are_not_output(start, vendor):
    vendor.plays(whole(json.dumps({"data": [{"embedding": [0.123456789] * 1536}]}).encode()))
    proxy = start()
    assert proxy.request("POST", "/v1/embeddings", {"model": "chat", "input": "Hello"}, WEB).status == 200
    assert (proxy.record().input_tokens, proxy.record().output_tokens) == (1, 0)


def test_counting_tokens_spends_none(start, vendor):
    vendor.plays(whole(b'{"input_tokens": 9}'))
    proxy = start()
    proxy.reload(config(vendor).replace("dialect: openai", "dialect: anthropic"))
    assert proxy.request("POST", "/v1/messages/count_tokens", {"model": "chat", "messages": HELLO}, WEB).status == 200
    assert (proxy.spending("web")["requests_today"], proxy.spending("web")["tokens_today"]) == (1, 0)
