"""Real agents, through a real rawproxy, to strict mock vendors. `make agents` runs it."""

import json
import re
import time
from dataclasses import dataclass

import pytest

from tests.agents.job import FOUND, FROM_MEMORY, QUERY, SUMMARY
from tests.agents.targets import DIALECTS
from tests.support.strict import Answer, Cut, Delay, RateLimit, Search, ServerError, Usage
from tests.support.strict.faults import too_long

NAMES = ("claude", "codex", "gemini")


def rotated(turn):
    """Agents are slow to start. So each meets one dialect in a case, and another in the next case."""
    return [(name, DIALECTS[(turn + at) % len(DIALECTS)]) for at, name in enumerate(NAMES)]


def failures(proxy):
    """The codes that the agent was given. Claude Code greets its vendor at a path that is no API's."""
    assert proxy.stop() == 0
    return [line["code"] for line in map(json.loads, proxy.out) if line["code"] != "OK" and line["method"] == "POST"]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("agent", [*NAMES, "codex-gpt-5.5"])
def test_a_job_is_finished(job, strict, gateway, dialect):
    proxy = gateway(strict(dialect, job.model))
    job.finish(proxy.url)
    assert failures(proxy) == []


@dataclass
class Late:
    """A fault that comes once our heartbeat has sent the head."""

    fault: object

    def before(self, conversation, peer):
        time.sleep(1)
        self.fault.before(conversation, peer)


IMPATIENT, BEATING = {"timeouts": {"first_byte": "2s"}}, {"heartbeat": "300ms"}
# What the vendor does, the route's settings, and the code that the agent must then get over.
FAULTS = {
    "429": ([RateLimit(2)], {}, "RATE_LIMIT"),
    "three-500s": ([ServerError()] * 3, {}, "UPSTREAM_ERROR"),
    "first_byte": ([Delay(60)], IMPATIENT, "TIMEOUT"),
    "cut": ([Cut(0.6)], {}, "TRUNCATED"),
    "three-503s": ([ServerError(503)] * 3, {}, "OVERLOADED"),
    "late-429": ([Late(RateLimit(2))], BEATING, "RATE_LIMIT"),
    "late-first_byte": ([Delay(60)], IMPATIENT | BEATING, "TIMEOUT"),
    "late-503s": ([Late(ServerError(503))] * 3, BEATING, "OVERLOADED"),
}


@pytest.mark.parametrize(
    ("fault", "agent", "dialect"), [(fault, *pair) for turn, fault in enumerate(FAULTS) for pair in rotated(turn)]
)
def test_a_fault_is_survived(job, strict, gateway, fault, dialect):
    faults, settings, code = FAULTS[fault]
    vendor = strict(dialect, job.model)
    job.after_first_step = lambda: vendor.fails(*faults)
    proxy = gateway(vendor, **settings)
    job.finish(proxy.url)
    assert code in failures(proxy)


@pytest.mark.parametrize("agent", ["claude"])
def test_the_default_first_byte_does_not_end_a_run(job, strict, gateway):
    proxy = gateway(strict("openai", job.model).fails(Delay(12)), preset=False, timeouts={})
    job.finish(proxy.url)
    assert failures(proxy) == ["TIMEOUT"]


@pytest.mark.parametrize(
    ("agent", "first", "second"),
    [
        ("claude", "anthropic", "gemini"),
        ("claude", "openai", "anthropic"),
        ("codex", "responses", "anthropic"),
        ("codex", "gemini", "responses"),
        ("gemini", "gemini", "openai"),
        ("gemini", "responses", "gemini"),
    ],
)
def test_another_vendor_takes_over_in_mid_job(job, strict, gateway, first, second):
    failing, backup = strict(first, job.model), strict(second, job.model)
    job.after_first_step = lambda: failing.fails(*[ServerError()] * 100)
    proxy = gateway(failing, backup)
    job.finish(proxy.url)
    assert [len(asked.calls) for asked in backup.conversations] == [2, 3]
    assert failures(proxy) == []


