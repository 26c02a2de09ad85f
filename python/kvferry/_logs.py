"""Hands the engine's log records to `logging`, under the name `kvferry`."""

import atexit
import logging
import os
import threading

from kvferry._native import Logs

logger = logging.getLogger("kvferry")

_starting = threading.Lock()
_forwarding_pid: int | None = None


def forward() -> None:
    """Starts forwarding in this process, at the level that the logger has now."""
    global _forwarding_pid
    with _starting:
        if _forwarding_pid != os.getpid():
            _forwarding_pid = os.getpid()
            thread = threading.Thread(target=_run, args=(Logs(),), name="kvferry-log", daemon=True)
            thread.start()
            atexit.register(_flush, thread)
        Logs.set_level(logger.getEffectiveLevel())


def _run(records: Logs) -> None:
    for level, module, text in records:
        if logger.isEnabledFor(level):
            logger.handle(logger.makeRecord(logger.name, level, module, 0, text, (), None))


def _flush(thread: threading.Thread) -> None:
    Logs.close()
    thread.join()
