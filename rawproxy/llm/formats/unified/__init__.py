"""/v1/stream: a chat-completions request in, and the unified events out."""
