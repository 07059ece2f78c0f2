"""Whether a vendor would refuse a request, and in which words."""

import importlib

from tests.support.strict.errors import Refused
from tests.support.strict.rules.common import Request

MODULES = {"openai": "chat", "responses": "responses", "anthropic": "anthropic", "gemini": "gemini"}
MAKERS = {"openai": "openai", "responses": "openai", "anthropic": "anthropic", "gemini": "gemini"}
# These have rules, but no `StrictVendor`.
MODULES |= {name: name for name in ("bedrock", "ollama", "dashscope")}
MAKERS |= {name: name for name in ("bedrock", "ollama", "dashscope")}


def refusal(dialect, model, body, vendor=None, headers=None, trusting=False):
    """None if the vendor would accept the request, and otherwise its status and error body.

    `vendor` is by default the dialect's maker. `headers`, by lower-case name, decide whether Anthropic's beta fields
    are allowed; without any they are. `trusting` takes signatures and stored items that these mocks did not issue.
    """
    vendor = vendor or MAKERS[dialect]
    try:
        check(dialect, model, body, vendor, headers, trusting)
    except Refused as refused:
        return refused.status, refused.body(dialect, vendor)
    return None


def check(dialect, model, body, vendor, headers, trusting):
    # This loads only one vendor's SDK.
    rules = importlib.import_module(f"tests.support.strict.rules.{MODULES[dialect]}")
    rules.check(Request(vendor, model, body, headers, trusting))
