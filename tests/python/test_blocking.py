"""`pull_and_wait`, beside the engine's other events, other threads and signals."""

import asyncio
import select
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from handoffs import DIGEST, PATIENCE_SECONDS, cache_of, eventually, random

import kvferry
from kvferry.testing import Gate, Script

SOURCE = random(8, 2, 16, 4)


class Pair:
    def __init__(self, start, config=None):
        self.target = np.zeros_like(SOURCE)
        self.producer = start(cache_of(SOURCE))
        self.consumer = start(cache_of(self.target), config)

    def pull(self, block=1, ticket=None, **options):
        ticket = ticket or self.producer.offer("p", 16, DIGEST, [[block]], attachment=b"token")
        claim = self.consumer.claim("d", ticket, DIGEST)
        return self.consumer.pull_and_wait(claim, [kvferry.Wanted(range(16), [block])], **options)

    def cause_an_event(self, request):
        self.consumer.withdraw(self.consumer.offer(request, 16, DIGEST, [[7]]))


def is_readable(engine, timeout=0):
    return bool(select.select([engine], [], [], timeout)[0])


def once_it_is_held(gate, action):
    def act():
        assert gate.wait_for_arrivals(1, PATIENCE_SECONDS)
        action()

    threading.Thread(target=act).start()


def test_a_host_that_only_blocks_need_take_no_events(start):
    pair = Pair(start, {"limits": {"pulls": 2}})
    for _ in range(50):
        pulled = pair.pull()
    assert (pulled.request, pulled.bytes, pulled.attachment) == ("d", SOURCE[1].nbytes, b"token")
    assert np.array_equal(pair.target[1], SOURCE[1])

    spent = pair.producer.offer("p", 16, DIGEST, [[1]])
    pair.pull(ticket=spent)
    eventually(lambda: pair.producer.status()["hold_count"] == 0)
    for _ in range(50):
        with pytest.raises(kvferry.SpentTicketError):
            pair.pull(ticket=spent)
    assert pair.consumer.poll() is None


def test_a_failed_read_is_raised(start, mock):
    mock.next_read(Script().fail("the cable was pulled"))
    with pytest.raises(kvferry.TransportError, match="the cable was pulled"):
        Pair(start).pull()


def test_other_events_stay_in_order_and_keep_the_descriptor_readable(start, mock):
    pair, gate = Pair(start), Gate()
    assert not is_readable(pair.consumer)
    mock.next_read(Script().wait(gate))
    pair.cause_an_event("before")

    def meanwhile():
        pair.cause_an_event("during")
        eventually(lambda: pair.consumer.status()["hold_count"] == 0)
        gate.open()

    once_it_is_held(gate, meanwhile)
    pair.pull()
    for request in "before", "during":
        assert is_readable(pair.consumer)
        assert pair.consumer.poll().request == request
    assert not is_readable(pair.consumer)
    pair.cause_an_event("after")
    assert is_readable(pair.consumer, PATIENCE_SECONDS)


@pytest.mark.parametrize(
    "take",
    [
        lambda engine: engine.wait(PATIENCE_SECONDS),
        lambda engine: asyncio.run(asyncio.wait_for(engine.next_event(), PATIENCE_SECONDS)),
    ],
    ids=["wait", "next_event"],
)
def test_threads_that_block_and_one_that_takes_events_each_get_their_own(start, take):
    pair = Pair(start)

    def pull_often(block):
        for turn in range(50):
            pair.cause_an_event(f"{block}.{turn}")
            pair.pull(block, timeout=PATIENCE_SECONDS)

    def take_releases():
        # A claim that is answered before its pull has begun is still the host's to take.
        events = iter(lambda: take(pair.consumer), None)
        events = (it for it in events if not isinstance(it, kvferry.Claimed))
        return {next(events).request for _ in range(150)}

    with ThreadPoolExecutor(4) as pool:
        taken = pool.submit(take_releases)
        list(pool.map(pull_often, range(3)))
    assert taken.result() == {f"{block}.{turn}" for block in range(3) for turn in range(50)}
    assert np.array_equal(pair.target[:3], SOURCE[:3])


def test_events_that_nobody_takes_do_not_pile_up_without_end(start):
    pair = Pair(start, {"limits": {"holds": 2, "pulls": 2}})
    with pytest.raises(kvferry.OverloadedError, match="6 events were not taken"):
        for _ in range(20):
            pair.cause_an_event("ignored")
            eventually(lambda: pair.consumer.status()["hold_count"] == 0)
            pair.pull()


def test_a_timeout_cancels_the_pull_and_frees_the_producers_blocks(start, mock):
    pair = Pair(start)
    mock.next_read(Script().wait(Gate()))
    with pytest.raises(kvferry.TimedOutError, match="within 50ms") as raised:
        pair.pull(timeout=0.05)
    assert isinstance(raised.value, TimeoutError)
    assert (raised.value.kind, raised.value.remedy) == ("cancelled", "recompute")
    assert isinstance(pair.producer.wait(PATIENCE_SECONDS), kvferry.Released)
    assert pair.consumer.poll() is None


def test_ctrl_c_is_raised_only_once_nothing_writes_the_blocks(start, mock):
    pair, gate, handled = Pair(start), Gate(), threading.Event()
    mock.next_read(Script().wait(gate).ignoring_cancel())

    def interrupt(*_):
        handled.set()
        raise KeyboardInterrupt

    def press_and_let_the_read_go():
        signal.raise_signal(signal.SIGINT)
        handled.wait(PATIENCE_SECONDS)
        time.sleep(0.1)
        gate.open()

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        once_it_is_held(gate, press_and_let_the_read_go)
        with pytest.raises(KeyboardInterrupt):
            pair.pull()
    finally:
        signal.signal(signal.SIGINT, before)
    assert [read.outcome for read in mock.reads] == ["done"]
    assert pair.consumer.poll() is None
    pair.pull()


def test_a_read_that_never_stops_is_told_apart_from_one_that_has(start, mock):
    pair, gate = Pair(start, {"fence_timeout": "100ms"}), Gate()
    mock.next_read(Script().wait(gate).ignoring_cancel())
    once_it_is_held(gate, pair.producer.deregister)
    try:
        with pytest.raises(kvferry.EngineStoppedError, match="do not reuse its blocks"):
            pair.pull()
    finally:
        gate.open()
    assert isinstance(pair.consumer.poll(), kvferry.EngineFailed)


def test_shutting_down_ends_the_wait(start, mock):
    pair, gate = Pair(start), Gate()
    mock.next_read(Script().wait(gate))
    once_it_is_held(gate, pair.consumer.shutdown)
    with pytest.raises(kvferry.EngineStoppedError) as raised:
        pair.pull()
    assert "do not reuse" not in str(raised.value)


def test_a_wrong_timeout_starts_no_pull(start, mock):
    with pytest.raises(kvferry.InvalidRequestError, match="timeout is -1"):
        Pair(start).pull(timeout=-1)
    assert mock.reads == []
