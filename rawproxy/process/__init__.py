"""The life of the process: how it starts, reloads and drains, and how it runs several workers."""
