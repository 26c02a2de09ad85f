"""The scriptable transport, under an engine and under a stack."""

import numpy as np
import pytest
from handoffs import DIGEST, PATIENCE_SECONDS, cache_of, eventually, outcome, pull, random
from stack_host import OFFER

import kvferry
from kvferry.testing import Gate, Mock, Script

SOURCE = random(4, 2, 16, 4)
PAGE_BYTES = SOURCE[0].nbytes
PROMPT = range(1, 41)


class Pair:
    def __init__(self, start, config=None):
        self.target = np.zeros_like(SOURCE)
        self.producer = start(cache_of(SOURCE), config)
        self.consumer = start(cache_of(self.target), config)

    def offer(self):
        return self.producer.offer("p", 16, DIGEST, [[1]])

    def start_pull(self):
        self.ticket = self.offer()
        claim = self.consumer.claim("d", self.ticket, DIGEST)
        return self.consumer.pull(claim, [kvferry.Wanted(range(16), [2])])

    def pull(self):
        return pull(self.consumer, self.offer(), [[2]])

    def landed_bytes(self):
        return np.count_nonzero(self.target) * self.target.itemsize


def test_only_engines_that_are_made_inside_the_block_have_the_mock(start):
    with Mock() as mock:
        inside = Pair(start)
    assert (inside.pull().transport, Pair(start).pull().transport) == ("mock", "shm")
    assert [(read.bytes, read.outcome) for read in mock.reads] == [(PAGE_BYTES, "done")]
    with pytest.raises(kvferry.ConfigError, match="mock"):
        start(None, {"transports": ["mock"]})


def test_a_held_read_shows_that_it_began_and_ends_when_it_is_let_go(start, mock):
    pair, gate = Pair(start), Gate()
    mock.next_read(Script().copy(100).wait(gate))
    assert not gate.wait_for_arrivals(timeout=0.01)
    pair.start_pull()
    assert gate.wait_for_arrivals(1, PATIENCE_SECONDS)
    (read,) = mock.reads
    assert (gate.arrivals, read.copied_bytes, read.outcome) == (1, 100, None)
    assert pair.landed_bytes() == 100
    gate.open()
    assert isinstance(outcome(pair.consumer), kvferry.Pulled)
    assert np.array_equal(pair.target[2], SOURCE[1])


def test_a_failed_read_fails_its_pull_with_its_cause(start, mock):
    pair = Pair(start)
    mock.next_read(Script().copy(8).fail("the cable was pulled"))
    error = pair.pull().error
    assert isinstance(error, kvferry.TransportError)
    assert "the cable was pulled" in str(error)
    assert [read.outcome for read in mock.reads] == ["failed"]


def test_a_stalled_read_fails_and_a_slow_one_does_not(start, mock):
    mock.next_read(Script().sleep(PATIENCE_SECONDS))
    assert isinstance(Pair(start, {"stall_timeout": "50ms"}).pull().error, kvferry.TransportError)
    mock.every_read(Script().backwards().throttled(PAGE_BYTES // 4, 0.01))
    slow = Pair(start)
    assert slow.pull().elapsed >= 0.04
    assert np.array_equal(slow.target[2], SOURCE[1])
    assert [read.outcome for read in mock.reads] == ["cancelled", "done"]


def test_a_config_that_lists_transports_falls_back_from_the_mock(start, mock):
    mock.every_read(Script().fail())
    assert Pair(start, {"transports": ["mock", "tcp"]}).pull().transport == "tcp"
    assert len(mock.reads) == 1


def test_nested_mocks_are_tried_from_the_outermost_on(start):
    with Mock("fast") as fast, Mock("Slow") as slow:
        pair = Pair(start)
    fast.every_read(Script().fail())
    assert pair.pull().transport == slow.name == "slow"


@pytest.mark.parametrize("serves_under_grant", [False, True])
def test_a_read_that_outlasts_its_offer_is_no_success(start, serves_under_grant):
    with Mock(serves_under_grant=serves_under_grant) as mock:
        pair, gate = Pair(start), Gate()
    mock.next_read(Script().wait(gate).ignoring_cancel())
    pair.start_pull()
    assert gate.wait_for_arrivals(1, PATIENCE_SECONDS)
    pair.producer.withdraw(pair.ticket)
    assert outcome(pair.producer).cause == "withdrawn"
    gate.open()
    assert isinstance(outcome(pair.consumer).error, kvferry.WithdrawnError)
    assert pair.landed_bytes() == (0 if serves_under_grant else PAGE_BYTES)


def test_connects_can_be_held_and_are_counted(start, mock):
    pair, gate = Pair(start), Gate()
    mock.hold_connects(gate)
    pair.start_pull()
    assert gate.wait_for_arrivals(1, PATIENCE_SECONDS)
    assert (mock.connects, mock.reads) == (0, [])
    gate.open()
    assert isinstance(outcome(pair.consumer), kvferry.Pulled)
    assert (mock.connects, mock.open_connections, mock.open_services) == (1, 1, 1)
    pair.consumer.shutdown()
    eventually(lambda: mock.open_connections == mock.open_services == 0)


@pytest.mark.parametrize("stage", ["start", "register", "serve", "connect"])
def test_each_stage_before_a_read_can_fail_until_it_is_mended(start, mock, stage):
    getattr(mock, f"fail_{stage}")("no carrier")
    with pytest.raises(kvferry.Error, match="no carrier"):
        raise Pair(start).pull().error
    getattr(mock, f"fail_{stage}")(None)
    assert isinstance(Pair(start).pull(), kvferry.Pulled)


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        (lambda script: script.copy(-1), "bytes is -1"),
        (lambda script: script.sleep(float("nan")), "sleep is NaN"),
        (lambda script: script.throttled(0, 1), "piece_bytes is 0"),
    ],
)
def test_a_wrong_step_is_named(step, complaint):
    with pytest.raises(kvferry.InvalidRequestError, match=complaint):
        step(Script())


def test_a_load_that_fails_on_one_rank_of_a_stack_ends_after_the_other_and_is_recomputed(
    host, mock
):
    prefill, decode, gate = host(), host(ranks=2), Gate()
    mock.next_read(Script().wait(gate).ignoring_cancel())
    mock.next_read(Script().fail("the cable was pulled"))
    request = decode.arrive("d", PROMPT, prefill.serve("p", PROMPT, OFFER).params)
    decode.start_load(request)
    decode.until(lambda: [read.outcome for read in mock.reads] == [None, "failed"])
    decode.step()
    assert not decode.has_completed(request)

    gate.open()
    completion = decode.completion(request)
    assert completion.outcome == "load_failed"
    assert "the cable was pulled" in str(completion.error)
    assert decode.count("failed_loads_total", reason="transport") == 1
    assert decode.start_load(request) == []
