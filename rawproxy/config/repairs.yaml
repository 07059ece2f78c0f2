# What vendors' refusals mean. The first rule that fits a message wins, and a provider's own `repairs` come first.
#
#   when      a regular expression, sought in the message in any letter case; or several
#   set       the traits that the refusal reveals (see models.yaml). The request is fitted to them and sent again.
#             `signatures: false` is true of one conversation, so it is not remembered.
#   move_on   the refusal is about the account or the model, so the next target is tried, unless a repair helps
#
# A refusal that no rule fits may still name the field at fault: see llm/adapt/named_fields.py.
#
# A named group takes a trait's value from the message:
#   refuses                        optional fields; only sampling hints and the like count
#   tool_keywords, strict_keywords schema keywords; only those that a description can stand in for count
#   extra_members                  a member of a turn, block, call or tool; one that the model hears does not count
#   efforts, max_output, max_stops, min_budget, max_budget, max_temperature
#   below_output                   one more than the output limit
#   name_length, id_length         the longest name of a tool, and id of a call
#   context, input                 the output limit is the difference, for this request alone
#   too_many                       the output limit is a quarter of this, for this request alone

# The output limit. A message that counts both the context and the prompt needs no rule: see llm/errors/keywords.py.
- when:
    - 'max_tokens\b.{0,80}use \W?max_completion_tokens'
    - 'max_tokens\W{0,3}(is not supported.{0,80}|and \W?)max_completion_tokens\W(?!is too)'
  set: {max_completion_tokens: true}
- when:
    - 'max_completion_tokens\W{0,3}(extra inputs|is (not |un)(supported|allowed))'
    - '(unrecognized|unknown|unsupported|not permitted,) [a-z ]{0,30}\W{1,4}max_completion_tokens'
  set: {max_completion_tokens: false}
- when:
    # vLLM stops counting at the limit, so its words do not say how much room is left.
    - 'requested (?P<too_many>\d+) output tokens and your prompt contains at least'
    - 'cannot be greater than max_model_len=(max_total_tokens=)?(?P<too_many>\d+)'
- when:
    - 'maxOutputTokens value of.{0,80}to (?P<below_output>\d+) \(exclusive'
    - '^(?!.*stream).*max[\w ]{0,12}tokens\W{0,3}(\d+ )?> (?P<max_output>\d[\d,]*)'
    - '(at most|up to|a maximum of) (?P<max_output>\d[\d,]*) (completion|output) tokens'
    - 'max[\w ]{0,12}tokens.{0,40}(\[[01], ?|between [01] and |from [01] to )(?P<max_output>\d[\d,]*)'
    - 'max[\w ]{0,12}tokens.{0,100}(less than or equal to|at most|<=|(not|no) (be )?(exceed|(more|greater|larger) than)) \W?(?P<max_output>\d[\d,]*)'
    - 'max[\w ]{0,12}tokens\W{0,3}(must|should) be (less than|below|<) \W?(?P<below_output>\d[\d,]*)'
    # Not where the limit that it names is the context's, which the prompt shares.
    - '^(?!.*context).*max[\w ]{0,12}tokens.{0,80}(exceeds|too (large|high|big)|greater than|above).{0,60}?(limit|maximum)[a-z ]{0,40}\W{1,3}(?P<max_output>\d[\d,]*)'
- when: '(unsupported|unknown) parameter\W{1,3}max_output_tokens'
  set: {refuses: [large_limit]}
  move_on: true
- when: "max_output_tokens.{0,60}below minimum value.{0,30}>= 16"
  set: {min_output: 16}

# Which dialect.
- when: "tools with reasoning_effort are not supported"
  set: {prefers_for_tools: responses, reasons_by_default: true}
  move_on: true
- when: "only supported in v1/responses|not supported in the v1/chat/completions|use the responses api"
  set: {prefers: responses}
  move_on: true

# Only as a stream. To turn thinking off, as DashScope's words suggest, would give the client another kind of answer.
- when:
    - 'enable_thinking.{0,40}(non-streaming|only support stream)'
    - 'only supports? stream|stream\W{0,3}must be (set to )?true|仅支持流式'
  set: {streaming: always}
