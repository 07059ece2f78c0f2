# Presets: provider entries that ship with rawproxy. What a user writes is merged over one, key by key.
# They take a provider's own settings, and two more: `example_url`, where each user has an address of their own, and `note`.
# An error table lists only what the common rules in llm/errors/ would get wrong.
# After a change, run: python -m tests.config.vendor_page

dialects:
  anthropic:
    auth: {header: x-api-key}
  gemini:
    auth: {header: x-goog-api-key}
    errors: &google_errors
      map:
        "*PerDay*": QUOTA_EXCEEDED
        FAILED_PRECONDITION: AUTH_FAILED # the account's region or billing
  bedrock: &bedrock_rules
    errors:
      map:
        throttlingException: RATE_LIMIT
        serviceUnavailableException: OVERLOADED
        validationException: BAD_REQUEST
      phrases:
        tokens per day: QUOTA_EXCEEDED
        exceeds the service quota: RATE_LIMIT
        on-demand throughput isn*t supported: MODEL_NOT_FOUND # it needs an inference profile
        doesn*t support the model: MODEL_NOT_FOUND
        operation not allowed: AUTH_FAILED
      statuses: {424: UPSTREAM_ERROR}
  bedrock-anthropic: *bedrock_rules
  vertex-anthropic:
    errors: *google_errors
  dashscope:
    errors:
      code: code
      map: &dashscope_codes
        Throttling*: RATE_LIMIT
        insufficient_quota: RATE_LIMIT # tokens a minute; at OpenAI it means money
        Arrearage: QUOTA_EXCEEDED
        AllocationQuota.FreeTierOnly: QUOTA_EXCEEDED
        "*BillOverdue": QUOTA_EXCEEDED
        BudgetLimitExceeded: QUOTA_EXCEEDED
        InvalidApiKey: AUTH_FAILED
        Throttling.ServiceOverloaded: OVERLOADED
        ModelNotFound: MODEL_NOT_FOUND
        InvalidParameter: BAD_REQUEST
      phrases: &dashscope_phrases
        free allocated quota: QUOTA_EXCEEDED

