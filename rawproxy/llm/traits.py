"""What a model takes, and how to find that by its name. The facts themselves are data, in config/models.yaml."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rawproxy.llm.patterns import matches

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
TURN_RULES = (
    "no_developer",
    "system_first",
    "no_system",
    "plain_text",
    "user_first",
    "single_calls",
    "assistant_after_tool",
    "alternate",
    "results_apart",
    "user_last",
    "trimmed_prefill",
)
SCHEMA_RULES = (
    "no_root_union",
    "plain_keys",
    "closed",
    "strict_is_exact",
    "complete",
    "named",
    "says_json",
    "object_answer",
    "portable",
)


@dataclass(frozen=True, slots=True)
class Traits:
    """What one model takes. The top of config/models.yaml explains each trait. The defaults change nothing."""

    maker: str | None = None
    dialects: tuple[str, ...] | None = None
    prefers: str | None = None
    prefers_for_tools: str | None = None
    multimodal_path: bool = False
    betas: tuple[str, ...] | None = None
    streaming: str | None = None

    max_output: int | None = None
    min_output: int = 0
    max_completion_tokens: bool | None = None
    ignores_max_completion_tokens: bool = False
    refuses: tuple[str, ...] = ()
    refuses_while_reasoning: tuple[str, ...] = ()
    max_temperature: float | None = None
    temperature_or_top_p: bool = False
    max_stops: int | None = None
    max_inputs: int | None = None
    blank_stops: bool = True
    logprobs: bool = True
    logprobs_without_reasoning: bool = False

    reasoning: str | None = None
    reasons_by_default: bool = False
    efforts: tuple[str, ...] | None = None
    min_budget: int = 0
    max_budget: int | None = None
    reasoning_switch: str | None = None
    reasoning_content: str | None = None
    signed_calls: bool | None = None
    signatures: bool = True
    think_tags: bool = False

    forced_tool: str = "always"
    streams_tools: bool = True
    text_tool_calls: bool = False
    tool_name: str | None = None
    call_id: str | None = None
    server_tools: tuple[str, ...] | None = None
    server_tools_alone: bool = False
    one_search_billed: bool = False
    json_output: str = "schema"
    schemas: tuple[str, ...] = ()
    tool_keywords: tuple[str, ...] = ()
    strict_keywords: tuple[str, ...] = ()

    turns: tuple[str, ...] = ()
    system_turns: bool = False
    extra_members: tuple[str, ...] = ()
    needs_defaults: bool = False
    cuts_prompt: bool = False
    media: tuple[str, ...] | None = None
    media_in_results: bool = True
    extra_parts: tuple[str, ...] = ()
    cache_marks: bool = False
    cache_breakpoints: bool = False
    continuation: str | None = None
    echoes_prefix: bool | None = None

    basic_form: bool = False
    plain_form: tuple[str, ...] = ()

    def effort(self, wanted: str) -> str:
        """Returns the nearest effort that the model takes, or the higher of two that are equally near.

        The result is `none` only if `wanted` is.
        """
        taken = [effort for effort in self.efforts or () if effort != "none" or wanted == "none"]
        at = EFFORTS.index(wanted)
        return min(taken, key=lambda each: abs(EFFORTS.index(each) - at - 0.1), default=wanted)

    def budget(self, wanted: int) -> int:
        return max(self.min_budget, min(wanted, self.max_budget or wanted))

    def takes(self, medium: str) -> bool:
        return self.media is None or medium in self.media


Entry = tuple[str, Mapping[str, Any]]  # An entry is a pattern in lower case, and the traits that it sets.


@dataclass(frozen=True, slots=True, eq=False)
class ModelTable:
    """One provider's traits by model pattern, the most general first. A later match overrides an earlier one."""

    entries: tuple[Entry, ...] = ()

    def traits(self, model: str) -> Traits:
        return _look_up(self, model.lower())


@lru_cache(maxsize=256)
def _look_up(table: ModelTable, model: str) -> Traits:
    found: dict[str, Any] = {}
    for pattern, traits in table.entries:
        if matches(pattern, model):
            found |= traits
    return Traits(**found)