- when:
    - 'must be verified to stream|stream\W{1,3}(does not support true|must be (set to )?false)|不支持流式'
    - '(^|[^-\w])stream(ing)?\W{0,3}( mode| output)? ?is (not |un)supported|does not support stream'
  set: {streaming: never}
  move_on: true

# Reasoning, and a forced tool beside it.
- when: 'enable_thinking.{0,40}restricted to true'
  set: {refuses: [enable_thinking], reasoning_switch: null}
- when: "tool_choice parameter does not support.{0,60}thinking mode"
  set: {forced_tool: without_reasoning, reasons_by_default: true, reasoning_switch: enable_thinking}
  move_on: true
- when:
    - "thinking mode does not support this tool_choice"
    - "tool_choice.{0,20} is incompatible with thinking"
    - "thinking may not be enabled when tool_choice forces"
  set: {forced_tool: without_reasoning, reasons_by_default: true, reasoning_switch: thinking}
  move_on: true
- when: 'tool_choice.{0,60}not (compatible with|supported (for|by|on|with)) this model|does not support (this )?tool_?choice|tool_choice\W{1,3}(required|any)\W{1,3}is (not |un)supported'
  set: {forced_tool: never}
- when: 'only\W{1,3}auto\W{1,3}is supported.{0,20}tool_choice|tool_choice\W{1,3}((parameter|field) )?is (not |un)supported\W*$'
  set: {forced_tool: never, refuses: [unforced_tool_choice]}
- when: 'thinking.type.enabled\W{0,3}is not supported'
  set: {reasoning: adaptive}
- when: 'thinking.type.disabled\W{0,3}is not supported|between_tools|reasoning is mandatory'
  set: {efforts: [low, medium, high, xhigh, max]}
- when: "adaptive thinking is not supported|input tag .adaptive. found|unknown variant .adaptive"
  set: {reasoning: budget, min_budget: 1024}
- when: "thinking level is not supported"
  set: {reasoning: budget}
- when: 'max_tokens` must be greater than `thinking.budget_tokens|budget_tokens.{0,40}greater than or equal to 1024'
  set: {min_budget: 1024}
- when: 'thinking budget.{0,60}between (?P<min_budget>\d+) and (?P<max_budget>\d+)'
- when: "only works in thinking mode"
  set: {efforts: [low, medium, high], min_budget: 128}
- when: "reasoning_effort: unknown variant `none`"
  set: {reasoning_switch: thinking, reasons_by_default: true}
- when:
    - '(effort|thinking level).{0,120}(supported|allowed) (values|levels)( are)?:(?P<efforts>[^.]{1,80})'
    - '(unsupported|invalid) value: \W(none|minimal|low|medium|high|xhigh|max)\W.{0,120}values are:(?P<efforts>[^.]{1,80})'
    - 'effort.{0,60}(one of|input should be|must be)(?P<efforts>[^.]{1,80}?)(\.|$|got|received|but)'
- when: "reasoning_effort 'none' is not supported|thinking.level.minimal is (not |un)supported"
  set: {efforts: [low, medium, high]}
- when: 'effort\W{1,3}(minimal|xhigh|max)\W{1,3}is (not |un)supported'
  set: {efforts: [none, low, medium, high]}
- when: "thinking level medium is not supported"
  set: {efforts: [low, high]}
- when: 'does not support the effort parameter|output_config(\.effort)?: extra inputs'
  set: {efforts: []}
- when:
    - '(unrecognized|unknown|unsupported|does not support) [a-z ]{0,30}\W{1,4}reasoning([._]?effort)?\W*($|is not supported)'
    - 'reasoning[._]effort\W{0,3}(is (not |un)(supported|enabled|allowed)|extra inputs)'
    - 'argument not supported( on this model)?: reasoning(_?effort)?\W*$'
    - "does not support thinking|thinking( budget)? is not supported"
  set: {reasoning: none}
