"""Offers, claims and pulls over numpy arrays."""

import pickle
import socket

import numpy as np
import pytest
from handoffs import DIGEST, cache_of, hand_over, outcome, pull, random

import kvferry
from kvferry import Attention, Cache, Group, State, Wanted


@pytest.fixture
def pair(start):
    return start(cache_of(random(8, 2, 16, 4))), start(cache_of(random(8, 2, 16, 4)))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_pull_writes_the_callers_array_and_only_the_tokens_wanted(start, transport):
    source, target = random(8, 2, 16, 4), np.zeros((8, 2, 16, 4), np.float32)
    config = {"transports": [transport]}
    producer, consumer = start(cache_of(source), config), start(cache_of(target), config)
    pulled = hand_over(producer, consumer, 20, [[5, 2]], [[1, 7]])

    expected = np.zeros_like(target)
    expected[1], expected[7, :, :4] = source[5], source[2, :, :4]
    assert np.array_equal(target, expected)
    assert (pulled.request, pulled.bytes, pulled.transport) == ("decode", 20 * 32, transport)
    assert consumer.counter("kvferry_pulled_bytes_total", transport=transport) == 20 * 32
    assert consumer.counter("kvferry_pulled_bytes_total", transport="other") == 0


def test_a_claim_needs_the_offers_fingerprint_and_facets(pair):
    producer, consumer = pair
    producer.set_fingerprint({"weights": "a"})

    def verdict(weights, adapter):
        consumer.set_fingerprint({"weights": weights})
        ticket = producer.offer("prefill", 16, DIGEST, [[1]], facets={"adapter": "x"})
        claim = consumer.claim("decode", ticket, DIGEST, facets={"adapter": adapter})
        assert pickle.loads(pickle.dumps(claim)) == claim
        return consumer.wait(60)

    assert isinstance(verdict("a", "x"), kvferry.Claimed)
    assert "`weights` is b here, but a there" in str(verdict("b", "x").error)
    assert "`adapter` is y here, but x there" in str(verdict("a", "y").error)
    assert producer.status()["fingerprint"] == {"weights": "a"}


def test_a_draining_engine_refuses_offers_and_can_recall_its_holds(pair):
    producer, _ = pair
    ticket = producer.offer("first", 16, DIGEST, [[1]])
    producer.set_draining(True)
    with pytest.raises(kvferry.Error, match="draining"):
        producer.offer("second", 16, DIGEST, [[2]])
    producer.recall(ticket)
    assert outcome(producer).cause == "withdrawn"


def test_views_of_one_allocation_map_to_other_orders_and_kernel_blocks(start):
    pool = random(6, 3, 16, 2, 4)  # Blocks, layers, tokens, heads, content.
    sources = [pool[:, layer].swapaxes(1, 2) for layer in range(3)]
    targets = [np.zeros((8, 2, 8, 4), np.float32) for _ in range(3)]

    def cache(arrays, tokens_per_block):
        layers = [Attention(str(index), array) for index, array in enumerate(arrays)]
        return Cache("m", [Group(layers, tokens_per_block)])

    assert cache(targets, 32).blocks == [2]
    hand_over(start(cache(sources, 16)), start(cache(targets, 32)), 32, [[4, 1]], [[1]])
    for source, target in zip(sources, targets, strict=True):
        assert np.array_equal(np.hstack(target[4:]), np.hstack(source[[4, 1]]))
        assert not target[:4].any()


def test_a_scheduler_and_two_ranks_split_heads_and_states(start):
    def cache(kv, conv, **shard):
        groups = [
            Group([Attention("kv", kv)], 16),
            Group([State("conv", conv)], 64, recurrent=True),
        ]
        return Cache("m", groups, **shard)

    kv, conv = random(4, 2, 16, 4), random(4, 6, 3)
    producer = start(cache(kv, conv))
    with socket.create_server(("127.0.0.1", 0)) as free:
        config = {"listen": f"127.0.0.1:{free.getsockname()[1]}"}
    scheduler = start(None, config, role="scheduler", ranks=2)
    ticket = kvferry.Ticket(str(producer.offer("prefill", 16, DIGEST, [[2], [3]])))
    carried = pickle.dumps(scheduler.claim("decode", ticket, DIGEST))

    for rank in range(2):
        my_kv = np.zeros((4, 1, 16, 4), np.float32)
        my_conv = np.zeros((4, 3, 3), np.float32).swapaxes(1, 2)  # Stored row by row.
        mine = cache(my_kv, my_conv, tp_rank=rank, tp_size=2)
        engine = start(mine, config, role="rank", rank=rank, ranks=2)
        engine.pull(pickle.loads(carried), [Wanted(range(16), [1]), Wanted(range(16), [0])])
        assert isinstance(outcome(engine), kvferry.Pulled)
        assert np.array_equal(my_kv[1, 0], kv[2, rank])
        assert np.array_equal(my_conv[0], conv[3, 3 * rank : 3 * rank + 3])
    assert outcome(producer) == kvferry.Released(request="prefill", hold=ticket.hold, cause="read")


