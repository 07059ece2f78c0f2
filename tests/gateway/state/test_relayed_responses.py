"""Responses that a vendor stores: each later request must reach the account that has them."""

import contextlib
import subprocess

import openai
import pytest

from tests.gateway.state.parts import CLIENTS, WEB, responses_of
from tests.support.raw import backend, dial  # noqa: F401
from tests.support.storing_vendor import StoringVendor
from tests.support.strict import Answer, ServerError, Thought
from tests.support.vendor import chunk, error, head, wait_until, whole

KEYS = [f"sk-the-key-of-account-{number}" for number in range(3)]


def repeats(asked):
    return Answer(Thought("Hm."), "|".join(turn.text for turn in asked.turns if turn.role == "user"))


@pytest.fixture
def vendors(cleanup):
    return [cleanup.enter_context(StoringVendor()).answers(repeats) for _ in range(3)]


def config(vendors, to="[[a/gpt-4.1, b/gpt-4.1]]", keys=KEYS, clients=CLIENTS, more=""):
    """The provider `a` has two replicas and several keys, and `b` has one of each."""
    first, second, third = (f'"{vendor.url}/v1"' for vendor in vendors)
    return f"""
        providers:
          a: {{dialect: responses, base_url: [{first}, {second}], keys: [{", ".join(keys)}]}}
          b: {{dialect: responses, base_url: {third}, keys: [{KEYS[0]}]}}
        routes: [{{model: chat, to: {to}, retries: 0, balance: affinity}}, {{model: other, to: [b/gpt-5, a/gpt-5]}}]
        clients: {clients}
        {more}
    """


def say(proxy, words, previous=None, token="web-token", model="chat", stream=False, **options):
    create = responses_of(proxy, token).create
    answer = create(model=model, input=words, previous_response_id=previous, stream=stream, **options)
    return [event.response for event in answer if event.type == "response.completed"][-1] if stream else answer


def sent(vendors):
    return sum(len(vendor.requests) for vendor in vendors)


@pytest.mark.parametrize("stream", [False, True])
def test_a_follow_up_goes_straight_to_its_own_target_replica_and_key(start_proxy, vendors, stream):
    proxy = start_proxy(config(vendors))
    number = 0
    # Which account a conversation gets is a matter of chance, so this goes on until there have been several.
    while len({(vendor, each.headers["authorization"]) for vendor in vendors for each in vendor.requests}) < 4:
        number += 1
        first = say(proxy, f"one{number}", stream=stream)
        assert say(proxy, "two", first.id, model="other" if number % 2 else "chat").output_text == f"one{number}|two"
        more = {"role": "user", "content": "more"}
        assert say(proxy, [{"type": "item_reference", "id": first.output[-1].id}, more]).output_text == "more"
        assert say(proxy, [more, *first.output, more]).output_text == "more|more"
    assert sent(vendors) == 4 * number


def test_a_follow_up_goes_to_the_target_that_was_failed_over_to(start_proxy, vendors):
    vendors[2].fails(ServerError())
    proxy = start_proxy(config(vendors, "[b/gpt-4.1, a/gpt-4.1]"))
    first = say(proxy, "one")
    proxy.skip(3600)
    assert (say(proxy, "two", first.id).output_text, sent(vendors)) == ("one|two", 3)


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_an_origin_survives_a_restart_and_holds_no_prompt_or_key(start_proxy, vendors, tmp_path, request, kind):
    store = request.getfixturevalue("redis_server").url if kind == "redis" else tmp_path / "usage.db"
    with contextlib.closing(start_proxy(config(vendors, "a/gpt-4.1", more=f'store: "{store}"'))) as proxy:
        firsts = [say(proxy, f"PRIVATE{number}") for number in range(4)]
    if kind == "sqlite":
        held = subprocess.run(["cat", *tmp_path.glob("usage.db*")], capture_output=True, check=True).stdout
        assert not any(secret.encode() in held for secret in ["PRIVATE", firsts[0].id, *KEYS])
    proxy = start_proxy(config(vendors, keys=KEYS[::-1], more=f'store: "{store}"'))
    assert [say(proxy, "two", first.id).output_text for first in firsts] == [f"PRIVATE{n}|two" for n in range(4)]
    assert sent(vendors) == 8


def test_an_unknown_id_is_offered_to_each_account(start_proxy, vendors):
    with contextlib.closing(start_proxy(config(vendors))) as forgetful:
        firsts = [say(forgetful, f"one{number}") for number in range(6)]
    proxy = start_proxy(config(vendors))
    assert [say(proxy, "two", first.id).output_text for first in firsts] == [f"one{n}|two" for n in range(6)]
    assert say(proxy, [{"id": firsts[0].output[-1].id}, {"role": "user", "content": "more"}]).output_text == "more"

    before = sent(vendors)
    with pytest.raises(openai.BadRequestError, match="Previous response with id 'resp_0' not found"):
        say(proxy, "two", "resp_0")
    assert sent(vendors) - before == 2 * len(KEYS) + 1
    with pytest.raises(openai.NotFoundError), proxy.openai("web-token") as client:
        client.responses.retrieve(firsts[0].id)  # With several clients, it might be another's.


def test_with_one_client_an_unknown_id_can_be_retrieved(start_proxy, vendors):
    with contextlib.closing(start_proxy(config(vendors))) as forgetful:
        firsts = [say(forgetful, f"one{number}") for number in range(4)]
    with start_proxy(config(vendors, clients="{web: {token: web-token}}")).openai("web-token") as client:
        assert [client.responses.retrieve(first.id).output for first in firsts] == [first.output for first in firsts]
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve("resp_0")