- when: '(unrecognized|unknown|unsupported) [a-z ]{0,30}\W{1,4}thinking\W*$|(^|body\.)thinking: extra inputs'
  set: {refuses: [thinking]}
- when: "encrypted content is not supported"
  set: {refuses: [encrypted_reasoning]}
- when: "verified to generate reasoning summaries"
  set: {refuses: [summary]}
- when: 'reasoning_content.{0,40}(must be passed back|is missing)|missing `reasoning_content'
  set: {reasoning_content: require}
- when:
    - 'reasoning_content\W{0,3}(extra inputs|is unsupported)'
    - 'unknown name\W{1,3}reasoning_content'
  set: {reasoning_content: omit}
- when: "missing a thought_signature"
  set: {signed_calls: true}
- when:
    - 'invalid \W?(signature|data)\W? in \W?(redacted_)?thinking|\.signature: field required'
    - 'expected \W?thinking\W? or \W?redacted_thinking|thinking\W? blocks in the latest assistant message cannot be modified'
    - '(corrupted|invalid) thought.signature|thought.signature is (not |in)valid'
    - 'encrypted.content.{0,200}could not be (verified|decrypted)|could not decrypt the provided encrypted.content'
    - 'input\[\d+\]\.(id|content|encrypted_content)\W.{0,200}(expected an id|maximum length (0|64)\b)|duplicate item found with id'
    - 'item with id \W(rs|msg|fc)_.{0,120}not found|was provided without its required'
  set: {signatures: false}
- when: 'tool_calls\W{1,2}\d+\W{1,2}extra_content'
  set: {signed_calls: false}

# Sampling.
- when: 'temperature` may only be set to 1 when thinking|top_[pk]` must be.{0,40}unset when thinking'
  set: {refuses_while_reasoning: [temperature, top_p, top_k]}
- when: 'temperature\W{0,3}and\W{0,3}top_p\W{0,3}cannot both'
  set: {temperature_or_top_p: true}
- when:
    - 'temperature value of.{0,80} to (?P<max_temperature>[\d.]+) \(exclusive'
    - 'temperature.{0,60}\[0(\.0)?, ?(?P<max_temperature>[\d.]+\))'
    - 'temperature.{0,60}(<=|less than or equal to|at most|range: 0\.\.|between 0(\.0)? and|\[0(\.0)?,) ?(?P<max_temperature>[\d.]+)'
- when: "has a (?P<refuses>topK) value of"
- when: "penalty is not enabled"
  set: {refuses: [presence_penalty, frequency_penalty]}
- when: "stop sequence must contain non-whitespace"
  set: {blank_stops: false}
- when: '\bstop.{0,80}(array with maximum length|must not exceed|number of items is) (?P<max_stops>\d+)'
- when:
    - '(unsupported|unknown|unrecognized|unexpected) (parameter|value|field|argument|property|key)s?\W{1,4}(?P<refuses>[\w.\[\]]+)'
    - '(parameter|field|argument|property)\W{1,3}(?P<refuses>\w{1,40})\W{1,3}is not (allowed|permitted|available)'
    - 'extra inputs are not permitted, field: \W(?P<refuses>[\w.\[\]]+)'
    - '\.(?P<refuses>cache_control|scope|prompt_cache_breakpoint|strict|defer_loading|eager_input_streaming): extra inputs'
    - 'invalid \W(?P<refuses>user|safety_identifier|prompt_cache_key)\W{1,3}string too long'
    - 'unrecognized request arguments? supplied: (?P<refuses>[\w, ]+)'
    - '(does not support|not supported( on this model)?:) (the )?(parameter|argument)?\W{0,3}(?P<refuses>\w{1,40})'
    - '(^|[ ;])(body\.)?(?P<refuses>\w{1,40}): extra inputs are not permitted'
    - '\b(?P<refuses>\w{1,40})\W{0,3}is (deprecated for|not supported|unsupported|only allowed when)'
    - 'invalid (?P<refuses>\w{1,40}): only [\d.]+ is allowed'
    - 'unknown name "(?P<refuses>\w{1,40})": cannot find field'

