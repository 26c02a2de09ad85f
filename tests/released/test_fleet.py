"""The last release works through a forwarder, and beside a fleet that is rotating its secret."""

import contextlib
import json
import random
import socket
import subprocess
import threading

import pytest
from test_peers import BUILDS, REQUEST

PORTS, SHIFT = range(21000, 21005), 1000
OLD, NEW = "the secret that has to go", "the secret that replaces it"


@pytest.fixture
def bench(tmp_path):
    with contextlib.ExitStack() as stack:

        def bench(build, secrets, keys, *arguments):
            folder = tmp_path / build
            folder.mkdir()
            for name, secret in zip(["secret", "secret.also"], secrets, strict=False):
                (folder / name).write_text(secret)
            config = folder / "kvferry.json"
            config.write_text(json.dumps({"transports": ["tcp"], "secret_file": "secret", **keys}))
            command = [*BUILDS[build][0], "bench", *REQUEST, f"--config={config}", *arguments]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            return json.loads(process.stdout.readline())

        yield bench


def relay(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def in_background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


@pytest.fixture
def forwarder():
    """Yields the host behind it, its own, and the ports that it has passed connections on to."""
    inside, outside = (f"127.{random.randrange(1, 255)}.0.{last}" for last in (1, 2))
    reached = set()

    def serve(listener, port):
        with contextlib.suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection((inside, port))
                reached.add(port)
                for end in near, far:
                    stack.enter_context(end)
                in_background(relay, near, far)
                in_background(relay, far, near)

    with contextlib.ExitStack() as stack:
        for port in PORTS:
            listener = stack.enter_context(socket.create_server((outside, port + SHIFT)))
            stack.callback(listener.shutdown, socket.SHUT_RDWR)
            in_background(serve, listener, port)
        yield inside, outside, reached


def test_a_released_consumer_follows_a_forwarder_that_shifts_the_ports(forwarder, bench):
    inside, outside, reached = forwarder
    front = f"{outside}:{PORTS[0] + SHIFT}"
    listen = f"{inside}:{PORTS[0]}"
    keys = {"listen": listen, "ports": [PORTS[0], PORTS[-1]], "advertise": front}
    assert bench("new", [OLD], keys, f"--listen={listen}") == {"listening": front}
    assert bench("old", [OLD], {}, f"--connect={front}", "--rounds=1")["verified"]
    assert reached == set(PORTS)


@pytest.mark.parametrize(
    ("producer", "consumer"),
    [
        (("new", [OLD, NEW]), ("old", [OLD])),
        (("new", [NEW, OLD]), ("old", [NEW])),
        (("old", [OLD]), ("new", [NEW, OLD])),
        (("old", [NEW]), ("new", [OLD, NEW])),
    ],
)
def test_a_released_peer_with_one_secret_meets_an_engine_with_two(bench, producer, consumer):
    address = bench(*producer, {}, "--listen=127.0.0.1:0")["listening"]
    assert bench(*consumer, {}, f"--connect={address}", "--rounds=1")["verified"]
