"""Hands the engine's log records to `logging`, under the name `kvferry`."""

import atexit
import contextlib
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
            _handle(level, module, text)


def _handle(level: int, module: str, text: str) -> None:
    """This thread has no caller to raise to, so it reports a failure as `logging` does."""
    try:
        logger.handle(logger.makeRecord(logger.name, level, module, 0, text, (), None))
    except BaseException:
        record = logging.LogRecord(logger.name, level, module, 0, text, (), None)
        with contextlib.suppress(Exception):  # Standard error may be closed too.
            logging.Handler().handleError(record)


def _flush(thread: threading.Thread) -> None:
    Logs.close()
    thread.join()
