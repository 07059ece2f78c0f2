"""The framing of HTTP and of event streams. The code here works only on bytes, and uses no socket, loop or clock."""
