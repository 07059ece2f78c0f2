"""OpenAI's chat completions, which most vendors also speak."""
