"""Offers that grow, claims by key, and attachments."""

import pickle
import re
import time
from pathlib import Path

import numpy as np
import pytest
from handoffs import DIGEST, cache_of, eventually, outcome, random

import kvferry
from kvferry import Attention, Cache, Group, Wanted
from kvferry.lockstep import Consumer, Producer, Receiving, Sending, Stage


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


def test_ranks_in_lockstep_meet_in_a_room_and_each_give_their_own_blocks():
    addresses, digest = [], kvferry.digest(b"prompt")

    def broadcast(own):
        addresses.append(own)
        return addresses[0]

    def reach(stage, *handoffs):
        deadline = time.monotonic() + 60
        while (stages := {each.poll() for each in handoffs}) != {stage}:
            assert time.monotonic() < deadline and Stage.FAILED not in stages, stages

    def register(rank, array, **shard):
        group = kvferry.Group([kvferry.Attention("layer", array)], 16)
        rank.engine.register(kvferry.Cache("model", [group], **shard))

    computed, loaded = np.random.rand(2, 4, 1, 16, 8), np.zeros((4, 2, 16, 8))
    with kvferry.Engine() as directory:
        producers = [Producer({}, rank, 2, directory.address, broadcast) for rank in range(2)]
        for index, producer in enumerate(producers):
            register(producer, computed[index], tp_rank=index, tp_size=2)
        register(consumer := Consumer({}, 1), loaded)
        where = ("localhost", int(directory.address.rpartition(":")[2]))
        receiving = Receiving(consumer, "decode's id", where, "room", digest)
        sendings = [Sending(each, "prefill's id", "room", 16, digest) for each in producers]
        reach(Stage.READY, receiving)
        assert {each.poll() for each in sendings} == {Stage.MEETING}
        receiving.pull([kvferry.Wanted(range(16), [2])])
        reach(Stage.READY, *sendings)
        for sending, block in zip(sendings, [3, 1], strict=True):
            sending.complete([[block]], lambda: b"token")
        reach(Stage.DONE, receiving, *sendings)
    assert receiving.attachment == b"token"
    assert np.array_equal(loaded[2], np.concatenate([computed[0, 3], computed[1, 1]]))