vendors:
  openai:
    dialect: [openai, responses]
    base_url: https://api.openai.com/v1
    max_completion_tokens: true
    reasoning_content: omit
    timeouts: &thinks_in_silence {first_byte: 10m, idle: 10m}

  azure:
    dialect: [openai, responses]
    max_completion_tokens: true
    reasoning_content: omit
    example_url: https://RESOURCE.openai.azure.com/openai/v1
    auth: {header: api-key}
    timeouts: *thinks_in_silence
    errors:
      map: {DeploymentNotFound: MODEL_NOT_FOUND}
    note: >-
      The model is the deployment's name. For the older `/openai/deployments/NAME?api-version=...` address, set
      `dialect: openai` too. Its content filter sends text in bursts, which `flush: smooth` evens out.

  anthropic:
    dialect: anthropic
    base_url: https://api.anthropic.com
    timeouts: &pauses {first_byte: 60s, idle: 5m}

  gemini:
    dialect: gemini
    base_url:
      gemini: https://generativelanguage.googleapis.com
      openai: https://generativelanguage.googleapis.com/v1beta/openai
    timeouts: *thinks_in_silence
    errors:
      <<: *google_errors
      phrases: {valid API key: AUTH_FAILED}

  deepseek:
    base_url:
      openai: https://api.deepseek.com
      responses: https://api.deepseek.com
      anthropic: https://api.deepseek.com/anthropic
    reasoning_content: require
    timeouts: &queues {first_byte: 60s}
    errors:
      phrases: {Content Exists Risk: CONTENT_BLOCKED, supported API model names: MODEL_NOT_FOUND}

  dashscope:
    base_url:
      openai: https://dashscope.aliyuncs.com/compatible-mode/v1
      dashscope: https://dashscope.aliyuncs.com/api/v1
    timeouts: *queues
    errors: {map: *dashscope_codes, phrases: *dashscope_phrases}
    note: Keys are per region. Outside China, set `base_url` to `https://dashscope-intl.aliyuncs.com/compatible-mode/v1`.

  kimi:
    base_url:
      openai: https://api.moonshot.cn/v1
      anthropic: https://api.moonshot.cn/anthropic
    reasoning_content: require
    auth: {header: Authorization}
    timeouts: *queues
    errors:
      map:
        exceeded_current_quota_error: QUOTA_EXCEEDED
    note: Outside China, set `base_url` to `https://api.moonshot.ai/v1`.

  zhipu:
    base_url:
      openai: https://open.bigmodel.cn/api/paas/v4
      anthropic: https://open.bigmodel.cn/api/anthropic
    timeouts: *pauses # a tool call comes whole, after a silence
    errors:
      map: {
        1302: RATE_LIMIT, 1303: RATE_LIMIT,
        1113: QUOTA_EXCEEDED, 1304: QUOTA_EXCEEDED, 1308: QUOTA_EXCEEDED, 1309: QUOTA_EXCEEDED, 1310: QUOTA_EXCEEDED,
        1316: QUOTA_EXCEEDED, 1317: QUOTA_EXCEEDED, 1318: QUOTA_EXCEEDED, 1319: QUOTA_EXCEEDED, 1320: QUOTA_EXCEEDED,
        1321: QUOTA_EXCEEDED,
        1000: AUTH_FAILED, 1001: AUTH_FAILED, 1002: AUTH_FAILED, 1003: AUTH_FAILED, 1004: AUTH_FAILED,
        1305: OVERLOADED, 1211: MODEL_NOT_FOUND, 1261: CONTEXT_TOO_LONG, 1301: CONTENT_BLOCKED,
        1210: BAD_REQUEST, 1212: BAD_REQUEST, 1213: BAD_REQUEST, 1214: BAD_REQUEST, 1215: BAD_REQUEST,
      }

  minimax:
    base_url:
      openai: https://api.minimax.io/v1
      anthropic: https://api.minimax.io/anthropic
    timeouts: *pauses
    errors:
      code: base_resp.status_code
      message: base_resp.status_msg
      map: {
        1002: RATE_LIMIT, 1039: RATE_LIMIT, 1041: RATE_LIMIT, 2045: RATE_LIMIT,
        1008: QUOTA_EXCEEDED, 2056: QUOTA_EXCEEDED, 1004: AUTH_FAILED, 2049: AUTH_FAILED, 2064: OVERLOADED,
        1042: BAD_REQUEST, 2013: BAD_REQUEST, 1026: CONTENT_BLOCKED, 1027: CONTENT_BLOCKED,
      }
    note: In China, set `base_url` to `https://api.minimaxi.com/v1`.

  ark:
    base_url: https://ark.cn-beijing.volces.com/api/v3
    timeouts: *queues
    errors:
      map:
        AccountOverdueError: QUOTA_EXCEEDED
        "*ServiceOverdue": QUOTA_EXCEEDED
        QuotaExceeded: QUOTA_EXCEEDED
        SetLimitExceeded: QUOTA_EXCEEDED
        InvalidSubscription: QUOTA_EXCEEDED
        InvalidEndpointOrModel.*: MODEL_NOT_FOUND
        ModelNotOpen: MODEL_NOT_FOUND
        OutofContextError: CONTEXT_TOO_LONG
        "*SensitiveContentDetected*": CONTENT_BLOCKED
        "*RiskDetection": CONTENT_BLOCKED
    note: Volcengine's Doubao models. The model may be an `ep-` endpoint id.

  qianfan:
    base_url: https://qianfan.baidubce.com/v2
    timeouts: *queues
    errors:
      map:
        account_overdue: QUOTA_EXCEEDED
        "*_quota_exceeded": QUOTA_EXCEEDED
        model_offline: MODEL_NOT_FOUND
        tokens_too_long: CONTEXT_TOO_LONG
        characters_too_long: CONTEXT_TOO_LONG
        unsafe_request: CONTENT_BLOCKED

  ernie:
    dialect: custom
    example_url: https://aip.baidubce.com/rpc/2.0/ai_custom/v1/wenxinworkshop/chat/ENDPOINT
    auth: {query: access_token}
    ask_usage: false
    timeouts: *queues
    stream:
      text: result
      done: {field: is_end}
      usage: {input: usage.prompt_tokens, output: usage.completion_tokens}
    errors:
      code: error_code
      message: error_msg
      map: {
        4: RATE_LIMIT, 18: RATE_LIMIT, 336501: RATE_LIMIT, 336502: RATE_LIMIT, 17: QUOTA_EXCEEDED, 19: QUOTA_EXCEEDED,
        6: AUTH_FAILED, 13: AUTH_FAILED, 14: AUTH_FAILED, 15: AUTH_FAILED, 110: AUTH_FAILED, 111: AUTH_FAILED,
        336004: AUTH_FAILED, 2: OVERLOADED, 336100: OVERLOADED, 336005: MODEL_NOT_FOUND,
        336001: BAD_REQUEST, 336002: BAD_REQUEST, 336003: BAD_REQUEST, 336007: BAD_REQUEST, 336103: CONTEXT_TOO_LONG,
      }
    note: >-
      Baidu's older API; prefer `qianfan`. The key is an access token, which expires and which rawproxy does not renew:
      keep it in a file that something else rewrites. It takes a top-level `system` field and no system message.

  hunyuan:
    base_url: https://api.hunyuan.cloud.tencent.com/v1
    timeouts: *queues
    note: Tencent is moving it to `https://tokenhub-intl.tencentcloudmaas.com/v1`.

  spark:
    base_url: https://spark-api-open.xf-yun.com/v1
    ask_usage: false
    timeouts: *queues
    errors:
      code: code
      map: {
        11202: RATE_LIMIT, 11203: RATE_LIMIT, 11201: QUOTA_EXCEEDED, 11200: AUTH_FAILED, 10110: OVERLOADED,
        10163: BAD_REQUEST, 10907: CONTEXT_TOO_LONG,
        10013: CONTENT_BLOCKED, 10014: CONTENT_BLOCKED, 10019: CONTENT_BLOCKED,
      }
    note: The key is the console's APIPassword.

  siliconflow:
    base_url: https://api.siliconflow.cn/v1
    timeouts: *queues
    errors:
      code: code
      map: {30001: QUOTA_EXCEEDED, 50505: OVERLOADED}

  openrouter:
    base_url:
      openai: https://openrouter.ai/api/v1
      responses: https://openrouter.ai/api/v1
    timeouts: *queues
    errors:
      phrases:
        key limit exceeded: QUOTA_EXCEEDED
        budget*exceeded: QUOTA_EXCEEDED
        was flagged: CONTENT_BLOCKED

  groq:
    base_url: https://api.groq.com/openai/v1
    reasoning_content: omit
    errors:
      map:
        blocked_api_access: QUOTA_EXCEEDED
        tool_use_failed: UPSTREAM_ERROR # the model's fault, so another try may do better
      statuses: {498: OVERLOADED}

  mistral:
    base_url: https://api.mistral.ai/v1
    short_tool_ids: true
    reasoning_content: omit
    ask_usage: false
    timeouts: *pauses

  xai:
    dialect: [openai, responses]
    base_url: https://api.x.ai/v1
    timeouts: *thinks_in_silence

  together:
    base_url: https://api.together.xyz/v1
    timeouts: *queues

  fireworks:
    base_url: https://api.fireworks.ai/inference/v1
    timeouts: *queues

  bedrock:
    example_url: https://bedrock-runtime.REGION.amazonaws.com/openai/v1
    timeouts: *thinks_in_silence
    note: >-
      Give it a [`region`](clouds.md) in place of `base_url`. With no `region` it speaks chat, with a Bedrock API key;
      some models are then at `https://bedrock-mantle.REGION.api.aws/v1`.

  vertex:
    dialect: [anthropic, gemini]
    example_url: https://REGION-aiplatform.googleapis.com
    auth: {header: Authorization}
    timeouts: *thinks_in_silence
    note: Its address follows from [`project` and `region`](clouds.md).

  vllm:
    base_url: http://127.0.0.1:8000/v1
    timeouts: &loads_in_silence {first_byte: 10m, idle: 5m}

  sglang:
    base_url: http://127.0.0.1:30000/v1
    timeouts: *loads_in_silence

  llamacpp:
    base_url: http://127.0.0.1:8080/v1
    timeouts: *loads_in_silence
    errors:
      map: {unavailable_error: OVERLOADED}
    note: Its usual port is also rawproxy's, so move one of the two.

  ollama:
    dialect: [ollama, openai]
    base_url:
      ollama: http://127.0.0.1:11434
      openai: http://127.0.0.1:11434/v1
    timeouts: *loads_in_silence
    note: "Chat goes to its own API, which refuses a prompt over `num_ctx`. Raise that with `body: {options: {num_ctx: N}}`."
