"""Refusals in words that no rule knows are repaired by the names in them, or by leaving out what says nothing."""

import json

import pytest

from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Repair
from tests.llm.adapt.last_resort import plainest
from tests.llm.drive import HELLO


def revealed(message, status=400, **members):
    repair = ErrorTable().classify(status, {"error": {"message": message, **members}}).repair
    assert repair is None or not repair.lasting
    return dict(repair.traits) if repair else None


@pytest.mark.parametrize(
    ("message", "traits"),
    [
        ("openai does not support parameters: ['reasoning_effort'], for model=m", {"reasoning": "none"}),
        ("reasoning_effort=xhigh isn't accepted here", {"efforts": ("low", "medium", "high")}),
        ("当前模型不支持参数stream_options", {"refuses": ("stream_options",)}),
        ("未知字段: metadata", {"refuses": ("metadata",)}),
        ("Additional properties ('store', 'top_k' were found)", {"refuses": ("store", "top_k")}),
        ("角色 developer 不支持", {"turns": ("no_developer",)}),
        ("'thinking.disabled.display': Extra inputs are not permitted", {"refuses": ("display",)}),
        ("This user is not allowed to stop a run", None),
        ("top_p must be a number", None),
        ("Unknown parameter 'guided_json'", None),
    ],
)
def test_a_name_near_a_word_of_refusal(message, traits):
    assert revealed(message) == traits


def test_the_errors_param_counts_and_a_servers_fault_does_not():
    assert revealed("That is not available.", param="text.verbosity") == {"refuses": ("verbosity",)}
    assert revealed("unexpected failure near top_p", 500) is None


def test_the_plain_form_leaves_out_what_says_nothing():
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    echoed = {"role": "assistant", "content": "", "refusal": None, "annotations": [], "house": 1}
    result = {"role": "tool", "tool_call_id": "c", "content": "x"}
    tool = {"name": "f", "parameters": {"type": "object", "properties": {}}}
    body = {"messages": [*HELLO, echoed | {"tool_calls": [call | {"index": 0}]}, result]}
    body["tools"] = [{"type": "function", "function": tool | {"strict": False}}]
    sent = json.loads(plainest("openai", body).body)
    assert sent["messages"][1] == {"role": "assistant", "content": None, "house": 1, "tool_calls": [call]}
    assert sent["tools"][0]["function"] == tool


@pytest.mark.parametrize(("limit", "sent"), [(32000, None), (50, 50)])
def test_only_a_limit_that_is_not_meant_to_cut_is_left_out(limit, sent):
    outbound = plainest(
        "responses", {"input": "Hi", "max_output_tokens": limit}, Repair((("refuses", ("large_limit",)),))
    )
    assert json.loads(outbound.body).get("max_output_tokens") == sent


@pytest.mark.parametrize(
    ("message", "moves_on"),
    [
        ("Overloaded", True),
        ("网络错误，请稍后重试", True),
        ("Invalid parameter. Try again later.", False),
        ("No", False),
    ],
)
def test_a_400_that_blames_the_server_gives_way_to_the_next_target(message, moves_on):
    assert ErrorTable().classify(400, {"error": {"message": message}}).moves_on is moves_on