# Members that say nothing to the model.
- when:
    - '\b(messages|input|tools|system)\W{1,3}\d[\w.\[\]]{0,80}?\b(?P<extra_members>[a-z_]\w{0,40})\W{0,4}(extra inputs|is (not |un)(supported|allowed|permitted|expected))'
    - '(unknown|unsupported|unexpected|unrecognized|permitted,) (parameter|field|property|key)\W{1,4}(messages|input|tools)\W[\w.\[\]]{0,80}\.(?P<extra_members>[a-z_]\w{0,40})'
    - 'unknown name \W{1,2}(?P<extra_members>\w{1,40})\W{1,2} at \W[\w.]{0,10}(contents|tools|messages)'
    - '(messages|input|tools).{0,120}(unknown field|unrecognized keys?( in object)?|additional propert\w+ are not allowed)\W{1,4}(?P<extra_members>\w{1,40})'
    - '(messages|input|tools).{0,120}property \W(?P<extra_members>\w{1,40})\W is (not |un)(supported|allowed)'
- when:
    - 'cannot determine type of .item'
    - 'content( type)?\W{1,4}(nil|(cannot|must not) be (null|none))'
    - 'input must be a list|instructions (are|is) required|missing\W{1,3}input\.(status|type)'
    - 'invalid value\W{1,3}(input_|output_)?text\W.{0,60}(input|output)_text'
    - 'messages\W.{0,40}content\W{0,3}(field required|is required|.{0,40}\b(null|none)\b)|missing field\W{1,2}content'
  set: {needs_defaults: true}
- when: "unrecognized chat message"
  set: {needs_defaults: true, reasoning_content: omit}

- when: 'tools\W{0,3}(must not be an? )?empty array|tool_choice\W.{0,40}tools\W{1,3}(must be set|are specified)'
  set: {refuses: [void_fields]}

# Tools' names and calls' ids.
- when: '(tool_use|call|tool_calls\W\d+\W?)[._]id\W{1,3}string (should|does not) match pattern|toolUseId.{0,80}satisfy'
  set: {call_id: "[A-Za-z0-9_-]{1,64}"}
- when: "tool call id(s should| was).{0,300}length (of )?9"
  set: {call_id: "[A-Za-z0-9]{9}"}
- when:
    - "(tool_calls\\[\\d+\\]\\.id|call_id)'.{0,60}maximum length (?P<id_length>\\d+)"
    - '\.name\W{1,3}string (too long.{0,40}maximum length|should have at most) (?P<name_length>\d+)'
- when:
    - '\.name\W{1,3}string (should|does not) match pattern|toolSpec.name.{0,80}satisfy'
    - 'invalid (function|tool) name|(function|tool) name (is invalid|was .{0,300} but must be)'
  set: {tool_name: &plain_name "[A-Za-z_][A-Za-z0-9_-]{0,63}"}
- when: "^string (should|does not) match pattern" # it does not say which string
  set: {tool_name: *plain_name, call_id: "[A-Za-z0-9_-]{1,64}"}

# Schemas and JSON answers.
- when: "invalid schema for response_format.{0,120}(must be a JSON Schema of|must have type) .{0,9}object"
  set: {schemas: [object_answer]}
- when: "(oneOf|anyOf).{0,60}at the top level|schema must be a JSON Schema of 'type: \"object\"', got"
  set: {schemas: [no_root_union, complete]}
- when: 'array schema missing items|input_schema.type: field required|\.items: missing field'
  set: {schemas: [no_root_union, complete]}
- when: "property keys should match pattern"
  set: {schemas: [plain_keys]}
  move_on: true
- when: "'additionalProperties' must be explicitly set to false"
  set: {schemas: [closed]}
