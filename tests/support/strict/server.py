"""A vendor on a real socket that checks each key and request, and answers from a script."""

import importlib
import json
import re
from dataclasses import replace
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.strict import faults
from tests.support.strict.check import MAKERS, MODULES, check
from tests.support.strict.conversation import Conversation, Tool
from tests.support.strict.errors import Refused, refuse_if
from tests.support.strict.script import Answer, Call, Usage
from tests.support.vendor import Vendor, hang_up, stream, whole

# The end of a path, under any base: its dialect, and whether it only counts tokens.
PATHS = {
    "/chat/completions": ("openai", False),
    "/responses": ("responses", False),
    "/responses/input_tokens": ("responses", True),
    "/messages": ("anthropic", False),
    "/messages/count_tokens": ("anthropic", True),
    ":generateContent": ("gemini", False),
    ":streamGenerateContent": ("gemini", False),
    ":countTokens": ("gemini", True),
}
MODELS = {
    "openai": ["gpt-4.1", "gpt-5.6-sol"],
    "responses": ["gpt-4.1", "gpt-5.6-sol"],
    "anthropic": ["claude-haiku-4-5", "claude-opus-5"],
    "gemini": ["gemini-3.5-flash", "gemini-3.1-pro-preview"],
}


class StrictVendor(Vendor):
    """With no `key` it takes any, or none. OpenAI and Azure serve both chat and Responses, as the real ones do."""

    def __init__(self, dialect, vendor=None, key=None, tls=None):
        self.dialect = dialect
        self.vendor = vendor or MAKERS[dialect]
        self.key = key
        self.models = list(MODELS[dialect])  # These are only for the model list. A request may name any model.
        self.context_limit = None  # in `Conversation.tokens`
        self.trusting = False  # as for `refusal`
        self.conversations = []  # of the requests that passed the check
        self.refused = []  # the status and body of each request that did not
        self._answers = [Answer("Hello")]
        self._faults = []
        self._dialects = ("openai", "responses") if self.vendor in ("openai", "azure") else (dialect,)
        _api(dialect)  # Its SDK takes a while to load, which is better spent outside a client's timeout.
        super().__init__(tls)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def answers(self, *answers):
        """One for each request, and the last is repeated. Each is an `Answer`, a single part of one, or a function
        of the `Conversation` that gives one of those."""
        self._answers = list(answers)
        return self

    def fails(self, *upcoming):
        """One fault for each of the next requests that pass the check; None lets one through."""
        self._faults = list(upcoming)
        return self

    def _play(self, peer, request):
        self.requests.append(request)
        url = urlsplit(request.target)
        dialect, counts = next((PATHS[end] for end in PATHS if url.path.endswith(end)), (None, False))
        known = dialect in self._dialects and request.method == "POST"
        dialect = dialect if known else self.dialect
        try:
            self._check_key(dialect, request, url)
            if request.method == "GET" and url.path.endswith("/models"):
                script = whole(_api(dialect).models(self.models))
            else:
                refuse_if(not known, f"Invalid URL ({request.method} {url.path})", status=404)
                script = (self._count if counts else self._generate)(dialect, request, url)
        except Refused as refused:
            script = whole(refused.body(dialect, self.vendor), refused.status, headers=refused.headers)
        for step in script:
            step(peer) if callable(step) else peer.send(step)

    def _check_key(self, dialect, request, url):
        headers = request.headers
        bearer = headers.get("authorization", "").partition("Bearer ")[2]
        if self.vendor == "azure":
            key = headers.get("api-key") or bearer
        elif dialect == "gemini" and self.vendor != "vertex":
            key = headers.get("x-goog-api-key") or parse_qs(url.query).get("key", [""])[0]
        else:
            key = (dialect == "anthropic" and headers.get("x-api-key")) or bearer
        if self.key is not None and key != self.key:
            raise faults.bad_key(dialect, key)

    def _read(self, dialect, request, url, completed=lambda body: body):
        try:
            body = _json_object(request)
            in_path = re.search("/(?:models|deployments)/([^:/]+)", url.path)
            model = unquote(in_path[1]) if in_path else body.get("model")
            refuse_if(not model or not isinstance(model, str), "you must provide a model parameter")
            body = completed(body)
            check(dialect, model, body, self.vendor, request.headers, self.trusting)
            unversioned = dialect == "anthropic" and "anthropic-version" not in request.headers
            refuse_if(unversioned, "anthropic-version: header is required")
        except Refused as refused:
            self.refused.append((refused.status, refused.body(dialect, self.vendor)))
            raise
        conversation = Conversation(dialect, self.vendor, model, body)
        _api(dialect).read(conversation)
        return conversation

    def _count(self, dialect, request, url):
        return whole(_api(dialect).count(self._read(dialect, request, url, _as_generation(dialect)).tokens))

    def _generate(self, dialect, request, url):
        conversation = self._read(dialect, request, url)
        self.conversations.append(conversation)
        if self.context_limit and conversation.tokens > self.context_limit:
            raise faults.too_long(conversation, self.context_limit)
        with self._lock:
            fault = self._faults.pop(0) if self._faults else None
        if fault:
            fault.before(conversation, request.peer)
        cut = fault if isinstance(fault, faults.Cut) else None
        return _script(conversation, self._next_answer(conversation, keep=cut), url, cut)

    def _next_answer(self, conversation, keep):
        with self._lock:
            answer = self._answers.pop(0) if len(self._answers) > 1 and not keep else self._answers[0]
        answer = answer(conversation) if callable(answer) else answer
        answer = answer if isinstance(answer, Answer) else Answer(answer)
        parts = [_aimed(part, conversation) if isinstance(part, Call) else part for part in answer.parts]
        return Answer(*parts, usage=answer.usage or Usage(conversation.tokens, 10), finish=answer.finish)


