"""Wrong input raises the exception of its kind, and says what is wrong."""

import pickle
from datetime import timedelta
from types import MappingProxyType

import numpy as np
import pytest
from handoffs import DIGEST, cache_of, random

import kvferry
from kvferry import Attention, Cache, Group, State

KV = random(4, 2, 16, 4)


@pytest.mark.parametrize(
    ("array", "complaint"),
    [
        ([1, 2], "numpy array or torch tensor"),
        (b"bytes", "read-only"),
        (KV[0], r"\[blocks, heads, tokens, content\]"),
        (KV[:0], "empty"),
        (KV[::-1], "negative stride"),
        (KV[..., ::2], "not contiguous"),
        (KV[:, :, :5], "pages of 5 tokens"),
        (KV.astype(object), "pointers"),
        (np.lib.stride_tricks.as_strided(KV, strides=(0, 256, 16, 4)), "kv"),
    ],
)
def test_an_array_that_cannot_be_a_cache_is_refused(array, complaint):
    with pytest.raises(kvferry.ConfigError, match=complaint):
        cache_of(array)


@pytest.mark.parametrize(
    ("group", "complaint"),
    [
        (Group([State("s", KV)], 16), "recurrent=True"),
        (Group([Attention("a", KV)], 16, recurrent=True), "cannot be recurrent"),
        (Group([Attention("a", KV)], 0), "blocks of 0"),
        (Group([Attention("a", KV, replicas=2)], 16), "2 replicas"),
        (Group([Attention("a", KV, replicas=-1)], 16), "replicas is -1"),
        (Group([Attention("a", KV, tokens_per_cell=-1)], 16), "tokens_per_cell is -1"),
        (Group([Attention("a", KV)], -16), "tokens_per_block is -16"),
        (Group([Attention("a", KV)], 16, window=-1), "window is -1"),
        (Group([Attention("a", KV)], 16, null_block=-1), "null_block is -1"),
        (Group([Attention("a", KV), Attention("b", KV)], 16), "`b`"),
    ],
)
def test_a_group_that_makes_no_sense_is_refused(group, complaint):
    with pytest.raises(kvferry.ConfigError, match=complaint):
        Cache("m", [group])


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"config": {"leese": "1s"}}, "leese.*lease"),
        ({"config": {"transports": ["pigeon"]}}, "pigeon"),
        ({"config": "absent.toml"}, r"absent\.toml"),
        ({"role": "captain"}, "captain"),
        ({"ranks": 2}, "solo"),
        ({"role": "rank", "rank": -1}, "rank is -1"),
        ({"config": {"limits": {"peers": 0}}}, r"`limits\.peers` is 0"),
        ({"config": {"limits": {"peers": np.int8(-1)}}}, r"`limits\.peers`.*0 or more"),
        ({"config": {"limits": {"holds": float("inf")}}}, r"`limits\.holds` is inf"),
        ({"config": {"lease": timedelta(seconds=-1)}}, "`lease`.*negative"),
        ({"config": {"transports": ["tcp", b"shm"]}}, r"`transports\[1\]`.*bytes"),
    ],
)
def test_a_wrong_config_is_refused(arguments, complaint):
    with pytest.raises(kvferry.ConfigError, match=complaint):
        kvferry.Engine(**arguments)


def test_a_config_that_contains_itself_is_refused():
    config = {}
    config["limits"] = config
    with pytest.raises(kvferry.ConfigError, match="deeper"):
        kvferry.Engine(config)


def test_a_config_can_hold_timedeltas_and_numpys_values(start):
    config = {
        "lease": timedelta(milliseconds=10),
        "idle_timeout": timedelta(days=30),
        "limits": MappingProxyType({"holds": np.int64(1)}),
        "allow_fallback": np.False_,
        "transports": np.array(["tcp"]),
    }
    engine = start(cache_of(KV), config)
    engine.offer("r", 16, DIGEST, [[1]])
    with pytest.raises(kvferry.OverloadedError):
        engine.offer("r", 16, DIGEST, [[2]])
    assert engine.wait(10).cause == "expired"
    assert [each["name"] for each in engine.transports()] == ["tcp"]


def test_a_config_can_be_a_file(start, tmp_path):
    (tmp_path / "kvferry.toml").write_text('transports = ["tcp"]')
    engine = start(None, tmp_path / "kvferry.toml")
    assert [each["name"] for each in engine.transports() if each["usable"]] == ["tcp"]


@pytest.mark.parametrize("text", ["", "kvf1", "\udc80", "A" * 10_000], ids=range(4))
def test_text_that_is_no_ticket_is_malformed(text):
    with pytest.raises(kvferry.MalformedTicketError):
        kvferry.Ticket(text)


@pytest.mark.parametrize("ending", ["\n", "\r\n", " "])
def test_a_ticket_is_read_with_the_end_of_its_line(start, ending):
    ticket = start(cache_of(KV)).offer("r", 16, DIGEST, [[1]])
    assert kvferry.Ticket(f"{ticket}{ending}") == ticket


@pytest.mark.parametrize("table", [[1, -1], [1, 2**32], [1, 2**64], np.array([1, -1])], ids=str)
def test_a_block_id_that_no_cache_has_is_named(start, table):
    engine = start(cache_of(KV))
    claim = engine.claim("r", engine.offer("r", 32, DIGEST, [[2, 3]]), DIGEST)
    with pytest.raises(kvferry.InvalidRequestError, match=f"a block id is {table[1]};"):
        engine.offer("r", 32, DIGEST, [table])
    with pytest.raises(kvferry.InvalidRequestError, match=f"a block id is {table[1]};"):
        engine.pull(claim, [kvferry.Wanted(range(32), table)])


def test_wrong_calls_are_refused_and_the_engine_goes_on(start):
    engine = start(cache_of(KV))
    ticket = engine.offer("r", 16, DIGEST, [[1]])
    claim = engine.claim("r", ticket, DIGEST)
    for call in [
        lambda: engine.offer("r", 16, b"short", [[1]]),
        lambda: engine.offer("r", 16, DIGEST, [[4]]),
        lambda: engine.offer("r", -1, DIGEST, [[1]]),
        lambda: engine.offer("r", 16, DIGEST, [[1]], lease=float("nan")),
        lambda: engine.pull(claim, [kvferry.Wanted(range(0, 16, 2), [1])]),
        lambda: engine.pull(claim, [kvferry.Wanted(range(17), [1, 2])]),
        lambda: engine.wait(-1),
    ]:
        with pytest.raises(kvferry.InvalidRequestError):
            call()
    with pytest.raises(kvferry.DigestMismatchError):
        engine.claim("r", ticket, kvferry.digest(b"another prompt"))
    assert engine.failure() is None


def test_an_engine_that_has_shut_down_says_so():
    with kvferry.Engine() as engine:
        engine.register(cache_of(KV))
    with pytest.raises(kvferry.EngineStoppedError) as raised:
        engine.offer("r", 16, DIGEST, [[1]])
    carried = pickle.loads(pickle.dumps(raised.value))
    assert (type(carried), carried.remedy) == (kvferry.EngineStoppedError, "restart")
