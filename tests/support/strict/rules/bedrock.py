"""Bedrock's Converse API: its rules for a conversation and its tools. `clouds.check_converse` checks the shape."""

import re

from tests.support.strict.errors import refuse_if
from tests.support.strict.rules.common import is_valid_schema, repeated


def check(request):
    for rule in (_turns, _blocks, _calls_are_answered, _tools):
        rule(request)


def _named(message, kind):
    return [block[kind] for block in message["content"] if kind in block]


def _turns(request):
    roles = [message["role"] for message in request.body["messages"]]
    words = (
        "A conversation must start with a user message. Try again with a conversation that starts with a user message."
    )
    refuse_if(roles[:1] != ["user"], words)
    refuse_if(
        roles != [("user", "assistant")[at % 2] for at in range(len(roles))],
        "A conversation must alternate between user and assistant roles. Make sure the conversation alternates between "
        "user and assistant roles and try again.",
    )


def _blocks(request):
    for at, message in enumerate(request.body["messages"]):
        refuse_if(not message["content"], f"The content field in the Message object at messages.{at} is empty.")
        for index, block in enumerate(message["content"]):
            where = f"messages.{at}.content.{index}"
            words = f"The text field in the ContentBlock object at {where} is blank. Add text to the text field."
            refuse_if(not block.get("text", "-").strip(), words)
            if call := block.get("toolUse"):
                words = f"The format of the value at {where}.toolUse.input is invalid. Provide a json object."
                refuse_if(not isinstance(call["input"], dict), words)
                for name in "toolUseId", "name":
                    words = f"Value at '{where}.toolUse.{name}' failed to satisfy constraint: [a-zA-Z0-9_-]+"
                    refuse_if(not re.fullmatch("[a-zA-Z0-9_-]{1,64}", call[name]), words)
        refuse_if(
            request.is_for("*llama*") and _named(message, "toolResult") and _named(message, "text"),
            "Conversation blocks and tool result blocks cannot be provided in the same turn.",
        )
        in_results = [block for result in _named(message, "toolResult") for block in result["content"]]
        refuse_if(
            request.is_for("*openai.gpt-[5-9]*") and any("image" in block for block in in_results),
            "This model doesn't support the image field for toolResult.",
        )


def _calls_are_answered(request):
    messages = request.body["messages"]
    called = []
    for at, message in enumerate([*messages, {"content": []}]):
        results = [result["toolUseId"] for result in _named(message, "toolResult")]
        refuse_if(
            len(results) > len(called),
            f"The number of toolResult blocks at messages.{at}.content exceeds the number of toolUse blocks of "
            "previous turn.",
        )
        missing = ", ".join(each for each in called if each not in results)
        refuse_if(missing, f"Expected toolResult blocks at messages.{at}.content for the following Ids: {missing}")
        called = [call["toolUseId"] for call in _named(message, "toolUse")]
    ids = [call["toolUseId"] for message in messages for call in _named(message, "toolUse")]
    refuse_if(repeated(ids), f"The toolUse blocks contain duplicate Ids: {repeated(ids)}")
    words = "The toolConfig field must be defined when using toolUse and toolResult content blocks."
    refuse_if(ids and "toolConfig" not in request.body, words)


def _tools(request):
    for at, tool in enumerate(request.body.get("toolConfig", {}).get("tools", ())):
        if "toolSpec" in tool:
            schema = tool["toolSpec"]["inputSchema"]["json"]
            where = f"toolConfig.tools.{at}.toolSpec.inputSchema"
            refuse_if(schema.get("type") != "object", f"The value at {where}.json.type must be one of: object.")
            refuse_if(not is_valid_schema(schema), f"The json schema definition at {where} is invalid.")