@pytest.mark.parametrize(("agent", "dialect"), [*rotated(0), *rotated(3)])
def test_an_agent_compacts_when_the_counts_say_so(job, strict, gateway, agent, dialect):
    def model(asked):
        answer = job.model(asked)
        is_long = isinstance(answer, Answer) and len(job.results) == 1 and not job.summaries
        return Answer(*answer.parts, usage=Usage(990_000, 10, cached=900_000)) if is_long else answer

    vendor = strict(dialect, "Hello.")
    proxy = gateway(vendor)
    if agent == "gemini":  # it summarises only what came before the user's last words
        assert job.run(proxy.url, "--model flash").status == 0
    vendor.answers(model)
    job.finish(proxy.url, "--resume latest" if agent == "gemini" else "")
    assert SUMMARY in vendor.conversations[-1].text
    assert failures(proxy) == []


class TooLong:
    def before(self, conversation, peer):
        raise too_long(conversation, conversation.tokens - 100)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("agent", ["claude"])  # the others stop at this refusal, even from their own vendors
def test_an_agent_compacts_when_the_vendor_says_so(job, strict, gateway, dialect):
    vendor = strict(dialect, job.model)
    job.after_first_step = lambda: vendor.fails(TooLong())
    proxy = gateway(vendor)
    job.finish(proxy.url)
    assert SUMMARY in vendor.conversations[-1].text
    assert failures(proxy) == ["CONTEXT_TOO_LONG"]


@pytest.mark.parametrize(
    ("agent", "dialect"),
    [
        ("claude", "responses"),
        ("claude", "anthropic"),
        ("claude", "gemini"),
        ("gemini", "anthropic"),
        ("gemini", "gemini"),
    ],
)
def test_a_search_brings_its_sources(job, strict, gateway, dialect):
    job.steps += job.agent.search(QUERY)
    job.finish(gateway(strict(dialect, job.model)).url)
    assert FOUND in job.results[-1]


@pytest.mark.parametrize(("dialect", "route"), [("openai", {}), ("anthropic", {"drop": ["web_search"]})])
@pytest.mark.parametrize("agent", ["claude", "gemini"])
def test_no_result_is_made_up_where_there_is_no_search(job, strict, gateway, dialect, route):
    job.steps += job.agent.search(QUERY)
    job.finish(gateway(strict(dialect, job.model), **route).url)
    assert FROM_MEMORY not in job.results[-1]
    assert re.search("400.*(search|server tool)", job.results[-1], re.IGNORECASE)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("agent", ["codex-gpt-5.5"])  # with its default model Codex offers no search
def test_codex_searches_in_mid_answer_where_it_can(job, strict, gateway, dialect):
    def model(asked):
        if asked.can_search and not asked.calls:
            return Answer(Search(QUERY, FOUND), "It is blue.", job.steps[0])
        return job.model(asked)

    run = job.finish(gateway(strict(dialect, model)).url)
    assert (QUERY in run.output) == (dialect != "openai")


@pytest.mark.parametrize("agent", ["codex"])
def test_a_key_that_is_refused_after_a_heartbeat_stops_it_too(job, strict, gateway):
    vendor = strict("openai", job.model).fails(*[Late(ServerError(401))] * 2)
    run = job.run(gateway(vendor, **BEATING).url)
    assert (run.status, "gateway's credential" in run.output, len(vendor.requests)) == (1, True, 1), run.output


@pytest.mark.parametrize(("agent", "dialect"), rotated(1))
def test_a_refused_key_stops_the_agent_and_says_why(job, strict, gateway, dialect):
    vendor = strict(dialect, job.model)
    vendor.key = "another"
    run = job.run(gateway(vendor).url)
    assert run.status > 0
    assert re.search(f"{vendor.vendor}/.*(API key|x-api-key)", run.output), run.output
    assert len(vendor.requests) <= 3
