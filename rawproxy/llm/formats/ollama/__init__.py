"""Ollama's native chat API: it takes messages much like chat's, and answers with one JSON document per line."""
