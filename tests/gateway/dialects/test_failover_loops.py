"""Random tool loops from each official SDK to each dialect, with a failover to another vendor and back."""

import contextlib
import random

import pytest
import yaml

from tests.llm.drive import without_marks
from tests.support.harness import Proxy
from tests.support.strict import Answer, Call, ServerError, StrictVendor, Thought
from tests.support.strict.sdk_clients import Chat, Claude, Gemini, Responses
from tests.support.typed_vendors import Bedrock, DashScope, Ollama

# By provider: the dialect, the vendor and the model.
TARGETS = {
    "gpt": ("openai", "openai", "gpt-4.1"),
    "kimi": ("openai", "kimi", "kimi-k2.5"),
    "deepseek": ("openai", "deepseek", "deepseek-v4-pro"),
    "mistral": ("openai", "mistral", "mistral-large-latest"),
    "gemini-chat": ("openai", "gemini", "gemini-3.5-flash"),
    "responses": ("responses", "openai", "gpt-5.6-sol"),
    "haiku": ("anthropic", "anthropic", "claude-haiku-4-5"),
    "opus": ("anthropic", "anthropic", "claude-opus-5"),
    "gemini": ("gemini", "gemini", "gemini-3.5-flash"),
    "dashscope": ("dashscope", "dashscope", "qwen-plus"),
    "ollama": ("ollama", "ollama", "qwen3"),
    "bedrock": ("bedrock", None, "amazon.nova-pro-v1:0"),
}
TYPED = {"dashscope": DashScope, "ollama": Ollama, "bedrock": Bedrock}
WORDS = ("a", "b c", 'say "so"', "naïve", "汉字", "😀", "x\ny", "{}", "\\")
# The members that hold a prompt, in the order in which a vendor reads them.
PROMPT = ("tools", "toolConfig", "system", "instructions", "systemInstruction")
HISTORY = ("messages", "input", "contents")


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        vendors, providers = {}, {}
        for name, (dialect, vendor, _) in TARGETS.items():
            made = TYPED[dialect]() if dialect in TYPED else StrictVendor(dialect, vendor)
            vendors[name] = stack.enter_context(contextlib.closing(made))
            providers[name] = {"dialect": dialect, "base_url": f"{made.url}/v1", "keys": ["key"]}
            providers[name] |= {"vendor": vendor} if vendor else {}
        label = {name: f"{name}/{model}" for name, (_, _, model) in TARGETS.items()}
        routes = [{"model": f"{a}+{b}", "to": [label[a], label[b]]} for a in TARGETS for b in TARGETS if a != b]
        config = yaml.safe_dump({"providers": providers, "routes": routes, "defaults": {"retries": 0}})
        yield vendors, stack.enter_context(contextlib.closing(Proxy(tmp_path_factory.mktemp("loops"), config)))


def some_answer(rng, turn, dialect):
    is_blank = dialect == "anthropic" and rng.random() < 0.5  # the newest Claudes sign thinking that they do not show
    thoughts = [Thought("" if is_blank else f"Hm. {rng.choice(WORDS)}")] * rng.randrange(2)
    texts = [f"Step {turn}: {rng.choice(WORDS)}"] * rng.randrange(2)
    calls = [Call("read", {"path": f"{turn}/{at}/{rng.choice(WORDS)}"}) for at in range(rng.randint(1, 3))]
    return Answer(*thoughts, *texts, *calls)


def prompt(request):
    """What a vendor caches, as a list that the next turn's should start with."""
    body = without_marks(request.json)
    body = body["input"] | body["parameters"] if "parameters" in body else body
    return [[body.get(name) for name in PROMPT], *next(body[name] for name in HISTORY if name in body)]


@pytest.mark.parametrize("first", TARGETS)
@pytest.mark.parametrize("sdk", [Chat, Responses, Claude, Gemini])
def test_each_answer_is_taken_in_the_next_turn_by_any_vendor(rig, sdk, first):
    vendors, proxy = rig
    rng = random.Random(f"{sdk.__name__} {first}")
    second = rng.choice([name for name in TARGETS if TARGETS[name][1] != TARGETS[first][1]])
    client, results, prompts = sdk(proxy.url), [], {first: [], second: []}
    client.model = f"{first}+{second}"
    for turn, name in enumerate([first, first, second, second, first, first]):
        proxy.skip(3600)  # past the cooldown that a failure earned
        answer = some_answer(rng, turn, TARGETS[name][0])
        vendors[name].refused.clear()
        vendors[first].fails(*[ServerError()] * (name != first))
        vendors[name].answers(answer)
        reply = client.ask(stream=rng.random() < 0.7)

        assert reply.text == "".join(answer.all(str))
        assert [call[1:] for call in reply.calls] == [("read", call.arguments) for call in answer.all(Call)]
        request = vendors[name].requests[-1]
        assert all(text in request.body.decode() for text in results)
        if TARGETS[name][0] != sdk.dialect:  # in the client's own, another vendor's turn may take a repair
            assert not vendors[name].refused
            assert prompt(request)[: len(prompts[name])] == prompts[name]
            prompts[name] = prompt(request)
        given = [(call, f"result {turn}-{at}") for at, call in enumerate(reply.calls)]
        results += [text for _, text in given]
        client.give(given)
