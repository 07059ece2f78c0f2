"""Many open streams that a test moves on word by word, and a caller that keeps making new requests."""

import http.client
import json
import threading

from rawproxy.net.listener import raise_descriptor_limit
from tests.support.harness import HELLO, events, text_of
from tests.support.vendor import DONE, LAST_CHUNK, chunk, finish, head, text, usage, wait_until

OPENING = [head(), chunk(text("Once,"))]  # After these, the vendor waits for the test.


def ask(proxy, model="quick", **options):
    """One whole exchange. Gives its last event."""
    with proxy.stream(model, **options) as response:
        return list(events(response))[-1]


class Streams:
    """Opens `count` streams at once. `vendor` must serve their model and nothing else."""

    def __init__(self, proxy, vendor, count, headers=(), model="slow"):
        raise_descriptor_limit()
        self.said = "Once,"
        earlier = len(vendor.plays(OPENING).requests)
        body = {"model": model, "messages": HELLO}
        self._connections = [proxy.send("POST", "/v1/stream", body, headers) for _ in range(count)]
        self._responses = [connection.getresponse() for connection in self._connections]
        assert {response.status for response in self._responses} == {200}
        self._peers = [request.peer for request in vendor.requests[earlier:]]

    def say(self, words):
        self.said += words
        self._send(chunk(text(words)))

    def end(self):
        self._send(chunk(finish() + usage(3, 7) + DONE) + LAST_CHUNK)
        return self.outcomes()

    def outcomes(self):
        """For each stream `whole`, `cut`, or the code of its error."""
        outcomes = [self._outcome(response) for response in self._responses]
        for connection in self._connections:
            connection.close()
        return outcomes

    def _outcome(self, response):
        try:
            lines = response.read().splitlines()
        except (http.client.IncompleteRead, ConnectionError):
            return "cut"
        found = [json.loads(line[5:]) for line in lines if line.startswith(b"data:")]
        if found[-1]["type"] == "error":
            return found[-1]["code"]
        assert (found[-1]["type"], text_of(found)) == ("done", self.said)
        return "whole"

    def _send(self, data):
        for peer in self._peers:
            try:
                peer.send(data)
            except OSError:
                continue  # The stream's outcome will show the failure.


class Caller:
    """Makes one request after another, each on a new connection, and fails the test if any does not succeed."""

    def __init__(self, proxy):
        self.results = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(proxy,))

    def _run(self, proxy):
        while not self._stop.wait(0.01):
            try:
                self.results.append(ask(proxy)["type"])
            except Exception as error:
                self.results.append(repr(error))

    def wait_for(self, more):
        wanted = len(self.results) + more
        wait_until(lambda: len(self.results) >= wanted, "more requests")

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, kind, *_):
        self._stop.set()
        self._thread.join()
        assert kind or set(self.results) == {"done"}
