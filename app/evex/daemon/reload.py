"""Keeps the service's settings in step with the config file."""

import asyncio
import logging
import os

from evex.core.errors import EvexError
from evex.settings import Settings
from evex.settings.load import load_settings
from evex.wiring.service import Service

log = logging.getLogger(__name__)


class Reloader:
    def __init__(self, service: Service) -> None:
        self.fault: EvexError | None = None  # why the file, as it is now, is not in force
        self.needs_restart = False
        self._service = service
        self._first = service.settings
        self._seen: object = None  # so the file is read once more, in case it changed while the service started
        self._lock = asyncio.Lock()

    async def refresh(self) -> None:
        """Costs one `stat` if nothing changed, so that every call can ask and none runs on outdated settings."""
        if not self._first.file or (self._stamp() == self._seen and not self.fault):
            return
        async with self._lock:
            stamp = self._stamp()
            try:
                self._apply(await asyncio.to_thread(load_settings, self._first.file))
                self.fault = None
            except EvexError as error:
                if stamp != self._seen:
                    log.warning("config not reloaded", extra={"reason": error.message})
                self.fault, self.needs_restart = error, False
            self._seen = stamp

    def _stamp(self) -> object:
        try:
            file = os.stat(self._first.file or "")
        except OSError:
            return "missing"
        return file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns

    def _apply(self, new: Settings) -> None:
        first = self._first
        self.needs_restart = _fixed_at_start(new) != _fixed_at_start(first)
        if self.needs_restart:  # the rest applies at once, because it may narrow something
            kept = {name: getattr(first, name) for name in ("server", "state_dir", "workspace")}
            kept["openhands"] = new.openhands.model_copy(update={"url": first.openhands.url})
            if not first.allowed_roots:
                kept["allowed_roots"] = first.allowed_roots
            new = new.model_copy(update=kept)
            new = new.with_sources(secrets=first.secrets, file=first.file)
        if new != self._service.settings:
            log.info("config reloaded")
        self._service.settings = new


def _fixed_at_start(settings: Settings) -> object:
    server = settings.server.model_dump(exclude={"idle_exit_sec"}, exclude_unset=True)
    paths = bool(settings.allowed_roots), settings.openhands.url
    return server, paths, settings.state_dir, settings.workspace_root, settings.secrets
