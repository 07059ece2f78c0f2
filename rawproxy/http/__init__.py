"""HTTP/1.1 connections, as a server and as a client: heads, bodies and gzip. Nothing here knows about models."""
