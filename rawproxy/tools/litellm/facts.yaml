# What the import knows of LiteLLM.

# By the prefix of a model:
#   vendor, base_url  our preset, and the address if it is not the preset's
#   addresses         the variables that LiteLLM reads, in order, for a deployment with no `api_base`
#   shares_address    whether `litellm_settings.api_base` comes before those
#   keys              the variables that it reads, in order, for a deployment with no `api_key`
#   key               the one to ask for if none of them is set, where the vendor needs a key
#   rerank            what differs for a deployment of that mode
providers:
  openai:
    vendor: openai
    addresses: [OPENAI_BASE_URL, OPENAI_API_BASE]
    shares_address: true
    key: OPENAI_API_KEY
  text-completion-openai:
    vendor: openai
    addresses: [OPENAI_BASE_URL, OPENAI_API_BASE]
    shares_address: true
    key: OPENAI_API_KEY
  azure:
    vendor: azure
    base_url: ${AZURE_API_BASE}
    addresses: [AZURE_API_BASE]
    shares_address: true
    keys: [AZURE_OPENAI_API_KEY, AZURE_API_KEY]
    key: AZURE_API_KEY
  azure_ai:
    vendor: azure
    base_url: ${AZURE_AI_API_BASE}
    addresses: [AZURE_AI_API_BASE]
    shares_address: true
    key: AZURE_AI_API_KEY
  anthropic:
    vendor: anthropic
    addresses: [ANTHROPIC_API_BASE, ANTHROPIC_BASE_URL]
    shares_address: true
    key: ANTHROPIC_API_KEY
  gemini:
    vendor: gemini
    addresses: [GEMINI_API_BASE]
    shares_address: true
    keys: [GOOGLE_API_KEY, GEMINI_API_KEY, PALM_API_KEY]
    key: GEMINI_API_KEY
  bedrock:
    vendor: bedrock
    keys: [AWS_BEARER_TOKEN_BEDROCK]
  bedrock_converse:
    vendor: bedrock
    keys: [AWS_BEARER_TOKEN_BEDROCK]
  vertex_ai:
    vendor: vertex
    addresses: [VERTEXAI_API_BASE]
    shares_address: true
  vertex_ai_beta:
    vendor: vertex
    addresses: [VERTEXAI_API_BASE]
    shares_address: true
  deepseek:
    vendor: deepseek
    addresses: [DEEPSEEK_API_BASE]
    key: DEEPSEEK_API_KEY
  dashscope:
    vendor: dashscope
    addresses: [DASHSCOPE_API_BASE]
    key: DASHSCOPE_API_KEY
  moonshot:
    vendor: kimi
    base_url: https://api.moonshot.ai/v1
    addresses: [MOONSHOT_API_BASE]
    key: MOONSHOT_API_KEY
  zai:
    vendor: zhipu
    base_url: https://api.z.ai/api/paas/v4
    addresses: [ZAI_API_BASE]
    key: ZAI_API_KEY
  minimax:
    vendor: minimax
    addresses: [MINIMAX_API_BASE]
    key: MINIMAX_API_KEY
  volcengine:
    vendor: ark
    addresses: [VOLCENGINE_API_BASE, ARK_API_BASE]
    keys: [VOLCENGINE_API_KEY, ARK_API_KEY]
    key: VOLCENGINE_API_KEY
  openrouter:
    vendor: openrouter
    addresses: [OPENROUTER_API_BASE]
    shares_address: true
    keys: [OPENROUTER_API_KEY, OR_API_KEY]
    key: OPENROUTER_API_KEY
  groq:
    vendor: groq
    addresses: [GROQ_API_BASE]
    key: GROQ_API_KEY
  mistral:
    vendor: mistral
    addresses: [MISTRAL_AZURE_API_BASE]
    keys: [MISTRAL_AZURE_API_KEY, MISTRAL_API_KEY]
    key: MISTRAL_API_KEY
  codestral:
    vendor: mistral
    base_url: https://codestral.mistral.ai/v1
    addresses: [CODESTRAL_API_BASE]
    key: CODESTRAL_API_KEY
  xai:
    vendor: xai
    addresses: [XAI_API_BASE]
    key: XAI_API_KEY
  together_ai:
    vendor: together
    addresses: [TOGETHER_AI_API_BASE]
    keys: [TOGETHER_API_KEY, TOGETHER_AI_API_KEY, TOGETHERAI_API_KEY, TOGETHER_AI_TOKEN]
    key: TOGETHERAI_API_KEY
  fireworks_ai:
    vendor: fireworks
    addresses: [FIREWORKS_API_BASE]
    keys: [FIREWORKS_API_KEY, FIREWORKS_AI_API_KEY, FIREWORKSAI_API_KEY, FIREWORKS_AI_TOKEN]
    key: FIREWORKS_AI_API_KEY
  ollama:
    vendor: ollama
    addresses: [OLLAMA_API_BASE]
    shares_address: true
    keys: [OLLAMA_API_KEY]
  ollama_chat:
    vendor: ollama
    addresses: [OLLAMA_API_BASE]
    shares_address: true
    keys: [OLLAMA_API_KEY]
  hosted_vllm:
    vendor: vllm
    base_url: ${HOSTED_VLLM_API_BASE}
    addresses: [HOSTED_VLLM_API_BASE]
    keys: [HOSTED_VLLM_API_KEY]
  lm_studio:
    base_url: ${LM_STUDIO_API_BASE:-http://127.0.0.1:1234/v1}
    addresses: [LM_STUDIO_API_BASE]
    keys: [LM_STUDIO_API_KEY]
  litellm_proxy:
    base_url: ${LITELLM_PROXY_API_BASE}
    addresses: [LITELLM_PROXY_API_BASE]
    key: LITELLM_PROXY_API_KEY
  openai_like:
    addresses: [OPENAI_LIKE_API_BASE]
    keys: [OPENAI_LIKE_API_KEY]
  custom_openai:
    addresses: [OPENAI_BASE_URL, OPENAI_API_BASE]
    shares_address: true
  cerebras:
    base_url: https://api.cerebras.ai/v1
    addresses: [CEREBRAS_API_BASE]
    key: CEREBRAS_API_KEY
  cohere:
    base_url: https://api.cohere.ai/compatibility/v1
    addresses: [COHERE_API_BASE]
    keys: [COHERE_API_KEY, CO_API_KEY]
    key: COHERE_API_KEY
    rerank: {base_url: "https://api.cohere.com/v2"}
  cohere_chat:
    base_url: https://api.cohere.ai/compatibility/v1
    addresses: [COHERE_API_BASE]
    keys: [COHERE_API_KEY, CO_API_KEY]
    key: COHERE_API_KEY
  deepinfra:
    base_url: https://api.deepinfra.com/v1/openai
    addresses: [DEEPINFRA_API_BASE]
    key: DEEPINFRA_API_KEY
  jina_ai:
    base_url: https://api.jina.ai/v1
    addresses: [JINA_AI_API_BASE]
    keys: [JINA_AI_API_KEY, JINA_AI_TOKEN]
    key: JINA_AI_API_KEY
  nebius:
    base_url: https://api.studio.nebius.ai/v1
    addresses: [NEBIUS_API_BASE]
    key: NEBIUS_API_KEY
  nvidia_nim:
    base_url: https://integrate.api.nvidia.com/v1
    addresses: [NVIDIA_NIM_API_BASE]
    key: NVIDIA_NIM_API_KEY
  perplexity:
    base_url: https://api.perplexity.ai
    addresses: [PERPLEXITY_API_BASE]
    keys: [PERPLEXITYAI_API_KEY, PERPLEXITY_API_KEY]
    key: PERPLEXITYAI_API_KEY
  sambanova:
    base_url: https://api.sambanova.ai/v1
    addresses: [SAMBANOVA_API_BASE]
    key: SAMBANOVA_API_KEY
  vercel_ai_gateway:
    base_url: https://ai-gateway.vercel.sh/v1
    addresses: [VERCEL_AI_GATEWAY_API_BASE]
    keys: [VERCEL_AI_GATEWAY_API_KEY, VERCEL_OIDC_TOKEN]
    key: VERCEL_AI_GATEWAY_API_KEY

# The prefix that LiteLLM assumes for a model that has none.
bare_models:
  openai: [gpt-*, chatgpt-*, o1*, o3*, o4*, "ft:gpt-*", text-embedding-3*, text-embedding-ada*,
           dall-e-*, whisper-1, tts-1*, omni-moderation-*, text-moderation-*]
  anthropic: [claude-*]
  vertex_ai: [gemini-*]
  bedrock: ["*anthropic.*", "*amazon.*", "*meta.llama*"]

# The modes beside chat that we serve, each with what the name of such a model holds.
modes:
  rerank: rerank
  embedding: embed
  audio_speech: '\btts\b'
  audio_transcription: whisper|transcribe
  image_generation: dall-e|gpt-image|imagen
  image_edit: image-edit
  moderation: moderation
  realtime: realtime
  completion: turbo-instruct

# The settings that name the model for a call that names none, and the model by which we route such a call.
default_models:
  moderation_model: omni-moderation-latest
  image_generation_model: dall-e-2

# By vendor, how a model's name begins if LiteLLM calls an API for it that we lack: agents, own endpoints and the like.
other_apis:
  bedrock: '(?!arn:).*/'
  vertex: '(gemini|gemma|bge|agent_engine)/|(openai/)?[0-9]+$|mistral|codestral|jamba'

# Why a setting is not carried, by patterns for its name. The first that fits is used.
reasons:
  "user_header_*": only a client can name its users; add one under `clients`, with `users`
  "temperature top_p max_tokens max_completion_tokens seed stop reasoning_effort thinking":
    there are no defaults for a request's fields; a provider's `body` would override the client's
  "drop_params additional_drop_params modify_params": not needed; requests are fitted to each model, unless `adapt` is off
  api_version: not needed; Azure's v1 API has no versions
  "aws_*": AWS's own credential chain is used; set AWS_PROFILE, or the other standard variables
  "vertex_credentials vertex_ai_credentials": set GOOGLE_APPLICATION_CREDENTIALS to the file's path
  "tenant_id client_id client_secret azure_*": Entra's default chain is used; set AZURE_TENANT_ID, AZURE_CLIENT_ID and the like
  "database_* store_model_in_db": models, virtual keys and budgets in LiteLLM's database are not read; see `clients` and `store`
  "*budget*": give a client a `quota`, or its users one under `users`
  "redis_*": to share quotas between instances, set `store`
  "cache cache_params cache_responses": answers are not cached
  "*callback* alerting*": there are no callbacks; see the access log, the metrics and `tracing`
  "routing_strategy*": the targets of a priority group are chosen by their weights, or else by the fewest open streams; see `balance`
  "allowed_fails* cooldown_time disable_cooldowns retry_after retry_policy": cooldowns and waits are built in
  pass_through_endpoints: write a route with `path` for each
  "ssl_*": see `ca_file`, `client_cert` and a listener's `tls`
  "*": rawproxy has no such setting, or cannot use this value
