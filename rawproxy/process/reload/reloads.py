"""The config in force, and what became of each attempt to replace it."""

import time
from pathlib import Path

from rawproxy.config.loader import ConfigError
from rawproxy.config.schema import Config
from rawproxy.credentials.redactor import Redactor
from rawproxy.observe.logger import log
from rawproxy.observe.metrics import Metrics
from rawproxy.process.reload.changes import match_to_sockets, needs_restart
from rawproxy.process.reload.guards import check_reload
from rawproxy.process.reload.revocation import revoke
from rawproxy.process.reload.summary import summarize


class Reloads:
    def __init__(self, config: Config, redactor: Redactor, metrics: Metrics) -> None:
        self.config = config
        self.loaded_at = time.time()
        self.count = 0
        self.error: str | None = None  # Why the last reload was refused. A later one that succeeds clears it.
        self.needs_restart: list[str] = []
        self._redactor = redactor
        self._metrics = metrics
        metrics.configure(config)

    def offer(self, result: Config | ConfigError, asked: bool, missing: set[Path]) -> bool:
        """Applies a newly loaded config if it is safe, and returns whether `self.config` has changed.

        `asked` means that the operator sent SIGHUP.
        `missing` are token files that are now gone or empty. Their tokens are revoked even if the reload is refused.
        """
        try:
            if isinstance(result, ConfigError):
                raise result
            check_reload(self.config, result, asked=asked)
        except ConfigError as error:
            self.error = self._redactor.hide(str(error))
            self._metrics.note_reload(applied=False)
            log.error("reload refused, and %s has changed: %s", "nothing but tokens" if missing else "nothing", error)
            return self._revoke(missing)
        old = self.config
        self._redactor.learn(result.secrets)
        self.config = match_to_sockets(old, result)
        self.needs_restart = needs_restart(old, result)
        self._metrics.configure(self.config)
        if asked or self.error or result.digest != old.digest:  # Nothing is logged for a file that was only touched.
            self._announce(old)
        return True

    def _revoke(self, files: set[Path]) -> bool:
        for path in sorted(files):
            log.warning("the token in %s is revoked, as that file is missing or empty", path)
        if files:
            self.config = revoke(self.config, files)
        return bool(files)

    def _announce(self, old: Config) -> None:
        self.loaded_at = time.time()
        self.error = None
        self.count += 1
        self._metrics.note_reload(applied=True)
        for warning in self.config.warnings:
            if warning not in old.warnings:
                log.warning("%s", warning)
        if self.needs_restart:
            log.warning("a restart is needed to change %s; the rest applies now", ", ".join(self.needs_restart))
        log.info("reloaded, config %s: %s", self.config.short_digest, summarize(old, self.config))
