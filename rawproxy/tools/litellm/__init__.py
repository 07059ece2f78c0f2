"""`rawproxy import litellm`: reads a LiteLLM proxy's config, and prints ours to do the same."""