def test_retrieve_stream_list_cancel_and_delete(start_proxy, vendors):
    proxy = start_proxy(config(vendors))
    plain = say(proxy, "one")
    background = say(proxy, "two", background=True)
    with proxy.openai("web-token") as client:
        responses = client.responses
        assert responses.retrieve(plain.id, include=["reasoning.encrypted_content"]).output == plain.output
        assert [event.response.id for event in responses.retrieve(background.id, stream=True)] == [background.id]
        assert [item.content for item in responses.input_items.list(plain.id).data] == ["one"]
        assert responses.cancel(background.id).status == "cancelled"
        with pytest.raises(openai.BadRequestError, match="Only background responses"):
            responses.cancel(plain.id)
        responses.delete(plain.id)
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(plain.id)
    assert sent(vendors) == 9
    wait_until(lambda: proxy.memory_used == 0)


def test_large_events_of_background_streams_count_in_memory_and_do_not_pile_up(start_proxy, backend, dial):  # noqa: F811
    proxy = start_proxy(f"""
        providers: {{a: {{dialect: responses, base_url: "{backend.url}"}}}}
        routes: [{{model: chat, to: a}}]
        limits: {{body: 1MiB, bodies: 16MiB}}
    """)
    event = b"data: " + b"a" * (8 << 20)
    clients = []
    # The kernel takes some of each event, so the number of clients that it takes to fill the limit varies.
    while not proxy.records:
        assert len(clients) < 10
        unsent = proxy.memory_in_send_buffers
        clients.append(dial(proxy, small=True).ask("GET", "/v1/responses/resp_1?stream=true"))
        vendor, _ = backend.request()
        with contextlib.suppress(ConnectionError):
            vendor.send(head() + chunk(event))
            wait_until(lambda: proxy.records or proxy.memory_used - proxy.memory_in_send_buffers > 7 << 20)
            vendor.send(chunk(b"\n\n"))
        wait_until(lambda unsent=unsent: proxy.records or proxy.memory_in_send_buffers > unsent)
    assert "limits.bodies" in proxy.record().reason
    for client in clients[:-1]:
        assert (client.head().status, client.chunk()) == (200, event + b"\n\n")
    wait_until(lambda: proxy.memory_used == 0)


def test_one_client_cannot_reach_anothers(start_proxy, vendors):
    proxy = start_proxy(config(vendors))
    own = say(proxy, "secret", stream=True)
    with proxy.openai("app-token") as other:
        responses = other.responses
        for attempt in responses.retrieve, responses.cancel, responses.delete, responses.input_items.list:
            with pytest.raises(openai.NotFoundError):
                attempt(own.id)
        for attempt in responses.create, responses.compact, responses.input_tokens.count:
            with pytest.raises(openai.NotFoundError):
                attempt(model="chat", input="And?", previous_response_id=own.id)
    with pytest.raises(openai.NotFoundError):
        say(proxy, [{"type": "item_reference", "id": own.output[-1].id}], token="app-token")
    assert sent(vendors) == 1


def test_a_client_cannot_take_an_id_over_by_having_it_echoed(start_proxy, vendors, vendor):
    proxy = start_proxy(config([*vendors[:2], vendor], "b/gpt-4.1"))
    echoed = {"type": "message", "id": "msg_1", "role": "user", "content": []}
    compaction = {"id": "resp_2", "object": "response.compaction", "output": [echoed, {"type": "compaction"}]}
    vendor.plays(whole({"id": "resp_1", "status": "completed", "output": [echoed]}), whole(compaction))
    say(proxy, "secret")
    responses_of(proxy, "app-token").compact(model="chat", input=[echoed])
    with pytest.raises(openai.NotFoundError):
        say(proxy, [{"type": "item_reference", "id": "msg_1"}], token="app-token")


def test_while_the_store_is_down_only_this_instances_origins_work(start_proxy, vendors, redis_server):
    settings = config(vendors, more=f'store: "{redis_server.url}"')
    maker, other = start_proxy(settings), start_proxy(settings)
    first = say(maker, "one")
    redis_server.close()
    assert say(maker, "two", first.id).output_text == "one|two"
    with pytest.raises(openai.InternalServerError, match="`store` is not answering"):
        say(other, "two", first.id, "app-token")


def test_a_vendor_gets_no_token_of_ours_and_gives_no_key_away(start_proxy, vendor):
    proxy = start_proxy(f"""
        providers: {{a: {{dialect: responses, base_url: "{vendor.url}/v1", keys: [{KEYS[0]}]}}}}
        routes: [{{model: chat, to: a}}]
        clients: {{web: {{token: web-token}}}}
    """)
    vendor.plays(whole({"id": "resp_1", "note": KEYS[0]}), error(401, f"Incorrect key {KEYS[0]}"))
    answers = [proxy.request("GET", "/v1/responses/resp_1?key=web-token&limit=1") for _ in range(2)]
    assert [(answer.status, KEYS[0].encode() in answer.read()) for answer in answers] == [(200, False), (502, False)]
    for path in "..", "%2e%2e", "resp_1/../../files", "resp_1%2f..":
        assert proxy.request("GET", f"/v1/responses/{path}", headers=WEB).status in (400, 404)
    assert [request.target for request in vendor.requests] == ["/v1/responses/resp_1?limit=1"] * 2
