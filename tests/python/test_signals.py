"""A signal whose handler raises ends a wait, and costs no event."""

import asyncio
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from handoffs import DIGEST, PATIENCE_SECONDS, cache_of, eventually, random

import kvferry


class Interrupted(BaseException):
    pass


@pytest.fixture(autouse=True)
def handler():
    def interrupt(*_):
        raise Interrupted

    before = signal.signal(signal.SIGUSR1, interrupt)
    yield
    signal.signal(signal.SIGUSR1, before)


def interrupt_the_main_thread():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)


def test_an_event_that_follows_a_signal_stays_in_the_engine(start):
    engine = start(cache_of(random(4, 2, 16, 4)))
    ticket = engine.offer("r", 16, DIGEST, [[1]], lease=600)

    def interrupt_and_withdraw():
        time.sleep(0.05)
        interrupt_the_main_thread()
        engine.withdraw(ticket)

    with pytest.raises(Interrupted):
        threading.Thread(target=interrupt_and_withdraw).start()
        engine.wait(PATIENCE_SECONDS)
    assert select.select([engine], [], [], PATIENCE_SECONDS)[0]
    assert engine.poll().cause == "withdrawn"


@pytest.mark.parametrize(
    "take",
    [
        lambda engine: engine.poll(),
        lambda engine: engine.wait(PATIENCE_SECONDS),
        lambda engine: asyncio.run(asyncio.wait_for(engine.next_event(), PATIENCE_SECONDS)),
    ],
    ids=["poll", "wait", "next_event"],
)
def test_an_event_that_is_being_built_when_a_signal_comes_is_the_next(start, monkeypatch, take):
    engine = start(cache_of(random(4, 2, 16, 4)))
    for request in "first", "second":
        engine.withdraw(engine.offer(request, 16, DIGEST, [[1]]))
    assert select.select([engine], [], [], PATIENCE_SECONDS)[0]
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(
            kvferry.Released, "__init__", lambda *_, **__: signal.raise_signal(signal.SIGUSR1)
        )
        take(engine)
    assert take(engine).request == "first"
    assert engine.wait(PATIENCE_SECONDS).request == "second"


def test_an_inspection_of_a_silent_peer_is_interrupted_before_the_engine_gives_up(start):
    engine = start(None, {"peer_timeout": f"{PATIENCE_SECONDS}s"})

    def accept_and_interrupt():
        connection, _ = silent.accept()
        connection.recv(4096)
        interrupt_the_main_thread()
        return connection

    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as pool:
        accepted, started = pool.submit(accept_and_interrupt), time.monotonic()
        with pytest.raises(Interrupted):
            engine.inspect(f"127.0.0.1:{silent.getsockname()[1]}")
        assert time.monotonic() - started < PATIENCE_SECONDS / 2
        assert engine.status()["hold_count"] == 0
        accepted.result().close()


def test_deregistering_under_a_frozen_scheduler_is_interrupted_and_can_be_repeated(start):
    config = {"peer_timeout": f"{PATIENCE_SECONDS}s"}
    program = (
        f"import kvferry; engine = kvferry.Engine({config}, role='scheduler');"
        "print(engine.address, flush=True); engine.wait()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as scheduler:
        try:
            address = scheduler.stdout.readline().decode().strip()
            cache = cache_of(random(4, 2, 16, 4))
            rank = start(cache, {**config, "scheduler": address}, role="rank")
            eventually(lambda: rank.inspect(address)["ranks"])
            scheduler.send_signal(signal.SIGSTOP)
            os.waitpid(scheduler.pid, os.WUNTRACED)
            started = time.monotonic()
            with pytest.raises(Interrupted):
                threading.Timer(0.05, interrupt_the_main_thread).start()
                rank.deregister()
            assert time.monotonic() - started < PATIENCE_SECONDS / 2
            scheduler.send_signal(signal.SIGCONT)
            rank.deregister()
            rank.register(cache)
        finally:
            scheduler.kill()
