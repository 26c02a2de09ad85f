"""Offers that grow, claims by key, and attachments."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from handoffs import DIGEST, cache_of, eventually, outcome, random

import kvferry
from kvferry import Attention, Cache, Group, Wanted


def test_a_claim_by_key_comes_first_and_is_read_by_chunks_and_layers(start):
    def instance(arrays):
        scheduler = start(role="scheduler")
        layers = [Attention(name, array) for name, array in zip("ab", arrays, strict=True)]
        cache = Cache("m", [Group(layers, 16)])
        return scheduler, start(cache, {"scheduler": scheduler.address}, role="rank")

    kv = random(2, 4, 2, 16, 4)
    source, target = np.full_like(kv, np.nan), np.zeros_like(kv)
    (prefill, prefill_rank), (decode, decode_rank) = instance(source), instance(target)
    claim_id = decode.claim_by_key("decode", prefill.address, "room", DIGEST)
    ticket = prefill.offer("prefill", 48, DIGEST, None, key="room")
    found = outcome(decode)
    assert (found.request, found.claim.id, found.claim.ticket) == ("decode", claim_id, ticket)
    decode_rank.pull(pickle.loads(pickle.dumps(found.claim)), [Wanted(range(48), [0, 1, 2])])

    source[:, 0] = kv[:, 0]
    prefill_rank.advance(ticket, 16, [[0]])
    source[0, 1] = kv[0, 1]
    prefill_rank.advance(ticket, 32, [[0, 1]], layers=["a"])
    eventually(lambda: np.array_equal(target, np.nan_to_num(source)))
    source[1, 1] = kv[1, 1]
    prefill_rank.advance(ticket, 32, layers=["b"])
    eventually(lambda: np.array_equal(target, np.nan_to_num(source)))
    assert decode_rank.poll() is None

    source[:] = kv
    prefill.complete(ticket, [[0, 1, 2]], attachment=b"first token")
    assert outcome(decode_rank).attachment == b"first token"
    assert np.array_equal(target[:, :3], kv[:, :3])
    assert outcome(prefill).cause == "read"


def test_a_ticket_leads_to_another_offer_whose_attachment_comes_with_no_tokens(start):
    producer, consumer = (start(cache_of(random(4, 2, 16, 4))) for _ in range(2))
    first = producer.offer("first", 16, DIGEST, [[0]])
    producer.add_key(producer.offer("second", 16, DIGEST, [[1]], attachment=b"\0"), "second")
    consumer.claim_by_key("decode", first, "second", DIGEST)
    consumer.pull(outcome(consumer).claim, [Wanted(range(0), [])], wait_for_attachment=True)
    assert outcome(consumer).attachment == b"\0"
    assert outcome(producer).request == "second"


def test_an_offer_that_nobody_wants_any_more_is_released_when_it_is_made(start):
    producer, consumer = start(cache_of(random(4, 2, 16, 4))), start()
    consumer.abandon(consumer.claim_by_key("decode", producer.address, "left", DIGEST))
    consumer.give_up_by_key(producer.address, "cached")
    for key in ["left", "cached"]:
        producer.offer(key, 16, DIGEST, None, key=key)
        assert outcome(producer).cause == "given_up"


def test_a_producer_or_an_id_that_is_none_is_refused_by_name(start):
    engine = start(config={"allowed_producers": ["192.0.2.0/24"]})
    with pytest.raises(kvferry.InvalidRequestError, match="`IP:PORT`"):
        engine.claim_by_key("decode", "prefill:5600", "room", DIGEST)
    with pytest.raises(kvferry.UntrustedError, match="`allowed_producers`"):
        engine.claim_by_key("decode", engine.address, "room", DIGEST)
    with pytest.raises(kvferry.InvalidRequestError, match="not a claim's id"):
        engine.abandon("decode")
    with pytest.raises(kvferry.ConfigError, match=r"allowed_producers.*no IP address"):
        start(config={"allowed_producers": ["prefill"]})


def test_the_example_in_the_manual_runs():
    manual = (Path(__file__).parents[2] / "docs" / "streaming.md").read_text()
    example = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], example)
    assert example["event"].bytes == example["loaded"][:, :3].nbytes
