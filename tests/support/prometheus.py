"""A real Prometheus that scrapes a proxy's admin listener."""

import contextlib
import http.client
import json
import subprocess
import time
from urllib.parse import urlencode

from bench.ports import free_port
from tests.support import needs
from tests.support.vendor import wait_until


class Prometheus:
    def __init__(self, folder, proxy, cleanup):
        program = needs.program("prometheus")
        job = {"job_name": "rawproxy", "static_configs": [{"targets": [proxy.admin_url.removeprefix("http://")]}]}
        (folder / "prom.yml").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
        self._address = f"127.0.0.1:{free_port()}"
        options = ["--config.file=prom.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={self._address}"]
        cleanup.callback(cleanup.enter_context(subprocess.Popen([program, *options], cwd=folder)).kill)

    def query(self, expression):
        """Returns a query's values, as text. There are none while Prometheus is starting."""
        with contextlib.closing(http.client.HTTPConnection(self._address, timeout=10)) as connection:
            try:
                connection.request("GET", f"/api/v1/query?{urlencode({'query': expression})}")
                answer = json.load(connection.getresponse())
            except (OSError, ValueError):
                return []
        assert answer["status"] == "success", answer
        return [each["value"][1] for each in answer["data"]["result"]]

    def wait_for(self, expression):
        return wait_until(lambda: self.query(expression) or time.sleep(0.2), expression)