- when:
    - '^tools\W.{0,60}for \W\w+\W type, (propert(y|ies) )?(?P<tool_keywords>.{1,80}) (is|are) not supported'
    - 'for \W\w+\W type, (propert(y|ies) )?(?P<strict_keywords>.{1,80}) (is|are) not supported'
    - "schema type 'oneOf' is not"
  set:
    strict_keywords: [oneOf, minimum, maximum, exclusiveMinimum, exclusiveMaximum, multipleOf, minLength, maxLength,
      minItems, maxItems, uniqueItems, contains, minProperties, maxProperties, propertyNames, patternProperties, not]
- when: "invalid schema for.{0,400}is not a valid (?P<strict_keywords>format)"
- when: "invalid schema for.{0,400}(is required to be supplied|is not permitted|must have a 'type' key)"
  set: {schemas: [strict_is_exact]}
- when: 'unknown name "(?P<tool_keywords>[$\w]+)" at .{0,80}(parameters|response_schema)'
  set:
    tool_keywords: &beyond_openapi [$schema, $id, $comment, additionalProperties, const, examples, exclusiveMinimum,
      exclusiveMaximum, multipleOf, patternProperties, propertyNames, uniqueItems, oneOf]
    strict_keywords: *beyond_openapi
- when:
    - 'json_schema.name\W{0,3}(cannot be empty|empty string|field required)'
    - 'missing required parameter.{0,40}(json_schema|format)\.name'
    - "json schema is required|invalid json_schema format"
  set: {schemas: [named]}
- when: "must contain the word 'json'"
  set: {schemas: [says_json]}
- when: "function calling with a response mime type|json mode cannot be combined with tool"
  set: {json_output: without_tools}
- when:
    - 'not support response format\W{0,3}json_schema|json_schema\W{0,3}is not supported'
    - 'response_format type is unavailable|response_format: missing field `json_schema'
  set: {json_output: object}
  move_on: true
- when: "structured outputs? (is |are )?not support|does not support (structured output|output.format|json schema)|json mode is not enabled"
  set: {json_output: none}
  move_on: true
- when:
    - '(json_object|response_format)\W{0,3}is (not |un)supported'
    - '(unsupported|unknown) parameter\W{1,4}response_format'
  set: {json_output: none}
  move_on: true

# Bedrock and Vertex.
- when: "(not|n't) (allow|support) prompt cach"
  set: {cache_marks: false, refuses: [cache_control]}
  move_on: true
- when: "invalid beta flag|for the .anthropic-beta. header"
  set:
    betas: [interleaved-thinking-*, context-management-*, context-1m-*, compact-*, computer-use-*, effort-*, output-128k-*,
      fine-grained-tool-streaming-*, tool-search-tool-*, tool-examples-*, web-search-*]
- when: "doesn.t support tool use in streaming mode"
  set: {streams_tools: false}
- when: "doesn.t support the toolConfig.toolChoice"
  set: {forced_tool: never}
- when: "doesn.t support the outputConfig field"
  set: {json_output: none}
- when: 'doesn.t support the (?P<refuses>stopSequences|temperature|topP) field'
- when: "conversation blocks and tool result blocks cannot be provided in the same turn"
  set: {turns: [assistant_after_tool]}
- when: "model doesn.t support (tool use|documents|the (image|video|audio) content block)"
  move_on: true

# The order of turns.
- when: 'unknown variant `developer`|developer is not one of|role.{0,80}\bdeveloper\b|unexpected message role'
  set: {turns: [no_developer]}
- when:
    - "system (message|prompt|role)s? .{0,30}(at the (beginning|start)|(be|come) (the )?first)|only one system message"
    - 'messages\.\d+\.role: input should be .user. or .assistant.$'
    - "unexpected role .system."
    - "role 'system' (must precede|is not supported on)"
  set: {turns: [system_first]}
- when: "system role (is )?not supported|only user and assistant roles|developer instruction is not enabled|does(n't| not) support (system messages|'system')"
  set: {turns: [no_system]}
- when: "unexpected role 'user' after role 'tool'"
  set: {turns: [assistant_after_tool]}
- when: "alternate.{0,60}except for tool"
  set: {turns: [system_first, user_first, assistant_after_tool, alternate]}
