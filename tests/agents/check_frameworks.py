"""Tool loops of agent frameworks, each with its defaults. `make agents` runs it."""

import asyncio
import contextlib
import functools
import json
import re
from types import SimpleNamespace

import agents
import openai
import pytest

from tests.agents.programs import HERE, TOKEN, run
from tests.agents.targets import DIALECTS
from tests.support.process import serve
from tests.support.strict import Answer, Call, RateLimit, Thought
from tests.support.typed_vendors import Bedrock, DashScope, Ollama

# A chat request goes to a chat vendor as it is, until it has been refused.
REPAIRED = {"openai": ["`reasoning_content`"], "responses": ["Function tools with reasoning_effort"]}
EXPECTED = "Read: the text of a, the text of b"
TYPED_VENDORS = {"bedrock": Bedrock, "dashscope": DashScope, "ollama": Ollama}


def model(asked):
    if len(asked.calls) < 2:
        return Answer(Thought("Which next?"), "Reading.", Call("read", {"path": "ab"[len(asked.calls)]}))
    return "Read: " + ", ".join(re.search("the text of .", call.result)[0] for call in asked.calls)


def model_of_bytes(body):
    """The same model, for the mocks that do not take a conversation apart."""
    results = re.findall('"(the text of .)', body.decode())
    if len(results) < 2:
        return Answer(Thought("Which next?"), "Reading.", Call("read", {"path": "ab"[len(results)]}))
    return Answer("Read: " + ", ".join(results))


@agents.function_tool
def read(path: str) -> str:
    """Reads a file."""
    return f"the text of {path}"


@pytest.fixture(params=[*DIALECTS, *TYPED_VENDORS, "failover"])
def proxy(request, strict, gateway, cleanup, tmp_path):
    """It has two workers. With `failover`, each step of the tool loop is answered by another translated target."""
    if request.param in TYPED_VENDORS:
        vendor = cleanup.enter_context(contextlib.closing(TYPED_VENDORS[request.param]()))
        vendor.answers(model_of_bytes)
        config = f"""
            workers: 2
            providers: {{mock: {{dialect: {request.param}, base_url: "{vendor.url}"}}}}
            routes: [{{model: "*", to: mock/model}}]
            clients: {{agent: {{token: {TOKEN}}}}}
        """
        return cleanup.enter_context(serve(tmp_path, config))
    if request.param != "failover":
        return gateway(strict(request.param, model, REPAIRED.get(request.param, ())), workers=2)

    def only_step(step, conversation, peer):
        if len(conversation.calls) != step:
            # Server errors would put the target in a cooldown whenever one worker happened to get three in a row.
            RateLimit(retry_after=0).before(conversation, peer)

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
