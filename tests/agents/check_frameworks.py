"""Tool loops of agent frameworks, each with its defaults. `make agents` runs it."""

import asyncio
import functools
import json
import re
from types import SimpleNamespace

import agents
import openai
import pytest

from tests.agents.programs import HERE, TOKEN, run
from tests.agents.targets import DIALECTS
from tests.support.strict import Answer, Call, ServerError, Thought

# A chat request goes to a chat vendor as it is, until it has been refused.
REPAIRED = {"openai": ["`reasoning_content`"], "responses": ["Function tools with reasoning_effort"]}
EXPECTED = "Read: the text of a, the text of b"


def model(asked):
    if len(asked.calls) < 2:
        return Answer(Thought("Which next?"), "Reading.", Call("read", {"path": "ab"[len(asked.calls)]}))
    return "Read: " + ", ".join(re.search("the text of .", call.result)[0] for call in asked.calls)


@agents.function_tool
def read(path: str) -> str:
    """Reads a file."""
    return f"the text of {path}"


@pytest.fixture(params=[*DIALECTS, "failover"])
def proxy(request, strict, gateway):
    """It has two workers. With `failover`, each step of the tool loop is answered by another translated target."""
    if request.param != "failover":
        return gateway(strict(request.param, model, REPAIRED.get(request.param, ())), workers=2)

    def only_step(step, conversation, peer):
        if len(conversation.calls) != step:
            ServerError().before(conversation, peer)

    vendors = [strict(dialect, model, REPAIRED.get(dialect, ())) for dialect in ("anthropic", "openai", "gemini")]
    for step, vendor in enumerate(vendors):
        vendor.fails(*[SimpleNamespace(before=functools.partial(only_step, step))] * 200)
    return gateway(*vendors, workers=2)


@pytest.mark.parametrize("way", ["chat", "responses", "previous_response_id"])
def test_openai_agents(proxy, way):
    async def answers():
        async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key=TOKEN) as client:
            provider = agents.OpenAIProvider(openai_client=client, use_responses=way != "chat")
            agent = agents.Agent(name="Reader", model="chat", instructions="Be brief.", tools=[read])
            options = {"run_config": agents.RunConfig(model_provider=provider, tracing_disabled=True)}
            chains = way == "previous_response_id"
            whole = await agents.Runner.run(agent, "Read both.", auto_previous_response_id=chains, **options)
            streamed = agents.Runner.run_streamed(agent, "Read both.", auto_previous_response_id=chains, **options)
            async for _ in streamed.stream_events():
                pass
            history = [] if chains else streamed.to_input_list()
            options["previous_response_id"] = streamed.last_response_id if chains else None
            again = await agents.Runner.run(agent, [*history, {"role": "user", "content": "Again."}], **options)
            return [whole.final_output, streamed.final_output, again.final_output]

    assert asyncio.run(answers()) == [EXPECTED] * 3


def test_the_openai_sdk_with_previous_response_id(proxy):
    tool = {"type": "function", "name": "read", "parameters": read.params_json_schema}
    with proxy.openai(TOKEN, max_retries=2) as client:
        response = client.responses.create(model="chat", input="Read both.", tools=[tool])
        while calls := [item for item in response.output if item.type == "function_call"]:
            path = json.loads(calls[0].arguments)["path"]
            result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": f"the text of {path}"}
            request = {"model": "chat", "input": [result], "tools": [tool], "previous_response_id": response.id}
            with client.responses.stream(**request) as events:
                response = events.get_final_response()
    assert response.output_text == EXPECTED


def test_vercel_ai_sdk(proxy, home):
    ways = "chat", "responses", "messages", "gemini"
    done = run('node "$@"', home, HERE / "vercel.js", proxy.url, *ways)
    assert done.status == 0, done.output
    assert json.loads(done.output.splitlines()[-1]) == {way: [EXPECTED] * 2 for way in ways}