def _api(dialect):
    importlib.import_module(f"tests.support.strict.rules.{MODULES[dialect]}")
    return importlib.import_module(f"tests.support.strict.apis.{MODULES[dialect]}")


def _json_object(request):
    try:
        body = request.json
    except ValueError:
        body = None
    refuse_if(not isinstance(body, dict), "We could not parse the JSON body of your request.")
    return body


def _as_generation(dialect):
    """Turns a request to count tokens into the request that it stands for, so that it can be checked."""

    def completed(body):
        if dialect == "anthropic":
            for name in ("max_tokens", "stream"):
                refuse_if(name in body, f"{name}: Extra inputs are not permitted")
            return body | {"max_tokens": body.get("thinking", {}).get("budget_tokens", 0) + 1}
        if dialect == "gemini":
            return body.get("generateContentRequest", body)
        return body

    return completed


def _aimed(call, conversation):
    """The call as the offered tool takes it. A free-text tool in translation is a function of one string."""
    tool = conversation.tool(call.name) or Tool(call.name, free_text=conversation.dialect in ("openai", "responses"))
    arguments = call.arguments
    if isinstance(arguments, str) and not tool.free_text:
        arguments = {next(iter((tool.schema or {}).get("properties") or ["input"])): arguments}
    return replace(call, name=tool.name, arguments=arguments, namespace=call.namespace or tool.namespace)


def _script(conversation, answer, url, cut):
    api = _api(conversation.dialect)
    gemini_stream = url.path.endswith(":streamGenerateContent")
    if gemini_stream and "alt=sse" not in url.query:
        frames = api.array_frames(conversation, answer)
        content_type = "application/json"
    elif gemini_stream or conversation.body.get("stream"):
        frames = api.frames(conversation, answer)
        content_type = "text/event-stream"
    else:
        body = json.dumps(api.whole(conversation, answer)).encode()
        (response,) = whole(body)
        return [response.removesuffix(body) + cut.part_of(body), hang_up] if cut else [response]
    return stream(*([*cut.part_of(frames), hang_up] if cut else frames), content_type=content_type)
