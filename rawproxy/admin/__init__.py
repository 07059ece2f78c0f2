"""The admin listener, with its probes, its status document and its page."""