def test_tickets_and_claims_equal_their_copies_and_can_key_a_dict(pair):
    producer, consumer = pair
    ticket = producer.offer("prefill", 16, DIGEST, [[1]])
    claim = consumer.claim("decode", ticket, ticket.digest)
    for original in ticket, claim:
        assert {original: 1}[pickle.loads(pickle.dumps(original))] == 1
    assert ticket != producer.offer("prefill", 16, DIGEST, [[1]])


def test_an_inspection_has_plain_values(pair):
    producer, consumer = pair
    producer.offer("prefill", 16, DIGEST, [[1]])
    (rank,) = consumer.inspect(producer.address)["ranks"]
    assert rank["transport"] in ("shm", "tcp")
    assert (rank["error"], rank["layout"]["groups"][0]["kind"]) == (None, "full")
    assert isinstance(rank["status"]["holds"][0]["age"], float)


def test_a_ticket_is_read_once(pair):
    producer, consumer = pair
    ticket = producer.offer("prefill", 16, DIGEST, [[1]])
    assert isinstance(pull(consumer, ticket, [[1]]), kvferry.Pulled)
    assert outcome(producer).cause == "read"
    error = pull(consumer, ticket, [[1]]).error
    assert isinstance(error, kvferry.SpentTicketError)
    assert (error.kind, error.remedy) == ("spent_ticket", "recompute")


def test_a_hold_ends_without_a_pull(pair):
    producer, consumer = pair

    def offer(**options):
        return producer.offer("prefill", 16, DIGEST, [[1]], **options)

    producer.withdraw(offer())
    assert outcome(producer).cause == "withdrawn"
    consumer.release(consumer.claim("decode", offer(), DIGEST))
    assert outcome(producer).cause == "given_up"
    offer(lease=0.01)
    assert outcome(producer).cause == "expired"
    offer(family=DIGEST)
    consumer.give_up(offer(family=DIGEST))
    assert {outcome(producer).cause for _ in range(2)} == {"given_up", "sibling"}
    assert producer.status()["hold_count"] == 0


def test_a_cancelled_pull_ends_with_its_id(start):
    consumer = start(cache_of(random(8, 2, 16, 4)))
    with socket.create_server(("127.0.0.1", 0)) as free:
        config = {"listen": f"127.0.0.1:{free.getsockname()[1]}"}
    without_its_rank = start(None, config, role="scheduler", ranks=1)
    claim = consumer.claim("decode", without_its_rank.offer("prefill", 16, DIGEST, [[1]]), DIGEST)
    started = consumer.pull(claim, [kvferry.Wanted(range(16), [1])])
    consumer.cancel(started)
    failed = outcome(consumer)
    assert (failed.pull, type(failed.error)) == (started, kvferry.CancelledError)


def test_peers_must_share_the_secret(start):
    producer = start(cache_of(random(8, 2, 16, 4)), secret=b"one secret of enough bytes")
    stranger = start(secret=b"another secret of enough bytes")
    with pytest.raises(kvferry.ForeignTicketError):
        stranger.claim("decode", producer.offer("prefill", 16, DIGEST, [[1]]), DIGEST)
    with pytest.raises(kvferry.UntrustedError):
        stranger.inspect(producer.address)


def test_another_type_is_refused_with_both_named(start):
    producer = start(cache_of(random(8, 2, 16, 4)))
    consumer = start(cache_of(np.zeros((8, 2, 16, 4), np.int32)))
    error = pull(consumer, producer.offer("prefill", 16, DIGEST, [[1]]), [[1]]).error
    assert isinstance(error, kvferry.IncompatibleError)
    assert "float32" in str(error)
    assert "int32" in str(error)


def test_an_instance_can_be_inspected(pair):
    producer, consumer = pair
    producer.offer("prefill", 16, DIGEST, [[1]])
    (rank,) = consumer.inspect(producer.address)["ranks"]
    assert rank["layout"]["model"] == "m"
    assert [hold["request"] for hold in rank["status"]["holds"]] == ["prefill"]
    assert {"shm", "tcp"} <= {each["name"] for each in consumer.transports() if each["usable"]}
