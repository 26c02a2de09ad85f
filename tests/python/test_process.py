"""The engine as a guest in its host's process. Each case runs in a process of its own."""

import subprocess
import sys
import textwrap

PRELUDE = """
import logging, os, resource, signal, socket, struct, sys, time, warnings
import numpy as np
import kvferry

DIGEST = kvferry.digest(b"prompt")
warnings.simplefilter("ignore", DeprecationWarning)
logged = []
handler = logging.Handler()
handler.emit = lambda record: logged.append(record.getMessage())
logging.getLogger("kvferry").addHandler(handler)

def start(blocks=8, tokens=16, config={}, **options):
    engine = kvferry.Engine({"transports": ["tcp"], **config}, **options)
    layer = kvferry.Attention("layer", np.ones((blocks, 1, tokens, 4), np.uint8))
    group = kvferry.Group([layer], tokens_per_block=tokens)
    engine.register(kvferry.Cache("m", [group], tp_rank=0, tp_size=1))
    return engine

def ending(engine):
    while isinstance(event := engine.wait(60), kvferry.Claimed | kvferry.ClaimFailed):
        pass
    return event

def hand_over(producer, consumer):
    claim = consumer.claim("decode", producer.offer("prefill", 16, DIGEST, [[1]]), DIGEST)
    consumer.pull(claim, [kvferry.Wanted(range(16), [1])])
    return ending(consumer)

def connect(engine):
    host, port = engine.address.rsplit(":", 1)
    return socket.create_connection((host, int(port)))

def limit_descriptors(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))

def leave_descriptors(spare):
    taken = []
    try:
        while True:
            taken.append(os.dup(1))
    except OSError:
        for descriptor in taken[:spare]:
            os.close(descriptor)
        return taken[spare:]
"""


def run(program, *arguments):
    words = [sys.executable, "-c", PRELUDE + textwrap.dedent(program), *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_a_forked_child_gets_an_error_from_every_call_and_exits_quietly():
    run("""
        producer, consumer = start(), start()
        ticket = producer.offer("before", 16, DIGEST, [[2]])
        assert isinstance(hand_over(producer, consumer), kvferry.Pulled)
        if os.fork() == 0:
            signal.alarm(60)
            for call in (
                lambda: producer.offer("child", 16, DIGEST, [[1]]),
                lambda: consumer.claim("child", ticket, DIGEST),
                lambda: consumer.give_up(ticket),
                lambda: consumer.inspect(producer.address),
                producer.status,
                producer.deregister,
            ):
                try:
                    call()
                    sys.exit("a call succeeded")
                except kvferry.EngineStoppedError as error:
                    assert "fork" in str(error)
            producer.withdraw(ticket)
            assert producer.wait() is None and producer.has_stopped()
            consumer.shutdown()
            with start() as one, start() as other:
                assert isinstance(hand_over(one, other), kvferry.Pulled)
            sys.exit()
        assert os.wait()[1] == 0
        assert isinstance(hand_over(producer, consumer), kvferry.Pulled)
    """)


def test_a_forked_child_keeps_none_of_the_parents_ports_or_links():
    run("""
        producer, consumer = start(), start()
        assert isinstance(hand_over(producer, consumer), kvferry.Pulled)
        address, (reading, writing) = producer.address, os.pipe()
        limit_descriptors(128)
        taken = leave_descriptors(0)
        if (child := os.fork()) == 0:
            os.write(writing, b".")
            signal.alarm(100)
            signal.pause()
        try:
            os.read(reading, 1)
            for descriptor in taken:
                os.close(descriptor)
            producer.shutdown()
            start(config={"listen": address})
        finally:
            os.kill(child, signal.SIGKILL)
    """)


def test_a_forked_child_has_none_of_the_parents_tcp_sockets():
    run("""
        def tcp_sockets():
            inodes = {f"socket:[{line.split()[9]}]" for line in open("/proc/net/tcp")}
            paths = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
            return sum(os.path.lexists(path) and os.readlink(path) in inodes for path in paths)

        before, producer, consumer = tcp_sockets(), start(), start()
        assert isinstance(hand_over(producer, consumer), kvferry.Pulled)
        assert tcp_sockets() > before + 5
        if os.fork() == 0:
            os._exit(tcp_sockets() - before)
        assert os.wait()[1] == 0
    """)


def test_with_few_descriptors_an_engine_starts_or_names_the_limit():
    program = """
        limit_descriptors(64)
        leave_descriptors(int(sys.argv[1]))
        try:
            kvferry.Engine({"transports": ["tcp"]}).shutdown()
            print("starts")
        except kvferry.Error as error:
            print(error)
    """
    outcomes = [run(program, spare) for spare in range(12)]
    assert outcomes[0] != "starts" == outcomes[-1]
    assert all(outcome == "starts" or "ulimit -n" in outcome for outcome in outcomes), outcomes


def test_a_consumer_without_descriptors_names_the_limit_and_recovers():
    run("""
        producer, consumer = start(), start()
        limit_descriptors(128)
        taken = leave_descriptors(0)
        event = hand_over(producer, consumer)
        assert "ulimit -n" in str(event.error) and "firewall" not in str(event.error), event
        for descriptor in taken:
            os.close(descriptor)
        assert isinstance(hand_over(producer, consumer), kvferry.Pulled)
    """)


def test_silent_strangers_keep_no_peer_out_and_take_few_descriptors():
    run("""
        limit_descriptors(1024)
        producer, consumer = start(config={"limits": {"peers": 4}}), start()
        before = len(os.listdir("/proc/self/fd"))
        silent = [connect(producer) for _ in range(300)]
        assert isinstance(hand_over(producer, consumer), kvferry.Pulled)
        assert len(os.listdir("/proc/self/fd")) - before < len(silent) + 64 + 64
    """)


def test_health_probes_log_nothing_and_a_scanner_one_warning():
    run("""
        engine = start()
        for linger in [(0, 0), (1, 0)] * 10:
            with connect(engine) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", *linger))
        for _ in range(10):
            with connect(engine) as scanner:
                scanner.sendall(b"GET / H")
                while scanner.recv(100):
                    pass
        engine.offer("last", 16, DIGEST, [[1]], lease=0.01)
        while not any("last" in line for line in logged):
            time.sleep(0.01)
        assert len(logged) == 2 and "not a kvferry engine" in logged[0], logged
        assert engine.counter("kvferry_refused_links_total", reason="incompatible") == 10
    """)
