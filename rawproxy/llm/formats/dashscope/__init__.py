"""Alibaba's native DashScope API: chat's messages and tools, in an envelope of its own."""
