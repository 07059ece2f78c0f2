"""A vendor that takes a chat-completions body and answers in events of its own, which the config describes."""
