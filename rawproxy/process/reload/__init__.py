"""Replaces the config of a running process."""
