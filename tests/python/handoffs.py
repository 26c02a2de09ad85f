"""What the tests have in common."""

import time

import numpy as np

import kvferry

DIGEST = kvferry.digest(b"a prompt")
PATIENCE_SECONDS = 60


def random(*shape):
    return np.random.default_rng(sum(shape)).random(shape, np.float32)


def cache_of(array, **options):
    return kvferry.Cache("m", [kvferry.Group([kvferry.Attention("kv", array)], 16)], **options)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def outcome(engine):
    """The next event, other than the answer to a claim."""
    while True:
        event = engine.wait(PATIENCE_SECONDS)
        assert event is not None
        if not isinstance(event, kvferry.Claimed | kvferry.ClaimFailed):
            return event


def pull(consumer, ticket, tables):
    claim = consumer.claim("decode", ticket, DIGEST)
    consumer.pull(claim, [kvferry.Wanted(range(ticket.tokens), table) for table in tables])
    return outcome(consumer)


def hand_over(producer, consumer, tokens, offered, wanted):
    pulled = pull(consumer, producer.offer("prefill", tokens, DIGEST, offered), wanted)
    assert isinstance(pulled, kvferry.Pulled), pulled
    assert outcome(producer).cause == "read"
    return pulled
