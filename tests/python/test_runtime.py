"""Living in a Python process: references, the GIL, signals, asyncio, logging, the command."""

import asyncio
import gc
import json
import logging
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
from handoffs import DIGEST, PATIENCE_SECONDS, cache_of, eventually, pull, random

import kvferry


def output_of(*command):
    return subprocess.check_output(command, text=True, timeout=5 * PATIENCE_SECONDS)


def test_arrays_live_exactly_as_long_as_they_are_registered(start):
    array = random(4, 2, 16, 4)
    alive = weakref.ref(array)
    engine = start(cache_of(array))
    del array
    gc.collect()
    assert alive() is not None
    engine.deregister()
    assert alive() is None


def test_a_registered_buffer_cannot_be_resized(start):
    memory = bytearray(4 * 16)
    start(cache_of(memoryview(memory).cast("B", (4, 1, 16, 1))))
    with pytest.raises(BufferError):
        memory.clear()


def test_other_threads_run_while_one_waits(start):
    engine = start(cache_of(random(4, 2, 16, 4)))
    ticket = engine.offer("r", 16, DIGEST, [[1]], lease=600)
    threading.Timer(0.05, engine.withdraw, [ticket]).start()
    assert engine.wait(PATIENCE_SECONDS).cause == "withdrawn"
    assert engine.wait(0.01) is None


def test_shutting_down_wakes_a_waiter(start):
    engine = start()
    threading.Timer(0.05, engine.shutdown).start()
    assert engine.wait() is None


def test_ctrl_c_interrupts_a_wait(start):
    engine = start()
    # A shell's background job inherits an ignored SIGINT, and Python then installs no handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        engine.wait()


def test_events_can_be_awaited_and_the_wait_cancelled(start):
    engine = start(cache_of(random(4, 2, 16, 4)))

    async def wait_twice():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.next_event(), 0.01)
        engine.offer("r", 16, DIGEST, [[1]], lease=0.05)
        return await asyncio.wait_for(engine.next_event(), PATIENCE_SECONDS)

    assert asyncio.run(wait_twice()).cause == "expired"


def test_shutting_down_ends_every_wait_in_asyncio_after_the_last_event(start):
    engine = start(cache_of(random(4, 2, 16, 4)))
    engine.offer("r", 16, DIGEST, [[1]])

    async def events():
        asyncio.get_running_loop().call_later(0.01, engine.shutdown)
        waits = asyncio.gather(engine.next_event(), engine.next_event())
        return await asyncio.wait_for(waits, PATIENCE_SECONDS)

    released, end = sorted(asyncio.run(events()), key=lambda event: event is None)
    assert (released.cause, end, engine.has_stopped()) == ("shutdown", None, True)


def test_the_engines_log_goes_through_logging(start, caplog):
    caplog.set_level(logging.WARNING, "kvferry")
    producer = start(cache_of(random(4, 2, 16, 4)), {"transports": ["tcp"]})
    consumer = start(cache_of(random(4, 2, 16, 4)), {"transports": ["shm", "tcp"]})
    assert pull(consumer, producer.offer("r", 16, DIGEST, [[1]]), [[1]]).transport == "tcp"
    deadline = time.monotonic() + PATIENCE_SECONDS
    while "shm" not in caplog.text and time.monotonic() < deadline:
        time.sleep(0.01)
    (fallback,) = (record for record in caplog.records if "shm" in record.message)
    assert (fallback.name, fallback.levelname) == ("kvferry", "WARNING")


def test_a_clients_request_id_cannot_forge_a_line_of_the_log(start, caplog):
    caplog.set_level(logging.WARNING, "kvferry")
    start(cache_of(random(4, 2, 16, 4))).offer("r\nERROR forged", 16, DIGEST, [[1]], lease=0.01)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while "forged" not in caplog.text and time.monotonic() < deadline:
        time.sleep(0.01)
    assert r"r\nERROR forged" in caplog.text


@pytest.mark.parametrize("failure", [OSError, SystemExit])
def test_logging_goes_on_after_a_handler_has_raised(start, caplog, capsys, monkeypatch, failure):
    def emit(record):
        if "first" in record.getMessage():
            raise failure("the disk is full")

    handler = logging.Handler()
    handler.emit = emit
    monkeypatch.setattr(logging.getLogger("kvferry"), "handlers", [handler])
    caplog.set_level(logging.WARNING, "kvferry")
    engine = start(cache_of(random(4, 2, 16, 4)))
    for request in "first", "second":
        engine.offer(request, 16, DIGEST, [[1]], lease=0.01)
        assert engine.wait(PATIENCE_SECONDS).cause == "expired"
    eventually(lambda: "second" in caplog.text)
    assert "the disk is full" in capsys.readouterr().err


def test_importing_loads_no_framework_and_no_driver():
    program = (
        "import sys, kvferry, kvferry.vllm; print(*sys.modules, open('/proc/self/maps').read())"
    )
    loaded = output_of(sys.executable, "-c", program)
    assert "kvferry._native" in loaded
    assert not re.search(r" (torch|vllm|numpy) |libcuda|libibverbs|libucp", loaded)


def test_a_process_can_exit_with_an_engine_running():
    program = (
        "import kvferry; from kvferry import Attention, Cache, Group; engine = kvferry.Engine();"
        "kv = memoryview(bytearray(64)).cast('B', (4, 1, 16, 1));"
        "engine.register(Cache('m', [Group([Attention('kv', kv)], 16)]));"
        "print(engine.offer('r', 16, bytes(32), [[1]]).tokens)"
    )
    assert output_of(sys.executable, "-c", program) == "16\n"


def test_the_command_is_installed_and_starts_its_own_children():
    command = Path(sys.executable).with_name("kvferry")
    assert kvferry.__version__ in output_of(command, "--version")
    bench = output_of(command, "bench", "--workload", "short", "--transport", "tcp", "--json")
    assert json.loads(bench)["verified"]
    assert subprocess.run([command, "nonsense"], capture_output=True).returncode == 2
