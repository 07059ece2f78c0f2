# Each kind of mapping that the loader reads, for test_schema.py. It is never served.
listen:
  - 127.0.0.1:8080
  - {address: "127.0.0.1:8443", tls: {cert: a.pem, key: a.pem}, client_ca: a.pem}
admin: 127.0.0.1:9090
workers: 2
drain: 10s
store: usage.db
responses: {keep: 2h, shared: true}
tracing: {endpoint: "http://127.0.0.1:4318"}
cors: [https://app.example.com]
anonymous: false
log_vendor_errors: true
limits: {head: 64KiB, body: 8MiB, bodies: 64MiB, event: 1MiB, responses: 8MiB, connections: 1000, head_timeout: 10s, send_timeout: 1m}
defaults:
  timeouts: {connect: 2s, first_byte: 20s, first_token: 5m, idle: 30s, stall: 5m, response: 5m, queue: 10s}
  flush: {mode: smooth, max_chars: 8, max_wait: 40ms, max_lag: 1.5s, tick: auto}
  retries: 1
  retry_first: 1
  heartbeat: 10s
  adapt: true
  cache: false
providers:
  fleet:
    vendor: vllm
    base_url: ["http://gpu1:8000/v1", "http://gpu2:8000/v1"]
    max_streams: 64
    keys: [key-one, {file: key}]
    headers: {X-Team: support, X-Org: {file: key, prefix: Token}}
    body: {top_k: 20}
    ask_usage: true
    max_completion_tokens: false
    short_tool_ids: false
    reasoning_content: send
    proxy: off
    models:
      "*":
        continuation: continue_final_message
        echoes_prefix: false
        price: {input: 1.25, output: 10, cache_read: 0.125, above: {"200000": {input: 2.5}}}
        rate: {requests_per_minute: 500, tokens_per_minute: 2000000}
      odd:
        max_output: 1
        max_budget: 1
        max_stops: 1
        max_inputs: 32
        min_output: 1
        min_budget: 1
        refuses: top_k
        refuses_while_reasoning: top_k
        tool_keywords: top_k
        strict_keywords: top_k
        betas: top_k
        tool_name: top_k
        call_id: top_k
        prefers: openai
        prefers_for_tools: openai
        multimodal_path: true
        max_completion_tokens: true
        temperature_or_top_p: true
        blank_stops: true
        logprobs: true
        logprobs_without_reasoning: true
        reasons_by_default: true
        signed_calls: true
        signatures: true
        think_tags: true
        streams_tools: true
        text_tool_calls: true
        extra_members: [index]
        needs_defaults: true
        basic_form: true
        server_tools_alone: true
        one_search_billed: true
        system_turns: true
        cuts_prompt: true
        cache_marks: true
        cache_breakpoints: true
        maker: anthropic
        dialects: openai
        max_temperature: 1
        reasoning: none
        efforts: none
        reasoning_switch: thinking
        reasoning_content: omit
        forced_tool: always
        server_tools: web_search
        json_output: schema
        schemas: no_root_union
        turns: no_developer
        media: image
        extra_parts: audio_url
        continuation: prefill
        echoes_prefix: true
    repairs:
      - {when: no top_k here, set: {refuses: [top_k]}, move_on: false}
  pods:
    base_url: {openai: "http://pods.internal/v1", anthropic: "http://pods.internal"}
    discover: dns
    models: {"*": {price: 0}}
  aws: {vendor: bedrock, region: eu-west-1, keys: key-two, base_url: "http://aws.internal", models: {m: {price: 0}}}
  google: {vendor: vertex, project: mine, region: global, keys: key-three, base_url: "http://google.internal"}
  legacy:
    dialect: custom
    base_url: http://legacy.internal/generate
    auth: {header: X-Key, prefix: Token}
    stream: {text: output.text, done: {event: done}, usage: {input: usage.in, output: usage.out}, cumulative: true}
    errors: {code: code, message: msg, ok: [0], map: {"1002": RATE_LIMIT}, statuses: {"418": OVERLOADED}}
routes:
  - model: chat
    to: [[{target: fleet/m, weight: 9}, {target: pods/m, weight: 1}], aws/m]
    balance: affinity
    hedge: 2s
    reconnect: 30s
    resume: true
    same_vectors: true
    failover_on: [CONTEXT_TOO_LONG]
    drop: [web_search]
  - {model: "fleet/*", to: fleet, strip_prefix: true, flush: off}
  - {path: /app/, to: "http://127.0.0.1:3000", clients: [app], headers: {X-Api-Key: key-four}}
clients:
  web:
    token: [token-one, {sha256: abababababababababababababababababababababababababababababababab}]
    expires: "2999-12-31"
    models: [chat]
    priority: -5
    quota:
      requests_per_minute: 600
      streams: 10
      tokens_per_minute: 200000
      tokens_per_day: 2000000
      tokens_per_month: 50000000
      cost_per_day: 12.50
      cost_per_month: 300
    users:
      header: X-User
      quota: {tokens_per_minute: 9000, tokens_per_day: 90000, tokens_per_month: 900000, cost_per_day: 2, cost_per_month: 20}
  app: {token: token-two, users: true}
tunnels:
  - {listen: "127.0.0.1:6380", to: "127.0.0.1:6379", timeouts: {connect: 1s}}
