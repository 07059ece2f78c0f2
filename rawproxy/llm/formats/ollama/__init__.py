"""Ollama's native chat API: chat's messages with changes, answered a JSON document a line."""
