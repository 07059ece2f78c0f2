"""Responses that we translate and store, through the OpenAI SDK."""

import asyncio
import contextlib
import json
import re
import subprocess

import openai
import pytest

from rawproxy.gateway.model import response_keeper
from rawproxy.gateway.state.responses import StoredResponses
from tests.gateway.state.parts import CLIENTS, WEB, responses_of
from tests.quota.parts import Clock
from tests.support.harness import Proxy
from tests.support.process import serve
from tests.support.strict import Answer, Call, ServerError, StrictVendor, Thought
from tests.support.typed_vendors import Bedrock, DashScope, Ollama
from tests.support.vendor import DONE, finish, frame, hang, sse, stream, text, wait_until

TARGETS = {
    "anthropic": "anthropic/claude-opus-5",
    "openai": "deepseek/deepseek-v4-flash",
    "gemini": "gemini/gemini-3.5-flash",
}
READ = {
    "type": "function",
    "name": "read",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
}


def config(vendors, more="", to=None):
    providers = [f'{each.vendor}: {{vendor: {each.vendor}, base_url: "{each.url}", keys: [k]}}' for each in vendors]
    return f"""
        providers: {{{", ".join(providers)}}}
        routes: [{{model: chat, to: [{to or ", ".join(TARGETS[each.dialect] for each in vendors)}], retries: 0}}]
        clients: {CLIENTS}
        {more}
    """


def plain_config(vendor, dialect="openai"):
    return f"providers: {{mock: {{dialect: {dialect}, base_url: {vendor.url}}}}}\nroutes: [{{model: chat, to: mock}}]"


@pytest.fixture
def strict(cleanup):
    def start(dialect):
        return cleanup.enter_context(StrictVendor(dialect, TARGETS[dialect].partition("/")[0])).answers(repeats)

    return start


@pytest.fixture
def claude(strict):
    return strict("anthropic")


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def start(cleanup, tmp_path, claude, clock):
    def start(more=""):
        return cleanup.enter_context(contextlib.closing(Proxy(tmp_path, config([claude], more), wall_clock=clock)))

    return start


def repeats(asked):
    """A model that says what the user has said so far."""
    return "|".join(turn.text[:20] for turn in asked.turns if turn.role == "user")


def reads_three_files(asked):
    if len(asked.calls) < 3:
        return Answer(Thought("Which next?"), "Reading.", Call("read", {"path": "abc"[len(asked.calls)]}))
    return " ".join(call.result for call in asked.calls)


def say(proxy, words, previous=None, token="web-token", **options):
    return responses_of(proxy, token).create(model="chat", input=words, previous_response_id=previous, **options)


def streamed(client, **request):
    """Goes on at once when the last event comes, without waiting for the end of the response."""
    with client.responses.create(stream=True, **request) as events:
        return next(event.response for event in events if event.type == "response.completed")


@pytest.mark.parametrize("way", ["previous_response_id", "item_reference"])
def test_a_tool_loop_goes_on_at_any_worker_and_fails_over_through_every_dialect(tmp_path, strict, way):
    vendors = [strict(dialect).answers(reads_three_files) for dialect in TARGETS]
    vendors[0].fails(None, *[ServerError()] * 9)
    vendors[1].fails(None, *[ServerError()] * 9)
    with serve(tmp_path, config(vendors, "workers: 2")) as proxy, contextlib.ExitStack() as clients:
        request = {"input": [{"role": "user", "content": "Read three files."}]}
        for turn in range(4):
            # Each turn has a connection of its own, and the open ones make the other worker take the next.
            client = clients.enter_context(proxy.openai("web-token"))
            create = client.responses.create if turn % 2 else lambda client=client, **it: streamed(client, **it)
            response = create(model="chat", tools=[READ], **request)
            assert response.previous_response_id == request.get("previous_response_id")
            calls = [item for item in response.output if item.type == "function_call"]
            results = [{"type": "function_call_output", "call_id": it.call_id, "output": f"<{turn}>"} for it in calls]
            if way == "previous_response_id":
                request = {"previous_response_id": response.id, "input": results}
            else:
                request["input"] += [{"type": "item_reference", "id": item.id} for item in response.output] + results
    assert response.output_text.count("<") == 3
    assert all(vendor.conversations and not vendor.refused for vendor in vendors)
    assert [call.arguments for call in vendors[2].conversations[-1].calls] == [{"path": path} for path in "abc"]


