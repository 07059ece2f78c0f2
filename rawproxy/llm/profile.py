"""What a dialect needs to know about the provider that it is speaking to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.events import JsonPath
from rawproxy.llm.traits import ModelTable, Traits


@dataclass(frozen=True, slots=True)
class StreamSpec:
    """Where the `custom` dialect finds things in each event."""

    text: JsonPath
    done_event: str | None = None
    done_data: str | None = None
    done_field: JsonPath | None = None
    usage_input: JsonPath | None = None
    usage_output: JsonPath | None = None
    cumulative: bool = False


@dataclass(frozen=True, slots=True)
class Profile:
    errors: ErrorTable
    body: Mapping[str, Any] = field(default_factory=dict)  # These fields are set on each request. None removes one.
    ask_usage: bool = True  # The provider accepts `stream_options.include_usage`.
    stream: StreamSpec | None = None
    vendor: str = ""  # The name of the provider's preset, or else the provider's own name.
    models: ModelTable = field(default_factory=ModelTable)
    traits: Traits = field(default_factory=Traits)  # The traits of the model that a request is being written for.