- when: "roles must alternate|should alternate|does not support successive user or assistant"
  set: {turns: [system_first, user_first, alternate]}
- when: "no user query found|must start with a user message|first message must use the .user|call turn comes immediately after a user"
  set: {turns: [user_first]}
- when: "not support assistant message prefill|expected last role user|must end with a user|ending with a model turn"
  set: {turns: [user_last]}
- when: "final assistant content cannot end with trailing whitespace"
  set: {turns: [trimmed_prefill]}
- when: 'content\W{0,3}must be a string'
  set: {turns: [plain_text]}
  move_on: true
- when:
    - 'only text.{0,30}tool.result|tool.(result|message)s?.{0,60}(only (supports?|contain) text|must be (a string|text))'
    - 'image.{0,60}only allowed for messages with role .user|image.{0,40}not (allowed|supported) in tool'
  set: {media_in_results: false}
  move_on: true

- when: "only supports? single tool.calls?"
  set: {turns: [single_calls]}
# llama.cpp and others answer with a 500 when a history breaks the chat template. With a 400, no rule would be needed.
- when: 'failed to parse tool call arguments|only get item pairs from a mapping|no previous assistant message with a tool call'
  set: {plain_form: [history]}

# A server that has copied only the basics of the client's API.
- when:
    - '(unsupported|unknown|invalid)( \w+)? (tool.type|variant|value)\W{1,4}web_search|web_search\w*\W.{0,30}(not |un)supported(?! with)'
    - 'only\W{1,9}(type\W{1,4})?function\W{1,4}(tools?|type)|tools\W.{0,30}type\W{1,3}(must be|input should be) \Wfunction\W?$'
  set: {basic_form: true, server_tools: []}
  move_on: true
- when:
    - '(unsupported|unknown|invalid|unrecognized)( \w+){0,2} (tool|input.item|item|block)[ _]type|(tool|item) type.{0,40}(not |un)supported'
    - '(variant|tag|value|type)\W{1,4}(custom|namespace|tool_search\w*|local_shell|additional_tools|custom_tool_call\w*|tool_reference|server_tool_use|redacted_thinking)\W{1,3}(expected|found|supported|is not|is un|$)'
    - '(unknown|unsupported) parameter\W{1,4}input\W\d+\W{1,2}namespace'
    - 'invalid value\W{1,4}tool_(use|result)\W|missing required parameter\W{1,4}tools\W\d+\W{1,2}(function|type)\W*$'
  set: {basic_form: true}
  move_on: true

# What the model lacks, and no adaptation may take out of a request.
- when:
    - 'no (image|audio|video) input|at most 0 (image|audio|video)'
    - '(not (support|accept)|no endpoints found that support) [^.]{0,30}(image|audio|video|vision|multimodal|pdf|document|tool|function|logprobs)'
    - '(\bimage\w*|audio|video|vision|multimodal|tool calling|tool use|function calling|logprobs|web search options)\W{0,3}(inputs? )?(modality )?(is |are )?(not (support|enabled)|unsupported|only supported by certain)'
    - 'not a multimodal model|unknown variant `(image_url|input_audio|file)`|expected to be either text or image_url'
    - 'unsupported mime type|invalid (audio|video|image) format, only|unsupported content type\W{1,3}(image|audio|video)'
    - 'missing data required for image input|(pdf|document) input is not supported'
    - '(search( as tool| grounding)?|code execution|multiturn chat) is not (supported|enabled)'
    - "tools.{0,30}type\\W{1,3}(must be one of|input should be 'function')|tool '\\w+' is not supported with"
    - "invalid 'tools': array too long"
    - 'unsupported parameter\W{1,3}previous_response_id'
    - 'requires --enable-auto-tool-choice|tool use with function calling is unsupported'
  move_on: true

# The account.
- when:
    - "must be verified to|not yet available for this subscription"
    - "(organization|account) has been (disabled|restricted|suspended)"
    - "not (available|supported) in your (country|region)|user location is not supported|from unsupported countries"
  move_on: true
