"""The config in force, and what became of each attempt to replace it."""

import time
from pathlib import Path

from rawproxy.config.loader import ConfigError
from rawproxy.config.schema import Config
from rawproxy.credentials.redactor import Redactor
from rawproxy.observe.logger import log
from rawproxy.observe.metrics import Metrics
from rawproxy.process.reload.changes import fit, needs_restart, vet
from rawproxy.process.reload.revocation import revoke


class Reloads:
    def __init__(self, config: Config, redactor: Redactor, metrics: Metrics) -> None:
        self.config = config
        self.loaded_at = time.time()
        self.count = 0
        self.error: str | None = None  # until a reload succeeds
        self.needs_restart: list[str] = []
        self._redactor = redactor
        self._metrics = metrics
        metrics.configure(config)

    def offer(self, result: Config | ConfigError, asked: bool, gone: set[Path]) -> bool:
        """Returns whether `config` is now another. The tokens of the `gone` files go, whatever else does."""
        try:
            if isinstance(result, ConfigError):
                raise result
            vet(self.config, result)
        except ConfigError as error:
            self.error = self._redactor.hide(str(error))
            self._metrics.note_reload(applied=False)
            log.error("reload refused, and nothing %shas changed: %s", "but tokens " * bool(gone), error)
            return self._revoke(gone)
        old = self.config
        self._redactor.learn(result.secrets)
        self.config, self.needs_restart = fit(old, result), needs_restart(old, result)
        self._metrics.configure(self.config)
        if asked or self.error or result.digest != old.digest:  # a file that was only touched is no news
            self._announce(old)
        return True

    def _revoke(self, files: set[Path]) -> bool:
        for path in sorted(files):
            log.warning("the token in %s is revoked, as that file is missing or empty", path)
        if files:
            self.config = revoke(self.config, files)
        return bool(files)

    def _announce(self, old: Config) -> None:
        self.loaded_at, self.error = time.time(), None
        self.count += 1
        self._metrics.note_reload(applied=True)
        for warning in self.config.warnings:
            if warning not in old.warnings:
                log.warning("%s", warning)
        if self.needs_restart:
            log.warning("a restart is needed to change %s; the rest applies now", ", ".join(self.needs_restart))
        log.info("reloaded, config %s", self.config.short_digest)
