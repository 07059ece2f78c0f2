# What models take. A translated request is fitted to these traits; one in the client's own dialect is not.
# A provider's `models` sets the same traits over these, and so does a rule in repairs.yaml, after a refusal.
#
# Every entry whose pattern matches applies, each over those before it: `forms`, then `models`, then `vendors`.
# Patterns ignore case, `*` is any run of characters, and `|` parts alternatives. `null` takes a trait back.
#
# Where it is served
#   maker                    anthropic, openai, google or amazon, whoever serves it
#   dialects                 those of its provider's that serve it at all
#   prefers                  the dialect that it needs; prefers_for_tools: the one that tools with reasoning need
#   multimodal_path          DashScope serves it there, even for text
#   betas                    patterns for the flags of `anthropic-beta` that it takes
#   streaming                always: it gives only streams, so we gather one for a client that asks for a whole answer;
#                            never: it gives only whole answers, which a client that streams gets in one lump
# Limits and sampling
#   max_output, min_output   tokens; a limit outside them is clamped
#   max_completion_tokens    true: chat's limit has that name; false: it is `max_tokens`
#   ignores_max_completion_tokens   it would ignore that name without a refusal, so relayed requests are changed too
#   refuses                  fields to leave out; refuses_while_reasoning: only then. We do `stop` ourselves.
#                            `large_limit` stands for an output limit of 4,000 tokens or more,
#                            and `unforced_tool_choice` for a `tool_choice` of auto or none.
#   max_temperature          a higher one is clamped
#   temperature_or_top_p     it refuses the two together
#   max_stops, blank_stops   how many stop sequences it takes, and whether one may be whitespace alone
#   max_inputs               how many texts it embeds in one request; a larger batch is split
#   logprobs                 it can give them; logprobs_without_reasoning: only while it does not reason
# Reasoning
#   reasoning                none; or how it is asked for: effort, adaptive, budget or switch
#   reasons_by_default       it reasons unless told not to
#   efforts                  those that it takes; without `none`, it cannot stop reasoning
#   min_budget, max_budget   thinking tokens
#   reasoning_switch         the field that turns it on and off in chat: thinking, enable_thinking or reasoning_effort
#   reasoning_content        on turns that called tools: omit, send or require
#   signed_calls             an earlier call needs Google's signature, or its stand-in
#   signatures               false: earlier turns go without their signed reasoning, which it would refuse
#   think_tags               its reasoning comes as <think> tags in the text
# Tools and schemas
#   forced_tool              always, without_reasoning or never
#   text_tool_calls          it may write a call as text, in its family's markup, which we then turn into a call
#   streams_tools            false: at Converse, a request with tools must be answered whole
#   tool_name, call_id       regular expressions; what does not match is spelled anew
#   server_tools             those of its dialect's that it has; server_tools_alone: not beside the client's own
#   one_search_billed        a request is billed for one search, however many it makes
#   json_output              schema, object (JSON mode only), without_tools or none; the rest is done by instruction
#   schemas                  no_root_union, closed (no further properties where enforced), strict_is_exact (`strict`
#                            only if all is closed and required), complete (arrays have items), named,
#                            says_json (JSON mode needs that word in the prompt), plain_keys (of a tool's own parameters),
#                            object_answer (an answer's schema is enforced only if its root is an object),
#                            portable (a tool's schema may use only the plain subset that every vendor takes)
#   tool_keywords            schema keywords that it refuses in any tool; strict_keywords: where a schema is enforced
# The conversation
#   turns                    no_developer, system_first, no_system, plain_text, user_first, assistant_after_tool,
#                            alternate, results_apart (in Gemini's form, a turn with results may hold nothing else),
#                            single_calls (in chat, a turn may hold only one call),
#                            user_last, trimmed_prefill (a last turn of the assistant's may not end in whitespace)
#   system_turns             in Anthropic's form, it takes a system turn after the start
#   extra_members            members of turns, blocks, calls and tools that it refuses, and that say nothing to the model
#   needs_defaults           in chat, it wants `content` on every turn; in Responses, `instructions`, a list as `input`,
#                            and each message's type and status
#   cuts_prompt              Ollama silently cuts one that is over `num_ctx`, so requests go in its own dialect, which
#                            can ask for a refusal instead
#   media                    of image, document, audio and video
#   media_in_results         false: a tool's result may hold only text, so its media follow as the user's
#   extra_parts              in chat, those that OpenAI lacks: audio_url, video_url, document_url, file_url
#   cache_marks              it caches only what is marked; cache_breakpoints: it takes marks, and needs none
#   continuation             how it goes on with an assistant's turn: prefill, prefix, partial or continue_final_message
#   echoes_prefix            its continuation begins by repeating that turn; unless set, this is assumed only for `prefix`
# The last resort
#   basic_form               its server knows only plain functions and basic blocks, so other requests are translated
#   plain_form               history, schemas: send these in their plainest form. A refusal that no rule knows sets both.

