"""Model name patterns, in which `*` stands for any run of characters and nothing else is special."""


def matches(pattern: str, name: str) -> bool:
    """Whether the name fits the pattern. It avoids a regex, which a client's name could make backtrack for long."""
    if "*" not in pattern:
        return pattern == name
    first, *middle, last = pattern.split("*")
    start = len(first)
    end = len(name) - len(last)
    if start > end or not name.startswith(first) or not name.endswith(last):
        return False
    for part in middle:
        start = name.find(part, start, end)
        if start < 0:
            return False
        start += len(part)
    return True


def wild_part(pattern: str, name: str) -> str:
    """Returns the part of `name` that the pattern's only `*` matched."""
    first, _, last = pattern.partition("*")
    return name[len(first) : len(name) - len(last)]
