"""Gives freed memory back to the system.

glibc returns only the top of its heap by itself. After many buffers of some kilobytes have been freed, a few small
objects above them would keep the process at its largest size for good.
"""


def return_free_memory() -> None:
    """Calls glibc's `malloc_trim`, which takes a few milliseconds for each 32 MiB.

    With another libc it does nothing.
    """
    import ctypes  # It is imported here, since most processes never need it.

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
