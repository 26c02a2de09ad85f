"""Caches that leave out `tp_rank` or `tp_size`."""

import logging

import numpy as np
import pytest
from handoffs import DIGEST, cache_of, eventually, outcome, random

import kvferry
from kvferry import Attention, Cache, Group


@pytest.fixture
def warnings(start, caplog):
    """Gives what has been logged about either argument."""
    caplog.set_level(logging.WARNING, "kvferry")

    def warnings():
        # Records arrive in order, so all the earlier ones are there with this one.
        start(cache_of(random(4, 2, 16, 4))).offer("the end", 16, DIGEST, [[1]], lease=0.01)
        eventually(lambda: "the end" in caplog.text)
        return [message for message in caplog.messages if "tp_" in message]

    return warnings


def pulled_by(start, source, rank, ranks, make_cache, heads):
    producer, scheduler = start(cache_of(source)), start(role="scheduler", ranks=ranks)
    target = np.zeros((4, heads, 16, 4), np.float32)
    engine = start(make_cache(target), role="rank", rank=rank, ranks=ranks)
    claim = scheduler.claim("decode", producer.offer("prefill", 16, DIGEST, [[1]]), DIGEST)
    engine.pull(claim, [kvferry.Wanted(range(16), [1])])
    assert isinstance(outcome(engine), kvferry.Pulled)
    return target[1]


@pytest.mark.parametrize(("rank", "ranks"), [(1, 2), (3, 4)])
def test_a_later_rank_that_omits_tp_rank_is_refused_until_it_gives_it(start, rank, ranks):
    engine, kv = start(role="rank", rank=rank, ranks=ranks), random(4, 1, 16, 4)
    with pytest.raises(kvferry.ConfigError, match="pass `tp_rank`"):
        engine.register(cache_of(kv, tp_size=2))
    engine.register(cache_of(kv, tp_rank=1, tp_size=2))


def test_the_first_rank_and_ranks_with_every_head_need_no_tp_rank(start, warnings):
    def replica(kv):
        return Cache("m", [Group([Attention("kv", kv, replicas=2)], 16)], tp_size=2)

    source = random(4, 2, 16, 4)
    first = pulled_by(start, source, 0, 2, lambda kv: cache_of(kv, tp_size=2), heads=1)
    assert np.array_equal(first, source[1, :1])
    assert np.array_equal(pulled_by(start, source, 1, 2, replica, heads=2), source[1])
    assert warnings() == []


def test_a_lone_engine_whose_shard_has_no_tp_rank_is_warned(start, warnings):
    start(cache_of(random(4, 1, 16, 4), tp_size=2))
    (warning,) = warnings()
    assert "no `tp_rank`" in warning


@pytest.mark.parametrize(("stated", "count"), [({}, 1), ({"tp_size": 1}, 0)])
def test_a_replica_works_and_is_warned_unless_it_states_tp_size(start, warnings, stated, count):
    source = random(4, 2, 16, 4)
    found = pulled_by(start, source, 1, 2, lambda kv: cache_of(kv, **stated), heads=2)
    assert np.array_equal(found, source[1])
    assert ["no `tp_size`" in warning for warning in warnings()] == [True] * count
