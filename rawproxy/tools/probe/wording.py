"""How the probe writes times, counts and other people's words."""

MAX_QUOTED_CHARS = 300


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def printable(text: str, limit: int = MAX_QUOTED_CHARS) -> str:
    """Returns text as one short line with no control characters.

    Hide secrets before calling this, since a secret that is cut in half would no longer be recognised.
    """
    line = " ".join(text.split())
    kept = "".join(char if char.isprintable() else "\ufffd" for char in line[:limit])
    return f"{kept}…" if len(line) > limit else kept