@pytest.mark.parametrize("kind", [Bedrock, DashScope, Ollama])
def test_a_tool_loop_goes_on_in_the_dialects_that_have_no_strict_mock(start_proxy, cleanup, kind):
    vendor = cleanup.enter_context(contextlib.closing(kind()))
    vendor.answers(Answer("Reading.", Call("read", {"path": "a"})))
    proxy = start_proxy(plain_config(vendor, kind.__name__.lower()))
    response = say(proxy, "<question>", tools=[READ])
    for turn in range(3):
        result = {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": f"<result {turn}>"}
        response = say(proxy, [result], response.id, tools=[READ])
    said = re.findall(rb"<[\w ]+>", vendor.requests[-1].body)
    assert (said, vendor.refused) == ([b"<question>", b"<result 0>", b"<result 1>", b"<result 2>"], [])


def test_a_conversation_goes_on_in_the_custom_dialect(start_proxy, vendor):
    vendor.plays(stream(sse({"said": "Hello"}), DONE))
    proxy = start_proxy(plain_config(vendor, "custom, stream: {text: said}"))
    first = say(proxy, "one")
    second = say(proxy, [{"id": first.output[0].id}, {"role": "user", "content": "two"}])
    say(proxy, "three", second.id)
    assert [message["content"] for message in vendor.requests[2].json["messages"]] == ["Hello", "two", "Hello", "three"]


def test_a_translated_conversation_can_go_on_at_a_relayed_target(start_proxy, claude, cleanup):
    relayed = cleanup.enter_context(StrictVendor("responses")).answers(repeats)
    claude.fails(None, ServerError())
    proxy = start_proxy(config([claude, relayed], to=f"{TARGETS['anthropic']}, openai/gpt-5.6-sol"))
    assert say(proxy, "two", say(proxy, "one").id).output_text == "one|two"
    assert b"rawproxy_" not in relayed.requests[0].body


def test_retrieve_list_cancel_and_delete(start):
    proxy = start()
    first = say(proxy, "one", instructions="Be brief. " * 100, metadata={"topic": "天空"})
    second = say(proxy, "two", first.id)
    with proxy.openai("web-token") as client:
        responses = client.responses
        assert [responses.retrieve(first.id), responses.cancel(second.id)] == [first, second]
        items = list(responses.input_items.list(second.id, limit=1, order="asc"))
        assert [item.content[0].text for item in items if item.type == "message"] == ["one", "one", "two"]
        assert responses.input_items.list(second.id).data == items[::-1]
        assert say(proxy, [{"id": items[0].id}]).output_text == "one"
        for bad in {"limit": 0}, {"order": "up"}, {"after": "msg_1"}:
            with pytest.raises(openai.BadRequestError, match=next(iter(bad))):
                responses.input_items.list(second.id, **bad)

        responses.delete(first.id)
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(first.id)
        assert say(proxy, "three", second.id).output_text == "one|two|three"


def test_deleting_every_response_leaves_nothing(start):
    proxy = start()
    ids = [None]
    for turn in range(20):
        ids.append(say(proxy, f"turn {turn % 2}", ids[-1], tools=[READ | {"description": "Reads. " * 100}]).id)
    assert [proxy.request("DELETE", f"/v1/responses/{each}", headers=WEB).status for each in ids[1:]] == [200] * 20
    assert proxy.shelved_bytes == 0


def test_nothing_is_kept_of_an_answer_that_is_not_to_be_stored(start):
    proxy = start()
    with pytest.raises(openai.NotFoundError):
        say(proxy, "two", say(proxy, "one", store=False).id)
    assert proxy.shelved_bytes == 0


def test_a_conversation_goes_on_from_an_answer_that_was_interrupted(start_proxy, vendor):
    call = {"index": 0, "id": "call_1", "function": {"name": "read", "arguments": '{"path'}}
    vendor.plays(stream(text("Half"), frame({"tool_calls": [call]}), hang), stream(text("Hello"), finish(), DONE))
    proxy = start_proxy(plain_config(vendor))
    with proxy.openai() as client, client.responses.create(model="chat", input="one", stream=True) as events:
        item = next(event.item for event in events if event.type == "response.output_item.done")
    proxy.record()
    say(proxy, [{"role": "user", "content": "one"}, {"id": item.id}, {"role": "user", "content": "Go on."}])
    assert [message["content"] for message in vendor.requests[1].json["messages"]] == ["one", "Half", "Go on."]


@pytest.fixture(params=["one process", "two instances"])
def pair(request, start_proxy, vendor):
    """The gateway that streams a response, and the one that is asked about it meanwhile."""
    settings = f"{plain_config(vendor)}\nclients: {CLIENTS}\n"
    if request.param == "one process":
        return [start_proxy(settings)] * 2
    settings += f"store: {request.getfixturevalue('redis_server').url}\nresponses: {{shared: true}}"
    return [start_proxy(settings) for _ in range(2)]


def half_written(proxy, other):
    """Returns a stream that has sent some text, and its response's id, once `other` can find that."""
    events = say(proxy, "one", stream=True)
    response_id = next(events).response.id
    next(event for event in events if event.type == "response.output_text.delta")
    wait_until(lambda: other.request("GET", f"/v1/responses/{response_id}", headers=WEB).status == 200)
    return events, response_id


def test_a_response_that_is_still_running_can_be_read_and_cancelled_by_its_client_alone(pair, vendor):
    vendor.plays(stream(text("Half"), hang), stream(text("Hello"), finish(), DONE))
    events, response_id = half_written(*pair)
    own, foreign = responses_of(pair[1]), responses_of(pair[1], "app-token")
    for attempt in foreign.retrieve, foreign.cancel, foreign.delete, foreign.input_items.list:
        with pytest.raises(openai.NotFoundError):
            attempt(response_id)
    running = own.retrieve(response_id)
    assert (running.status, running.output_text) == ("in_progress", "Half")
    assert [item.content[0].text for item in own.input_items.list(response_id).data] == ["one"]
    with pytest.raises(openai.BadRequestError, match="still being written"):
        say(pair[1], "two", response_id)

    cancelled = own.cancel(response_id)
    assert (cancelled.status, cancelled.output_text) == ("cancelled", "Half")
    assert vendor.requests[0].peer.closed.wait(10)
    assert [event.response for event in events] == [cancelled]
    say(pair[1], "two", response_id)
    assert [message["content"] for message in vendor.requests[1].json["messages"]] == ["one", "Half", "two"]


def test_deleting_a_running_response_closes_its_call_and_leaves_nothing(start_proxy, vendor):
    vendor.plays(stream(text("Half"), hang))
    proxy = start_proxy(plain_config(vendor))
    events, response_id = half_written(proxy, proxy)
    responses_of(proxy).delete(response_id)
    assert [event.response.status for event in events] == ["cancelled"]
    assert vendor.requests[0].peer.closed.wait(10)
    wait_until(lambda: proxy.shelved_bytes == 0)


def test_deleting_a_response_several_times_at_once_spares_those_that_follow_it(start, tmp_path):
    proxy = start(f'store: "{tmp_path / "usage.db"}"\n        responses: {{shared: true}}')
    first = say(proxy, "one")
    second = say(proxy, "two", first.id)
    deletions = [proxy.send("DELETE", f"/v1/responses/{first.id}", headers=WEB) for _ in range(6)]
    assert 200 in [each.getresponse().status for each in deletions]
    assert say(proxy, "three", second.id).output_text == "one|two|three"


def test_one_client_cannot_reach_anothers(start, claude):
    proxy = start()
    own = say(proxy, "secret")
    with proxy.openai("web-token") as client:
        listed = client.responses.input_items.list(own.id).data[0]
    with proxy.openai("app-token") as other:
        responses = other.responses
        for attempt in responses.retrieve, responses.cancel, responses.delete, responses.input_items.list:
            with pytest.raises(openai.NotFoundError):
                attempt(own.id)
    with pytest.raises(openai.NotFoundError):
        say(proxy, "And?", own.id, "app-token")
    for item in own.output[-1], listed:
        with pytest.raises(openai.NotFoundError):
            say(proxy, [{"type": "item_reference", "id": item.id}], token="app-token")
    assert proxy.request("GET", f"/v1/responses/{own.id}").status == 401
    assert (len(claude.requests), say(proxy, "more", own.id).output_text) == (1, "secret|more")


def test_each_use_renews_a_chain_and_an_expired_id_names_the_setting(start, clock):
    proxy = start("responses: {keep: 10m}")
    first = say(proxy, "one")
    latest = first
    for word in "two", "three":
        clock.now += 590
        latest = say(proxy, word, latest.id)
    clock.now += 590
    assert say(proxy, "again", first.id).output_text == "one|again"
    clock.now += 11
    with pytest.raises(openai.NotFoundError, match=r"600 s after its last use \(responses\.keep\)"):
        say(proxy, "four", latest.id)


def test_the_client_that_holds_most_loses_its_oldest(start):
    proxy = start("limits: {responses: 256KiB}")
    small = say(proxy, "small", token="app-token")
    large = [say(proxy, f"{number} " + "x" * 60_000) for number in range(6)]
    too_large = say(proxy, "x" * 300_000)
    assert proxy.shelved_bytes <= 256 * 1024
    for lost in large[0], too_large:
        with pytest.raises(openai.NotFoundError, match=r"limits\.responses"):
            say(proxy, "more", lost.id)
    assert say(proxy, "more", large[-1].id).output_text.endswith("|more")
    assert say(proxy, "more", small.id, "app-token").output_text == "small|more"


def test_a_small_request_cannot_name_more_than_a_body_may_hold(start, claude):
    claude.answers("x" * 100_000)
    proxy = start("limits: {body: 1MiB}")
    item = say(proxy, "one").output[-1]
    with pytest.raises(openai.APIStatusError, match=r"limits\.body"):
        say(proxy, [{"type": "item_reference", "id": item.id}] * 11)
    wait_until(lambda: proxy.memory_used == 0)


def test_a_chain_of_200_turns_takes_memory_in_proportion_to_its_text(start_proxy, vendor):
    proxy = start_proxy(plain_config(vendor))
    previous = None
    sizes = []
    for turn in range(200):
        request = {"model": "chat", "input": f"{turn:03} " + "x" * 500, "previous_response_id": previous}
        previous = json.load(proxy.request("POST", "/v1/responses", request))["id"]
        sizes.append(proxy.shelved_bytes)
    assert len(vendor.requests[-1].json["messages"]) == 399
    assert sizes[199] < 200 * (500 + 5 * 1024)
    assert sizes[199] < 2.2 * sizes[99]


def test_keep_off_stores_nothing(start):
    proxy = start("responses: {keep: off}")
    first = say(proxy, "one")
    with pytest.raises(openai.BadRequestError, match=r"responses\.keep"):
        say(proxy, "two", first.id)
    assert (first.store, proxy.request("GET", f"/v1/responses/{first.id}", headers=WEB).status) == (False, 404)
    assert proxy.shelved_bytes == 0


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
@pytest.mark.parametrize("shared", [False, True])
def test_a_prompt_reaches_the_store_only_if_shared(start, request, tmp_path, kind, shared):
    store = request.getfixturevalue("redis_server").url if kind == "redis" else tmp_path / "usage.db"
    settings = f'store: "{store}"\n        responses: {{shared: {shared}}}'
    first = start(settings)
    response = say(first, "PRIVATE")
    first.close()
    if kind == "redis":
        redis = request.getfixturevalue("redis_server").client()
        redis.config_set("rdbcompression", "no")
        held = b"".join(redis.dump(key) or b"" for key in redis.keys("*"))
    else:
        held = subprocess.run(["cat", *tmp_path.glob("usage.db*")], capture_output=True, check=True).stdout
    assert (b"PRIVATE" in held) == shared
    with contextlib.nullcontext() if shared else pytest.raises(openai.NotFoundError, match=r"responses\.shared"):
        assert say(start(settings), "more", response.id).output_text == "PRIVATE|more"


def test_a_shared_store_that_is_down_costs_no_answer(start, redis_server):
    proxy = start(f'store: "{redis_server.url}"\n        responses: {{shared: true}}')
    redis_server.close()
    first = say(proxy, "one")
    with pytest.raises(openai.InternalServerError, match="stored responses cannot be reached"):
        say(proxy, "two", first.id)


@pytest.fixture
def store_is_ready(monkeypatch):
    """Nothing is stored until this event is set, and an answer's end does not wait for that."""
    is_ready = asyncio.Event()
    put = StoredResponses.put

    async def slow_put(responses, entries):
        await is_ready.wait()
        await put(responses, entries)

    monkeypatch.setattr(StoredResponses, "put", slow_put)
    monkeypatch.setattr(response_keeper, "MAX_WAIT_S", 0)
    return is_ready


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_response_that_is_still_being_stored_is_not_called_unknown(pair, vendor, store_is_ready, is_streamed):
    writer, other = pair
    vendor.plays(stream(text("Hi"), finish(), DONE))
    answer = say(writer, "one", stream=is_streamed)
    first = list(answer)[-1].response if is_streamed else answer
    responses = responses_of(other)

    def status_of(ask):
        try:
            ask(first.id)
        except openai.APIStatusError as error:
            return error.status_code
        return 200

    # Another process learns of the response from a note, which is written in the background.
    wait_until(lambda: status_of(responses.retrieve) == 503)
    assert status_of(lambda previous: say(other, "two", previous)) == status_of(responses.delete) == 503
    writer.call(store_is_ready.set)
    wait_until(lambda: status_of(responses.retrieve) == 200)
    assert (status_of(responses.delete), status_of(responses.retrieve)) == (200, 404)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_what_waits_for_a_slow_store_counts_in_memory(start_proxy, vendor, store_is_ready, is_streamed):
    vendor.plays(stream(text("a" * 100_000), finish(), DONE))
    proxy = start_proxy(plain_config(vendor) + "\nlimits: {body: 1MiB, bodies: 4MiB}")
    request = {"model": "chat", "input": "q" * 400_000, "stream": is_streamed}
    answered = 0
    while (response := proxy.request("POST", "/v1/responses", request)).status == 200:
        response.read()
        answered += 1
        proxy.record(answered)
        assert proxy.memory_used > answered * 500_000
    assert (response.status, b"limits.bodies" in response.read()) == (503, True)
    proxy.call(store_is_ready.set)
    wait_until(lambda: proxy.memory_used == 0)


def test_compact_gives_a_summary_that_stands_for_the_conversation(start, claude):
    proxy = start()
    claude.answers("Hello, Ada.", "The user is called Ada.", repeats)
    first = say(proxy, "My name is Ada.")
    with proxy.openai("web-token") as client:
        compacted = client.responses.compact(model="chat", previous_response_id=first.id)
    assert "My name is Ada." in claude.conversations[-1].text
    assert (compacted.object, [item.type for item in compacted.output]) == ("response.compaction", ["compaction"])
    say(proxy, [*compacted.output, {"role": "user", "content": "Who am I?"}])
    assert "The user is called Ada." in claude.conversations[-1].text


def test_a_chain_goes_on_from_the_summary_that_a_trigger_asked_for(start, claude):
    proxy = start()
    claude.answers("Hello, Ada.", "The user is called Ada.", repeats)
    summary = say(proxy, [{"type": "compaction_trigger"}], say(proxy, "My name is Ada.").id)
    say(proxy, "Who am I?", summary.id)
    assert "The user is called Ada." in claude.conversations[-1].text
    assert "My name is" not in claude.conversations[-1].text
