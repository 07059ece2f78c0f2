"""Clients that hold a conversation through each vendor's real SDK, behind one interface."""

import json
from dataclasses import dataclass

import anthropic
import openai
from google import genai
from openai.lib.streaming.chat import ChatCompletionStreamState

KEY = "sk-right"
SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}},
    "required": ["path"],
    "additionalProperties": False,
}


@dataclass
class Reply:
    text: str
    calls: list  # of (id, name, arguments)
    urls: list
    usage: tuple  # input, of which cached, and output


class Chat:
    dialect = "openai"
    vendor = "openai"
    model = "gpt-4.1"

    def __init__(self, url, key=KEY, timeout=30):
        self.sdk = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=timeout)
        self.history = [{"role": "user", "content": "Read a and b."}]

    def ask(self, stream):
        tools = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
        request = {"model": self.model, "messages": self.history, "tools": tools}
        if stream:
            state = ChatCompletionStreamState()
            for chunk in self.sdk.chat.completions.create(
                **request, stream=True, stream_options={"include_usage": True}
            ):
                state.handle_chunk(chunk)
            done = state.get_final_completion()
        else:
            done = self.sdk.chat.completions.create(**request)
        message = done.choices[0].message
        usage = done.usage
        unsent = {"annotations": True, "tool_calls": {"__all__": {"index"}}}
        self.history.append(message.model_dump(exclude_none=True, exclude=unsent))
        calls = [(c.id, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
        urls = [note.url_citation.url for note in message.annotations or ()]
        counts = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
        return Reply(message.content or "", calls, urls, counts)

    def give(self, results):
        self.history += [{"role": "tool", "tool_call_id": call[0], "content": text} for call, text in results]

    def models(self):
        return [model.id for model in self.sdk.models.list()]


class Responses(Chat):
    dialect, model = "responses", "gpt-5.6-sol"

    def ask(self, stream):
        tools = [{"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}]
        request = {"model": self.model, "input": self.history, "tools": tools, "store": False}
        request["include"] = ["reasoning.encrypted_content"]
        if stream:
            with self.sdk.responses.stream(**request) as events:
                done = events.get_final_response()
        else:
            done = self.sdk.responses.create(**request)
        self.history += [item.model_dump(exclude_none=True, warnings=False) for item in done.output]
        calls = [(c.call_id, c.name, json.loads(c.arguments)) for c in done.output if c.type == "function_call"]
        urls = [note.url for item in done.output if item.type == "message" for note in item.content[0].annotations]
        counts = done.usage.input_tokens, done.usage.input_tokens_details.cached_tokens, done.usage.output_tokens
        return Reply(done.output_text, calls, urls, counts)

    def give(self, results):
        self.history += [{"type": "function_call_output", "call_id": c[0], "output": text} for c, text in results]

    def count(self):
        return self.sdk.responses.input_tokens.count(model=self.model, input=self.history).input_tokens


class Claude(Chat):
    dialect = "anthropic"
    vendor = "anthropic"
    model = "claude-haiku-4-5"

    def __init__(self, url, key=KEY, timeout=30):
        self.sdk = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=timeout)
        self.history = [{"role": "user", "content": "Read a and b."}]

    def ask(self, stream):
        request = {"model": self.model, "messages": self.history, "max_tokens": 2048}
        request |= {"tools": [{"name": "read", "input_schema": SCHEMA}]}
        request |= {"thinking": {"type": "enabled", "budget_tokens": 1024}}
        if stream:
            with self.sdk.messages.stream(**request) as events:
                done = events.get_final_message()
        else:
            done = self.sdk.messages.create(**request)
        self.history.append({"role": "assistant", "content": done.content})
        texts = [block for block in done.content if block.type == "text"]
        usage = done.usage
        calls = [(block.id, block.name, block.input) for block in done.content if block.type == "tool_use"]
        urls = [place.url for block in texts for place in block.citations or ()]
        counts = usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens, usage.output_tokens
        return Reply("".join(block.text for block in texts), calls, urls, counts)

    def give(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": call[0], "content": text} for call, text in results]
        self.history.append({"role": "user", "content": blocks})

    def count(self):
        return self.sdk.messages.count_tokens(model=self.model, messages=self.history).input_tokens


class Gemini:
    dialect = "gemini"
    vendor = "gemini"
    model = "gemini-3.5-flash"

    def __init__(self, url, key=KEY, timeout=30):
        options = {"base_url": url, "timeout": int(timeout * 1000)}
        self.sdk = genai.Client(vertexai=False, api_key=key, http_options=options)
        self.history = [{"role": "user", "parts": [{"text": "Read a and b."}]}]

    def ask(self, stream):
        tools = [{"function_declarations": [{"name": "read", "parameters_json_schema": SCHEMA}]}]
        request = {"model": self.model, "contents": self.history, "config": {"tools": tools}}
        models = self.sdk.models
        chunks = list(models.generate_content_stream(**request)) if stream else [models.generate_content(**request)]
        parts = [part for chunk in chunks for part in chunk.parts]
        usage = chunks[-1].usage_metadata
        self.history.append({"role": "model", "parts": parts})
        calls = [(call.id, call.name, call.args) for part in parts if (call := part.function_call)]
        grounding = chunks[-1].candidates[0].grounding_metadata
        urls = [each.web.uri for each in grounding.grounding_chunks] if grounding else []
        output = usage.candidates_token_count + (usage.thoughts_token_count or 0)
        text = "".join(part.text for part in parts if part.text and not part.thought)
        return Reply(text, calls, urls, (usage.prompt_token_count, usage.cached_content_token_count, output))

    def give(self, results):
        parts = [{"function_response": {"name": call[1], "response": {"output": text}}} for call, text in results]
        self.history.append({"role": "user", "parts": parts})

    def models(self):
        return [model.name.removeprefix("models/") for model in self.sdk.models.list()]

    def count(self):
        return self.sdk.models.count_tokens(model=self.model, contents=self.history).total_tokens
