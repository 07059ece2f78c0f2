"""Ports for servers that must be told where to listen."""

import socket


def free_port() -> int:
    """Returns a port on loopback that the kernel will give to nobody else for a minute.

    A port that was merely closed could go to the next socket of any process. This one is left in TIME_WAIT, so only a
    server that asks for it by number gets it. That server must set SO_REUSEADDR, as nearly all do.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()  # The side that closes first is the one that waits.
        port: int = listener.getsockname()[1]
    return port
