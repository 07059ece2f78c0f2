"""An answer that is cut goes on at another target, and the client sees one answer."""

import contextlib
import json

import pytest

from tests.gateway.dialects import clients
from tests.support.harness import HELLO, Proxy, events, text_of
from tests.support.strict import Answer, Call, Cut, StrictVendor, Thought, Usage
from tests.support.vendor import DONE, Gate, chunk, error, finish, hang, hang_up, head, stream, text, usage, wait_until

WHOLE = "Ha ha ha, \n\n  said the 🦊 to the dog."
CLIENTS = clients.CLIENTS | {"gemini": clients.gemini}
MODELS = {
    "openai": "Qwen/Qwen3-8B",
    "responses": "gpt-4.1",
    "anthropic": "claude-haiku-4-5",
    "gemini": "gemini-2.0-flash",
}


class CutAfter(Cut):
    def __init__(self, frames):
        self.frames, self.was_whole = frames, False

    def part_of(self, sequence):
        self.was_whole = self.frames >= len(sequence)
        return sequence[: self.frames]


def the_rest(asked):
    last = asked.turns[-1]
    prefix = last.text if last.role == "assistant" else ""
    assert WHOLE.startswith(prefix)
    return Answer(WHOLE.removeprefix(prefix), usage=Usage(1000, 100))


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """The route `A-B` goes to a vendor of the dialect A, and then to another of the dialect B."""
    with contextlib.ExitStack() as stack:
        firsts = {
            dialect: stack.enter_context(StrictVendor(dialect, "vllm" * (dialect == "openai") or None))
            for dialect in MODELS
        }
        seconds = {
            "openai": stack.enter_context(StrictVendor("openai", "vllm")).answers(the_rest),
            "anthropic": stack.enter_context(StrictVendor("anthropic")).answers(the_rest),
        }
        providers = {dialect: {"dialect": dialect, "base_url": vendor.url} for dialect, vendor in firsts.items()}
        providers["to-openai"] = {"vendor": "vllm", "base_url": seconds["openai"].url + "/v1"}
        providers["to-anthropic"] = {"vendor": "anthropic", "base_url": seconds["anthropic"].url}
        routes = [
            {"model": f"{a}-{b}", "to": [f"{a}/{MODELS[a]}", f"to-{b}/{MODELS[b]}"], "resume": True}
            for a in firsts
            for b in seconds
        ]
        config = "\n".join(
            f"{name}: {json.dumps(value)}" for name, value in [("providers", providers), ("routes", routes)]
        )
        yield stack.enter_context(contextlib.closing(Proxy(tmp_path_factory.mktemp("resume"), config))), firsts, seconds


@pytest.mark.parametrize(
    ("client", "first", "second"),
    [
        ("unified", "openai", "openai"),
        ("chat", "openai", "openai"),
        ("chat", "gemini", "anthropic"),
        ("messages", "anthropic", "anthropic"),
        ("messages", "openai", "openai"),
        ("responses", "responses", "openai"),
        ("responses", "anthropic", "openai"),
        ("gemini", "gemini", "openai"),
    ],
)
def test_cut_at_any_frame_the_client_gets_the_whole_text_and_the_usage_of_both(rig, client, first, second):
    proxy, firsts, seconds = rig
    resumed, cut = 0, CutAfter(-1)
    while not cut.was_whole:
        cut, done = CutAfter(cut.frames + 1), len(proxy.records)
        proxy.skip(16)  # past any cooldown
        firsts[first].answers(WHOLE).fails(cut)
        seen = CLIENTS[client](proxy, f"{first}-{second}")
        assert (seen.text, seen.finish) == (WHOLE, "stop"), f"cut after {cut.frames} frames: {seen.message}"
        record = proxy.record(done + 1)
        if record.attempts[-1].resume:
            resumed += 1
            assert seen.usage == (record.input_tokens, record.output_tokens)
            assert seen.usage[0] > 1000
            assert seen.usage[1] > 100
    assert resumed >= 2
    assert not seconds[second].refused


@pytest.mark.parametrize("client", ["chat", "responses"])
def test_a_relayed_answer_keeps_its_ids_and_its_numbering(rig, client):
    proxy, firsts, _ = rig
    dialect = clients.OWN_DIALECT[client]
    proxy.skip(16)
    firsts[dialect].answers(WHOLE).fails(Cut(0.45))
    body = {"model": f"{dialect}-openai", "stream": True} | (
        {"messages": HELLO} if client == "chat" else {"input": "Hi"}
    )
    frames = list(events(proxy.request("POST", "/v1/chat/completions" if client == "chat" else "/v1/responses", body)))
    if client == "chat":
        assert len({frame["id"] for frame in frames}) == 1
        assert frames[-1]["choices"][0]["finish_reason"] == "stop"
    else:
        numbers = [frame["sequence_number"] for frame in frames]
        assert numbers == sorted(set(numbers))
        assert frames[0]["response"]["id"] == frames[-1]["response"]["id"]
        assert {frame["item_id"] for frame in frames if "item_id" in frame} == {
            frames[-1]["response"]["output"][0]["id"]
        }


