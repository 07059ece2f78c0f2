"""Decides which target and key a request tries next, and when. The code here uses no socket, loop or clock."""
