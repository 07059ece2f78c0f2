"""A real redis-server on a free port. It saves nothing, so it comes back empty."""

import socket
import subprocess

from bench.ports import free_port
from tests.support import needs
from tests.support.vendor import wait_until

PASSWORD = "redis-pass-8c1f"


class RedisServer:
    def __init__(self, folder):
        self._program = needs.program("redis-server")
        self._folder = folder
        self.port = free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self.start()

    def start(self):
        options = ["--port", str(self.port), "--bind", "127.0.0.1", "--save", "", "--requirepass", PASSWORD]
        self.process = subprocess.Popen([self._program, *options], cwd=self._folder, stdout=subprocess.DEVNULL)
        wait_until(self._listening, "Redis to start")

    def _listening(self):
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", self.port)) == 0

    def client(self):
        import redis

        return redis.Redis.from_url(self.url)

    def close(self):
        self.process.kill()
        self.process.wait()