@pytest.mark.parametrize("client", ["unified", "messages"])
@pytest.mark.parametrize("opening", [Thought("Hm, " * 9), Call("read", {"path": "a"})])
def test_more_than_plain_text_ends_as_it_would_have(rig, client, opening):
    proxy, firsts, seconds = rig
    proxy.skip(16)
    asked = len(seconds["anthropic"].requests)
    firsts["anthropic"].answers(Answer(opening, WHOLE * 9)).fails(Cut(0.7))
    assert CLIENTS[client](proxy, "anthropic-anthropic").code == "TRUNCATED"
    assert len(seconds["anthropic"].requests) == asked


def cut_after(*pieces):
    return [head(), *[chunk(text(piece)) for piece in pieces], hang_up]


def ends_with(*pieces):
    return stream(*map(text, pieces), finish(), usage(50, 5), DONE)


@pytest.fixture
def start(start_proxy, vendor):
    def start(way="continue_final_message", route="", limits=""):
        models = f"models: {{'*': {{continuation: {way}}}}}" if way else ""
        provider = f"{{base_url: '{vendor.url}', {models}}}"
        routes = f"[{{model: chat, to: p, resume: true, {route}}}]"
        return start_proxy(f"providers: {{p: {provider}}}\nroutes: {routes}\nlimits: {{{limits}}}")

    return start


@pytest.mark.parametrize("mode", ["'off'", "coalesce", "smooth"])
def test_it_may_be_cut_twice_and_the_limit_counts_what_was_said(start, vendor, mode):
    vendor.plays(cut_after("One", " two "), cut_after(" thr"), ends_with("ee"))
    proxy = start(route=f"flush: {{mode: {mode}, tick: always}}")
    assert text_of(events(proxy.stream(max_tokens=100))) == "One two three"
    assert vendor.requests[2].json == vendor.requests[0].json | {
        "messages": [*HELLO, {"role": "assistant", "content": "One two thr"}],
        "continue_final_message": True,
        "add_generation_prompt": False,
        "max_tokens": 97,
    }
    assert [(each.code, each.resume) for each in proxy.record().attempts] == [
        ("TRUNCATED", False),
        ("TRUNCATED", True),
        (None, True),
    ]
    assert proxy.call(lambda: proxy.memory_used) == 0


@pytest.mark.parametrize(
    ("way", "said", "continuation", "whole"),
    [
        ("prefix", "Ha ", ["H", "a h", "a"], "Ha ha"),
        ("prefix", "Haha", ["Ha"], "HahaHa"),
        ("prefill", "Ha", ["Ha", "!"], "HaHa!"),
        ("continue_final_message", "0," * 40, ["0,"] * 60, "0," * 100),
        ("prefill, echoes_prefix: true", "It", ["I", "t echoes"], "It echoes"),
        ("prefix, echoes_prefix: false", "0,", ["0,0,"], "0,0,0,"),
        ("partial", "\n", ["\nHi"], "\nHi"),
    ],
)
def test_nothing_is_said_twice_and_nothing_is_lost(start, vendor, way, said, continuation, whole):
    vendor.plays(cut_after(said), ends_with(*continuation))
    assert text_of(events(start(way, "flush: off").stream())) == whole


def test_a_clients_own_prefill_is_extended(start, vendor):
    vendor.plays(cut_after(" two"), ends_with(" three"))
    prefill = {"role": "assistant", "content": "One", "prefix": True}
    assert text_of(events(start("prefix").stream(messages=[*HELLO, prefill]))) == " two three"
    assert vendor.requests[1].json["messages"] == [*HELLO, prefill | {"content": "One two"}]


@pytest.mark.parametrize(
    ("way", "fields", "calls"),
    [(None, {}, 1), ("prefill", {"response_format": {"type": "json_object"}}, 1), ("prefill", {}, 2)],
)
def test_if_nothing_can_go_on_the_client_is_told_of_the_cut(start, vendor, way, fields, calls):
    vendor.plays(cut_after("One"), error(400))
    *said, last = events(start(way).stream(**fields))
    assert (text_of(said), last["code"], len(vendor.requests)) == ("One", "TRUNCATED", calls)


def test_a_client_that_leaves_meanwhile_leaves_nothing_open(start, vendor):
    vendor.plays(cut_after("One"), [hang])
    proxy = start()
    client = proxy.send("POST", "/v1/stream", {"model": "chat", "messages": HELLO})
    vendor.wait_for_request(2)
    client.close()
    assert proxy.record().code == "CANCELLED"
    assert (proxy.open_streams["p/*"], proxy.memory_used) == (0, 0)


@pytest.mark.parametrize("tick", ["never", "always"])
def test_kept_text_counts_as_memory_and_with_no_room_it_is_let_go(start, vendor, tick):
    gate, words = Gate(), ["word " * 200] * 200
    vendor.plays([*cut_after(*words)[:-1], gate, hang_up], cut_after(*words), ends_with("end"))
    proxy = start(route=f"flush: {{tick: {tick}}}", limits="bodies: 1MiB")
    first = proxy.stream()
    wait_until(lambda: proxy.memory_used > 700_000)
    *said, last = events(proxy.stream())
    assert (text_of(said), last["code"]) == ("".join(words), "TRUNCATED")
    gate.set()
    assert text_of(events(first)) == "".join(words) + "end"
    wait_until(lambda: proxy.memory_used == 0)