# By the form of the bodies that a dialect sends.
forms:
  openai:
    "*":
      tool_name: &plain_name "[A-Za-z0-9_-]{1,64}"
      server_tools: []
    "*gpt-3* | *gpt-4* | *gpt-5* | *gpt-6* | *gpt-7* | *gpt-audio* | o1* | o3* | o4* | openai/o*": {call_id: ".{1,40}"}
  responses:
    "*":
      call_id: ".{1,64}"
      tool_name: *plain_name
  anthropic:
    "*":
      tool_name: "[A-Za-z0-9_-]{1,128}"
      call_id: "[A-Za-z0-9_-]+"
      max_temperature: 1
      temperature_or_top_p: true
      refuses_while_reasoning: [temperature, top_p, top_k]
      schemas: [no_root_union, plain_keys, closed]
      cache_marks: true
  bedrock:
    "*":
      tool_name: *plain_name
      call_id: "[A-Za-z0-9_-]{1,64}"
      max_temperature: 1
      server_tools: []
      schemas: [no_root_union]
  gemini:
    "*":
      tool_name: "[A-Za-z_][A-Za-z0-9_.:-]{0,127}"
      max_temperature: 2
      max_stops: 5
      refuses: [presence_penalty, frequency_penalty]
      turns: [user_first]

