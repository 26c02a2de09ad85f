"""Caches whose ranks each hold a slice of the tokens."""

import numpy as np
import pytest
from handoffs import DIGEST, cache_of, outcome, random

import kvferry
from kvferry import Attention, Cache, Group, Slice, State


def sliced(array, own, **options):
    return Cache("m", [Group([Attention("kv", array, **options)], 16 * own.ranks, slice=own)])


def pull_into(start, producer, cache, tokens):
    consumer = start(cache)
    claim = consumer.claim("decode", producer.offer("p", tokens, DIGEST, [[0, 1, 2, 3]]), DIGEST)
    consumer.pull(claim, [kvferry.Wanted(range(tokens), [0, 1])])
    return outcome(consumer)


def positions_of(own, tokens):
    return [p for p in range(tokens) if p // own.interleave % own.ranks == own.rank]


@pytest.mark.parametrize(
    "own", [Slice(0, 2), Slice(2, 3), Slice(1, 2, 4), Slice(1, 2, 16)], ids=str
)
def test_a_rank_gets_its_own_tokens_in_order_and_nothing_more(start, own):
    source, target = random(4, 1, 16, 4), np.zeros((2, 1, 16, 4), np.float32)
    pulled = pull_into(start, start(cache_of(source)), sliced(target, own), 53)
    assert isinstance(pulled, kvferry.Pulled)
    expected, found = source.reshape(-1, 4)[positions_of(own, 53)], target.reshape(-1, 4)
    assert np.array_equal(found[: len(expected)], expected)
    assert not found[len(expected) :].any()


def test_an_opaque_page_is_taken_apart_only_by_its_columns(start):
    source, target, own = random(4, 1, 16, 4), np.zeros((2, 1, 16, 4), np.float32), Slice(1, 2)
    whole = Cache("m", [Group([Attention("kv", source, opaque="scales last")], 16)])
    refused = pull_into(start, start(whole), sliced(target, own, opaque="scales last"), 64)
    assert isinstance(refused.error, kvferry.IncompatibleError)
    assert "opaque page" in str(refused.error)

    cache = sliced(target, own, opaque="scales last", columns=[12, 4])
    assert isinstance(pull_into(start, start(whole), cache, 64), kvferry.Pulled)
    for column, width in (slice(0, 48), 3), (slice(48, 64), 1):
        theirs, ours = (it.reshape(-1, 64)[:, column].reshape(-1, width) for it in (source, target))
        assert np.array_equal(ours, theirs[1::2])


@pytest.mark.parametrize(
    ("tokens", "own", "options", "complaint"),
    [
        (32, Slice(2, 2), {}, "rank is 2; it must be below ranks, 2"),
        (32, Slice(-1, 2), {}, "the slice's rank is -1"),
        (32, Slice(0, 0), {}, "below ranks, 0"),
        (32, Slice(0, 2, 0), {}, "interleave"),
        (32, Slice(0, 2, 3), {}, "3 tokens at a time"),
        (16, Slice(0, 2), {}, "pages of 16 tokens.* 8"),
        (32, Slice(0, 2), {"columns": [16]}, "columns"),
        (32, Slice(0, 2), {"opaque": "packed", "columns": [7]}, "columns"),
        (32, Slice(0, 2), {"opaque": "packed", "columns": [-16]}, "columns is -16"),
    ],
)
def test_a_slice_that_cannot_be_is_refused_by_name(tokens, own, options, complaint):
    with pytest.raises(kvferry.ConfigError, match=complaint):
        Cache("m", [Group([Attention("kv", random(4, 1, 16, 4), **options)], tokens, slice=own)])


def test_a_state_has_no_slice():
    with pytest.raises(kvferry.ConfigError, match="a state is not split"):
        Cache("m", [Group([State("s", random(4, 8))], 32, recurrent=True, slice=Slice(0, 2))])
