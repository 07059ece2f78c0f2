"""The traffic that is passed on without being parsed: path routes, WebSockets and TCP tunnels."""