# Whoever serves them. A family's first entry describes its newest models, since an unknown name is likely a new one.
models:
  "*claude*":
    maker: anthropic
    max_output: 128000
    reasoning: adaptive
    efforts: [none, low, medium, high, xhigh, max]
    refuses: [temperature, top_p, top_k]
    max_temperature: 1
    temperature_or_top_p: true
    blank_stops: false
    logprobs: false
    media: [image, document]
    cache_marks: true
    turns: [user_last]
    schemas: [no_root_union, plain_keys, closed]
    strict_keywords: [oneOf, minimum, maximum, exclusiveMinimum, exclusiveMaximum, multipleOf, minLength, maxLength,
      minItems, maxItems, uniqueItems, contains, minProperties, maxProperties, propertyNames, patternProperties, not]
  "*claude-*-4-8* | *claude-*-4.8*": {system_turns: true}
  "*claude-opus-5* | *claude-sonnet-5* | *claude-haiku-5* | *claude-fable* | *claude-mythos-5*":
    system_turns: true
    reasons_by_default: true
  "*claude-fable* | *claude-mythos*":
    efforts: &always_thinks [low, medium, high, xhigh, max]
  ? "*claude-opus-5-5* | *claude-opus-5.5* | *claude-opus-5-6* | *claude-opus-5.6* | *claude-sonnet-5-5* | *claude-sonnet-5.5*
    | *claude-sonnet-5-6* | *claude-sonnet-5.6* | *claude-*-5-1* | *claude-*-5.1* | *claude-fable-5-2* | *claude-fable-5.2*
    | *claude-mythos-5-2* | *claude-mythos-5.2*"
  : efforts: *always_thinks
    forced_tool: never
  "*claude-*-4-6* | *claude-*-4.6*":
    reasoning: budget
    efforts: [none, low, medium, high, max]
    min_budget: 1024
    refuses: null
  ? "*claude-2* | *claude-3* | *claude-4* | *claude-*-4 | *claude-*-4@* | *claude-*-4-0* | *claude-*-4-2025* | *claude-*-4-1*
    | *claude-*-4.1* | *claude-*-4-5* | *claude-*-4.5*"
  : max_output: 64000
    reasoning: budget
    efforts: null
    min_budget: 1024
    refuses: null
    turns: [trimmed_prefill]
    continuation: prefill
  "*claude-opus-4 | *claude-opus-4@* | *claude-opus-4-0* | *claude-opus-4-2025* | *claude-opus-4-1* | *claude-opus-4.1*":
    max_output: 32000
  "*claude-3*": {json_output: none}
  "*claude-3-5* | *claude-3.5*": {max_output: 8192, reasoning: none}
  "*claude-2* | *claude-3-opus* | *claude-3-sonnet* | *claude-3-haiku*": {max_output: 4096, reasoning: none}

  "*gpt-3* | *gpt-4* | *gpt-5* | *gpt-6* | *gpt-7* | *gpt-audio* | o1* | o3* | o4* | openai/o1* | openai/o3* | openai/o4*":
    maker: openai
    max_temperature: 2
    max_stops: 4
    min_output: 16
    schemas: [no_root_union, strict_is_exact, complete, says_json, object_answer]
    media: [image, document]
  "*gpt-3* | *gpt-4* | *gpt-audio*": {max_output: 4096, reasoning: none, refuses: [encrypted_reasoning, verbosity]}
  "*gpt-4 | *gpt-4-0613": {max_output: 8192}
  "*gpt-4o* | *gpt-4.5* | *gpt-audio*": {max_output: 16384}
  "*gpt-4.1*": {max_output: 32768}
  "*gpt-audio* | *gpt-4o*-audio*": {media: [audio, document]}
  "gpt-5* | gpt-6* | gpt-7* | o1* | o3* | o4*": {max_completion_tokens: true}
  "*gpt-5* | *gpt-6* | *gpt-7*":
    max_output: 128000
    reasoning: effort
    reasons_by_default: true
    efforts: [none, low, medium, high, xhigh]
    refuses: [stop, presence_penalty, frequency_penalty, logit_bias]
    refuses_while_reasoning: [temperature, top_p]
    logprobs_without_reasoning: true
  "*gpt-5.4* | *gpt-5.5* | *gpt-5.6* | *gpt-6* | *gpt-7*": {prefers_for_tools: responses}
  "*gpt-5.6* | *gpt-6* | *gpt-7*": {cache_breakpoints: true}
  "*gpt-6* | *gpt-7*": {efforts: [none, low, medium, high, xhigh, max]}
  "*gpt-6*-astra* | *gpt-6.*-sol*": {efforts: *always_thinks}
  "*gpt-5.1* | *gpt-5.2* | *gpt-5.4*": {reasons_by_default: false}
  "*gpt-5.1*": {efforts: [none, low, medium, high]}
  "*gpt-5 | *gpt-5-*": {efforts: [minimal, low, medium, high], logprobs: false}
  "*gpt-5*-codex*": {prefers: responses, reasons_by_default: true, efforts: &three_efforts [low, medium, high]}
  "*gpt-5.1-codex-max* | *gpt-5.2-codex* | *gpt-5.3-codex*": {efforts: [low, medium, high, xhigh]}
  "*gpt-5*-pro*": {prefers: responses, reasons_by_default: true, efforts: [medium, high, xhigh]}
  "*gpt-5-pro*": {efforts: [high], max_output: 272000}
  "*gpt-5*-chat*": {max_output: 16384, reasoning: none, refuses: [encrypted_reasoning]}
  "o1* | o3* | o4* | openai/o1* | openai/o3* | openai/o4*":
    max_output: 100000
    reasoning: effort
    reasons_by_default: true
    efforts: *three_efforts
    refuses: [stop, temperature, top_p, presence_penalty, frequency_penalty, logit_bias]
    logprobs: false
  "o1-pro* | o3-pro* | o*-deep-research*": {prefers: responses}
  "*gpt-*-search-preview* | *gpt-*-search-api* | sonar* | perplexity/*": {server_tools: [web_search]}
  "*gpt-oss*": {reasoning: effort, efforts: *three_efforts}

  "*gemini*":
    maker: google
    max_output: 65536
    reasoning: effort
    reasons_by_default: true
    efforts: *three_efforts
    signed_calls: true
  "*gemini-3*-flash-lite* | *gemini-3-flash* | *gemini-3.5-flash* | *gemini-3.6-flash*": {efforts: [minimal, low, medium, high]}
  "*gemini-3* | *gemini-*-latest": {logprobs: false}
  "*gemini-3-pro*": {efforts: [low, high]}
  "*gemini-3*-flash*-image*": {efforts: [minimal, high]}
  "*gemini-4*": {max_output: null}
  # An alias moves from one generation to the next, and each takes a budget.
  "*gemini-2.5* | *gemini-*-latest": {reasoning: budget, efforts: [none, minimal, low, medium, high], max_budget: 24576}
  "*gemini-2.5-flash-lite*": {min_budget: 512, reasons_by_default: false}
  "*gemini-2.5-pro* | *gemini-pro-latest": {efforts: [minimal, low, medium, high], min_budget: 128, max_budget: 32768}
  "*gemini-1* | *gemini-2*":
    {signed_calls: false, server_tools_alone: true, one_search_billed: true, json_output: without_tools}
  "*gemini-1* | *gemini-2.0*": {max_output: 8192, reasoning: none}

  "*gemma-2* | *gemma2*": {turns: [no_system, user_first, alternate]}
  "*gemma-3* | *gemma3*": {turns: [system_first, user_first, alternate]}
  "*qwen* | *qwq*": {turns: [no_developer, system_first, user_first]}
  "*mistral* | *ministral* | *magistral* | *devstral* | *codestral* | *pixtral* | *mixtral*":
    call_id: &nine_characters "[A-Za-z0-9]{9}"
    turns: [no_developer, system_first, assistant_after_tool]
  "*deepseek* | *kimi*": {reasoning_content: require}
  "*minimax-m* | *deepseek* | *qwq* | *qwen3* | *glm-* | *kimi* | *mimo* | *nemotron* | *step-3*": {think_tags: true}
  ? "*qwen* | *qwq* | *deepseek* | *kimi* | *glm-* | *minimax* | *mimo* | *llama* | *gemma* | *gpt-oss* | *hermes* | *nemotron*
    | *granite* | *seed-oss* | *doubao* | *longcat* | *hunyuan* | *internlm* | *olmo* | *lfm* | *phi-4* | *phi4* | *step-3*
    | *mistral* | *ministral* | *magistral* | *devstral* | *codestral* | *mixtral*"
  : text_tool_calls: true
  "*grok*":
    refuses: [stop, presence_penalty, frequency_penalty]
  "*grok-2* | *grok-3 | *grok-3-fast* | *grok*non-reasoning*": {refuses: null, reasoning: none}
  "*grok-4 | *grok-4-0709 | *grok-4-fast* | *grok-4-1* | *grok-4.1* | *grok-4.20* | *grok-code*": {reasoning: none}
  "*grok-3-mini*": {efforts: [low, high]}

