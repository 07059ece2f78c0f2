"""Signatures that only their own vendor takes, and only beside the text that they were made for."""

import base64
import hashlib

MAKERS = {"azure": "openai", "vertex": "gemini"}


def sign(vendor, text=""):
    return base64.b64encode(hashlib.sha512(f"{MAKERS.get(vendor, vendor)}\n{text}".encode()).digest()).decode()


def is_signed(signature, vendor, text=""):
    """Returns whether these mocks issued the signature. Google's SDK sends it back in base64's URL alphabet."""
    return (signature or "").replace("-", "+").replace("_", "/") == sign(vendor, text)
