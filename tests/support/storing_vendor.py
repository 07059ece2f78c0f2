"""One account at OpenAI: a strict mock that also stores its responses, and knows no other account's."""

import json
import re
from dataclasses import replace
from urllib.parse import urlsplit

from tests.support.strict import StrictVendor
from tests.support.strict.errors import Refused, refuse_if
from tests.support.strict.rules.responses import items_of
from tests.support.vendor import sse, stream, whole


class StoringVendor(StrictVendor):
    """Each key that it is sent is an account of its own."""

    def __init__(self, key=None):
        super().__init__("responses", "openai", key)
        self._responses = {}  # By key and id: the response, and its input.
        self._items = {}

    def _play(self, peer, request):
        found = re.search("/responses/(resp_[^/]+)(/cancel|/input_items)?$", urlsplit(request.target).path)
        if found is None:
            return super()._play(peer, request)
        self.requests.append(request)
        for step in self._about(request, *found.groups()):
            peer.send(step)
        return None

    def _about(self, request, response_id, action):
        key = request.headers.get("authorization"), response_id
        if key not in self._responses:
            return whole({"error": {"message": f"Response with id '{response_id}' not found."}}, 404)
        response, items = self._responses[key]
        if request.method == "DELETE":
            del self._responses[key]
            return whole({"id": response_id, "object": "response", "deleted": True})
        if action == "/input_items":
            return whole({"object": "list", "data": items, "has_more": False})
        if action == "/cancel" and "content-length" not in request.headers:
            return whole(b"Length Required", 411)
        if action == "/cancel" and not response.get("background"):
            return whole({"error": {"message": "Only background responses can be cancelled."}}, 400)
        if "stream=true" in request.target:
            return stream(sse({"type": "response.completed", "sequence_number": 9, "response": response}))
        return whole(response | ({"status": "cancelled"} if action else {}))

    def _generate(self, dialect, request, url):
        if dialect != "responses":
            return super()._generate(dialect, request, url)
        account = request.headers.get("authorization")
        body = request.json
        items = [self._resolved(account, item) for item in items_of(body)]
        if previous := body.pop("previous_response_id", None):
            if (account, previous) not in self._responses:
                words = f"Previous response with id '{previous}' not found."
                raise Refused(words, "previous_response_id", "previous_response_not_found")
            response, earlier = self._responses[account, previous]
            items[:0] = [*earlier, *response["output"]]
        script = super()._generate(dialect, replace(request, body=json.dumps(body | {"input": items}).encode()), url)
        if body.get("store") is not False:
            response = _response_in(script, body.get("stream")) | {"background": body.get("background", False)}
            self._responses[account, response["id"]] = response, items
            self._items |= {(account, item["id"]): item for item in response["output"]}
        return script

    def _resolved(self, account, item):
        """OpenAI looks a reasoning item up by its id too, unless the item brings its encrypted content."""
        is_bare_reasoning = item["type"] == "reasoning" and item.get("id") and not item.get("encrypted_content")
        if item["type"] != "item_reference" and not is_bare_reasoning:
            return item
        refuse_if((account, item["id"]) not in self._items, f"Item with id '{item['id']}' not found.", status=404)
        return self._items[account, item["id"]]


def _response_in(script, is_streamed):
    if is_streamed:
        return json.loads(script[-2].partition(b"data: ")[2])["response"]
    return json.loads(script[0].partition(b"\r\n\r\n")[2])
