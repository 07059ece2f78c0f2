# yaml-language-server: $schema=config.schema.json
# Set the keys that you have, then run `rawproxy serve`. A provider whose key is not set is left out.
# `rawproxy check` shows what this file comes to. Every setting is in docs/configuration.md.

listen: 127.0.0.1:8080
# admin: 127.0.0.1:9090    # /healthz /readyz /metrics /status

# Each `vendor` is a preset from docs/vendors.md.
providers:
  openai: {vendor: openai, keys: ["${OPENAI_API_KEY}"]}
  anthropic: {vendor: anthropic, keys: ["${ANTHROPIC_API_KEY}"]}
  gemini: {vendor: gemini, keys: ["${GEMINI_API_KEY}"]}
  deepseek: {vendor: deepseek, keys: ["${DEEPSEEK_API_KEY}"]}
  qwen: {vendor: dashscope, keys: ["${DASHSCOPE_API_KEY}"]}
  xai: {vendor: xai, keys: ["${XAI_API_KEY}"]}
  openrouter: {vendor: openrouter, keys: ["${OPENROUTER_API_KEY}"]}
  # local: {vendor: ollama}

# The first match wins.
routes:
  # Ask for the model `chat`. Until output starts, a target that fails gives way to the next.
  - model: chat
    to:
      - openai/gpt-5.6-luna
      - anthropic/claude-haiku-4-5
      - gemini/gemini-flash-latest
      - deepseek/deepseek-v4-flash
      - qwen/qwen-plus
      - xai/grok-4.3
      - openrouter/openrouter/auto

  # Or ask for a vendor's model by its own name.
  - {model: "*/*", to: openrouter}
  - {model: ["gpt-*", "o3*", "o4*", "text-embedding-3-*"], to: openai}
  - {model: "claude-*", to: anthropic}
  - {model: "gemini-*", to: gemini}
  - {model: "deepseek-*", to: deepseek}
  - {model: "qwen*", to: qwen}
  - {model: "grok-*", to: xai}

  # Ordinary HTTP:
  # - {path: /app/, to: "http://127.0.0.1:3000"}

# To listen beyond this machine, give each application a token.
# clients:
#   web:
#     token: "${WEB_TOKEN}"
#     quota: {requests_per_minute: 600}

# These are the built-in values. Set here, they would also replace the longer timeouts of the presets.
# defaults:
#   timeouts: {connect: 5s, first_byte: 10s, first_token: 10m, idle: 60s, stall: 10m, response: 10m}
#   flush: {mode: coalesce, max_chars: 4, max_wait: 50ms, max_lag: 1s, tick: auto}
#   retries: 2
#   heartbeat: 15s