vendors:
  azure:
    "*": {schemas: [no_root_union, strict_is_exact, complete, says_json, object_answer]}
    "*claude*": {schemas: [no_root_union, plain_keys, closed]}
  gemini:
    "*": {reasoning_content: omit}
    "*embedding*": {max_inputs: 100}
    "*gemma*": {reasoning: none}
    "*gemma-3*": {max_output: 8192, json_output: none, turns: [no_system, user_first]}
  bedrock:
    "*": {dialects: [bedrock, openai, responses, anthropic]}
    "*claude*": {dialects: null, server_tools: []}
    "*amazon.nova*": {maker: amazon, max_output: 10000, reasoning: none, cache_marks: true, json_output: none}
    "*amazon.nova-premier*": {max_output: 32000, server_tools: [web_search]}
    "*amazon.nova-2*":
      max_output: 64000
      reasoning: effort
      efforts: [none, low, medium, high]
      server_tools: [web_search, code_execution]
    "*meta.llama*": {streams_tools: false, forced_tool: never, json_output: none, turns: [assistant_after_tool]}
    "*deepseek.r1*": {reasoning_content: omit}
    "*openai.gpt-5* | *openai.gpt-6* | *openai.gpt-7*": {media_in_results: false}
  vertex:
    "*": {dialects: [gemini, openai]}
    "*claude*": {dialects: [vertex-anthropic], server_tools: [web_search]}
    "*gemini*": {server_tools_alone: true, reasoning_content: omit, turns: [user_first, results_apart]}
  deepseek:
    "*":
      reasoning_switch: thinking
      reasons_by_default: true
      efforts: [none, low, high, max]
      forced_tool: without_reasoning
      json_output: object
      schemas: [says_json, complete]
      max_output: 393216
      max_stops: 16
      server_tools: []
      turns: [no_developer]
    "deepseek-chat | deepseek-reasoner | deepseek-v4-flash | deepseek-v4-pro": {media: []}
    "deepseek-chat": {max_output: 8192, reasons_by_default: false}
    "deepseek-reasoner": {max_output: 65536, efforts: null}
  dashscope:
    "*": {extra_parts: [video_url], reasoning_switch: enable_thinking, forced_tool: without_reasoning, continuation: partial}
    "*embedding*": {max_inputs: 10}
    "qwen3.* | qwen4*": {reasons_by_default: true, max_output: 65536}
    "qwen3.8* | qwen4*": {max_output: 131072}
    "qwen-plus* | qwen-flash* | qwen3-vl*": {max_output: 32768}
    "qwen-turbo*": {max_output: 16384}
    "qwen-max*": {max_output: 8192}
    "qwen3-max* | qwen3-coder*": {max_output: 65536}
    "*-vl | *-vl-* | qvq* | *omni* | qwen3.5-* | qwen3.6-plus* | qwen3.6-flash*": {multimodal_path: true}
  kimi:
    "*": {turns: [no_developer], continuation: partial, max_stops: 5, max_temperature: 1, server_tools: [],
      extra_parts: [video_url], schemas: [portable]}
    "kimi-k2.* | kimi-k3* | kimi-for-coding*":
      refuses: [temperature, top_p, presence_penalty, frequency_penalty]
      reasons_by_default: true
    "kimi-k2.*": {reasoning: switch, reasoning_switch: thinking, forced_tool: without_reasoning}
    "kimi-k2.7* | kimi-k3*": {reasoning: effort, reasoning_switch: null, efforts: [low, high, max]}
  zhipu:
    "*": {reasoning_switch: thinking, max_temperature: 1, turns: [no_developer], server_tools: [], extra_parts: [video_url]}
    "glm-4.6* | glm-4.7* | glm-5*": {max_output: 131072, reasons_by_default: true}
  minimax:
    "*": {think_tags: true, turns: [no_developer, system_first], server_tools: []}
  mistral:
    "*-embed*": {max_inputs: 256}
    "*":
      call_id: *nine_characters
      refuses: [seed] # its own is `random_seed`
      max_temperature: 1.5
      logprobs: false
      turns: [no_developer, system_first, user_last]
      continuation: prefix
      extra_parts: [document_url]
      schemas: [complete]
  openrouter:
    "*": {extra_parts: [video_url, file_url]}
  together:
    "*": {extra_parts: [audio_url, video_url]}
  groq:
    "*": {max_stops: 4, logprobs: false}
    "*llama-4* | groq/*": {max_output: 8192}
    "llama-3.3*": {max_output: 32768}
    "*gpt-oss*": {max_output: 65536}
  vllm:
    "*": &like_vllm
      continuation: continue_final_message
      server_tools: []
      extra_parts: [audio_url, video_url]
      reasoning_switch: reasoning_effort
  sglang:
    "*": *like_vllm
  llamacpp:
    "*": {continuation: prefill, server_tools: []}
  ollama:
    "*": {continuation: prefill, server_tools: [], cuts_prompt: true, ignores_max_completion_tokens: true,
      max_completion_tokens: false, forced_tool: never} # its /v1 takes `tool_choice`, and ignores it
