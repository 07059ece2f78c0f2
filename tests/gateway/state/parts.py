"""A route with `reconnect`, a vendor that writes when the test says, and a reader of events."""

import functools
import json
import queue
from typing import NamedTuple

import openai

from tests.support.harness import HELLO
from tests.support.vendor import DONE, LAST_CHUNK, PATIENCE_S, chunk, finish, hang_up, head, text, usage

WEB, APP = ({"Authorization": f"Bearer {name}-token"} for name in ("web", "app"))
CLIENTS = "{web: {token: web-token}, app: {token: app-token}}"


def config(vendor, route="reconnect: 30s", more="", clients=CLIENTS):
    return f"""
        providers: {{mock: {{dialect: openai, base_url: "{vendor.url}/v1"}}}}
        routes: [{{model: chat, to: mock, retries: 0, flush: off, timeouts: {{idle: 10m}}, {route}}}]
        clients: {clients}
        {more}
    """


@functools.cache
def _any_client():
    return openai.OpenAI(api_key="unused", max_retries=0, timeout=PATIENCE_S)


def responses_of(proxy, token="web-token"):
    """The SDK's Responses API. All share one HTTP client, since making one takes longer than most requests."""
    return _any_client().with_options(base_url=f"{proxy.url}/v1", api_key=token).responses


class Writer:
    """The script of a vendor that sends what the test tells it to, and notices when its call is closed."""

    def __init__(self):
        self._orders = queue.Queue()
        self.script = [head(), self._follow_orders]

    def says(self, *texts):
        for each in texts:
            self.sends(text(each))

    def sends(self, frame):
        self._orders.put(chunk(frame))

    def ends(self):
        self._orders.put(chunk(finish() + usage(10, 20) + DONE) + LAST_CHUNK)
        self._orders.put(None)

    def _follow_orders(self, peer):
        peer.socket.settimeout(0.005)
        for _ in range(PATIENCE_S * 200):
            while not self._orders.empty():
                if (order := self._orders.get()) is None:
                    peer.socket.settimeout(None)
                    return
                peer.socket.settimeout(PATIENCE_S)
                peer.send(order)
                peer.socket.settimeout(0.005)
            try:
                if not peer.socket.recv(1):
                    break
            except TimeoutError:
                pass
        hang_up(peer)


class Event(NamedTuple):
    id: str | None
    name: str
    data: dict


class Reading:
    """One GET of a ticket's URL."""

    def __init__(self, proxy, url, after=None):
        self.connection = proxy.send("GET", url, headers={"Last-Event-ID": after} if after else {})
        self.response = self.connection.getresponse()
        self.status = self.response.status
        self.last_id = after
        self.text = ""
        self.last = None  # The event that ended the answer.

    def next(self):
        """Returns None at the end of the response."""
        fields = {}
        for line in iter(self.response.readline, b""):
            name, _, value = line.decode().rstrip("\n").partition(": ")
            fields[name] = value
            if not name and "data" in fields:
                return self._note(Event(fields.get("id"), fields.get("event", "message"), json.loads(fields["data"])))
        return None

    def _note(self, event):
        if event.name == "message":
            assert event.id, event
            self.last_id = event.id
            if event.data["type"] == "delta":
                self.text += event.data["content"]
            else:
                assert self.last is None
                self.last = event.data
        return event

    def until(self, ending):
        while not self.text.endswith(ending):
            assert self.next(), (self.text, self.last)
        return self

    def rest(self):
        """Reads to the end. Returns this response's text, and the code of its last event."""
        while self.next():
            pass
        return self.text, self.last and (self.last["code"] or self.last["type"])

    def drop(self):
        self.response.close()
        self.connection.close()
        return self.last_id


def ticket(proxy, headers=WEB):
    response = proxy.request("POST", "/v1/tickets", {"model": "chat", "messages": HELLO}, headers)
    assert response.status == 201, response.read()
    return json.load(response)["url"]


def ask_for_transcript(proxy, url, headers=WEB):
    return proxy.send("GET", url.replace("/stream/", "/tickets/"), headers=headers)


def transcript(proxy, url, headers=WEB):
    response = ask_for_transcript(proxy, url, headers).getresponse()
    return json.load(response) if response.status == 200 else response.status
