"""Reads a vendor's response body as a stream of events, in any format."""
