"""The stack of connectors, under a host that knows only public names."""

import contextlib

import pytest
from handoffs import cache_of, random
from stack_host import OFFER, free_address

import kvferry
from kvferry.connectors import (
    Completion,
    Instance,
    PinChange,
    Removed,
    Source,
    Stack,
    Stored,
    Tally,
    TokenRequest,
)

PROMPT = range(1, 74)
INSTANCE = Instance([kvferry.Group([], 16)])


def store(**options):
    patient = {"ask_timeout": "1m", "load_timeout": "1m"}
    return {"kind": "offload", "size": "1MiB"} | patient | options


def stored(host, tokens, **options):
    before = host.count("saved_blocks_total")
    request = host.serve("stored", tokens, **options)
    host.until(lambda: host.count("saved_blocks_total") == before + len(tokens) // 16)
    return request


@pytest.mark.parametrize(("prefill_ranks", "decode_ranks"), [(1, 1), (2, 1), (1, 2)])
def test_a_prompt_is_handed_over_and_its_blocks_come_back(host, prefill_ranks, decode_ranks):
    prefill = host({"role": "producer"}, ranks=prefill_ranks)
    decode = host({"role": "consumer"}, ranks=decode_ranks)
    offered = prefill.serve("p", PROMPT, OFFER)
    assert offered.blocks == "after_save"
    loaded = decode.serve("d", PROMPT, offered.params)
    assert (loaded.sources, loaded.blocks) == ([Source("transfer", 73, None)], "free")
    assert prefill.completion(offered) == Completion("p", "saved")


def test_a_multi_loads_the_stored_prefix_and_pulls_the_rest(host):
    prefill, decode = host(), host({"connectors": [store(), {"kind": "transfer"}]}, ranks=2)
    stored(decode, PROMPT[:38])
    loaded = decode.serve("d", PROMPT, prefill.serve("p", PROMPT, OFFER).params)
    assert loaded.sources == [Source("offload", 32, "memory"), Source("transfer", 41, None)]


def test_a_disk_that_a_file_names_serves_the_next_run_of_the_same_weights(host, tmp_path):
    config = tmp_path / "kvferry.toml"
    config.write_text(
        '[[connectors]]\nkind = "offload"\nsize = "1MiB"\nload_timeout = "1m"\n'
        'disk = { path = "kv", size = "64MiB" }'
    )
    first = host(config)
    stored(first, PROMPT)
    first.until(lambda: first.count("disk_saved_blocks_total") == 4)
    first.shutdown()
    assert (tmp_path / "kv").is_dir()
    assert host(str(config), ranks=2).serve("r", PROMPT).sources == [Source("offload", 64, "disk")]
    assert host(config, weights="2").serve("r", PROMPT).sources == []


def test_a_peer_with_the_secret_serves_what_it_has_stored(host, caplog):
    address, secret = free_address(), b"what both of the stacks know"
    stored(host({"listen": address, "connectors": [store()]}, secret=secret), PROMPT)
    config = {"connectors": [store(peers=[address])]}
    friend, stranger = host(config, secret=secret), host(config, secret=b"what a stranger believes")
    friend.until(lambda: friend.count("usable_peers") == 1)
    assert friend.serve("r", PROMPT).sources == [Source("offload", 64, "peer")]
    stranger.until(lambda: "secret" in caplog.text)
    assert stranger.serve("r", PROMPT).sources == []


def test_a_salt_a_reset_and_the_hosts_own_hit_each_shorten_a_hit(host):
    one = host({"connectors": [store()]})
    stored(one, PROMPT)
    salted, plain = one.arrive("s", PROMPT, salt=b"tenant"), one.arrive("p", PROMPT)
    assert one.scheduler.lookup(salted) == 0
    assert one.scheduler.lookup(plain, [48]) == 16
    one.scheduler.reset()
    assert one.scheduler.lookup(plain) == 0


def test_a_store_tells_what_it_gains_and_loses(host):
    one = host({"connectors": [store()]})
    assert one.scheduler.take_store_events() == []
    request = stored(one, PROMPT)
    assert one.scheduler.take_store_events() == [Stored("stored", "memory", 0, range(4))]
    one.scheduler.reset()
    (removed,) = one.scheduler.take_store_events()
    assert isinstance(removed, Removed)
    assert sorted(removed.hashes) == sorted(request.block_hashes(0))


def test_a_pushed_prompt_is_pinned_until_decode_has_it(host):
    address = free_address()
    prefill, decode = host({"listen": address, "transfer_mode": "push"}), host()
    assert prefill.scheduler.take_pins() == []
    source = prefill.arrive("p", PROMPT, OFFER | {"transfer_id": "room"})
    assert prefill.start_load(source) == []
    prefill.compute(source, 0, 32)
    assert prefill.scheduler.take_pins() == [PinChange("p", True, [source.table[:2]])]

    name, port = address.split(":")
    lead = {"remote_host": name, "remote_port": int(port), "transfer_id": "room"}
    target = decode.arrive("d", PROMPT, lead | {"do_remote_prefill": True})
    assert decode.start_load(target) == [Source("transfer", 73, None)]
    prefill.compute(source, 32, 73)
    prefill.finish(source)
    prefill.step()
    assert decode.completion(target).outcome == "loaded"
    decode.compute(target, 73, 73)
    prefill.until(lambda: any(not change.pinned for change in prefill.scheduler.take_pins()))


def test_an_abort_says_whether_a_load_still_has_the_blocks(host):
    prefill, decode = host(), host()
    assert decode.scheduler.aborted(decode.arrive("queued", PROMPT)).blocks == "free"
    request = decode.arrive("d", PROMPT, prefill.serve("p", PROMPT, OFFER).params)
    decode.start_load(request)
    assert decode.scheduler.aborted(request).blocks == "after_load"
    assert decode.completion(request).outcome in ("loaded", "load_failed")


def test_statistics_and_their_changes_do_not_take_from_each_other(host):
    prefill, decode = host(), host()
    decode.serve("d", PROMPT, prefill.serve("p", PROMPT, OFFER).params)
    (worker,) = decode.workers
    totals = worker.stats()
    assert any("bucket" in stat.labels for stat in totals)
    assert sorted(worker.stat_changes().values()) == sorted(stat.value for stat in totals)
    assert (worker.stat_changes(), worker.stats()) == ({}, totals)
    assert decode.count("loaded_tokens_total") == 73


def test_a_tally_waits_for_every_rank_and_keeps_the_first_failure():
    tally, loaded = Tally(3), Completion("r", "loaded")
    first, second = (Completion("r", "load_failed", kvferry.PeerLostError(n)) for n in "12")
    assert [tally.add(each) for each in (loaded, first)] == [None, None]
    assert not tally.is_empty
    assert tally.add(second) is first
    assert [tally.add(each) for each in (first, loaded, loaded)] == [None, None, first]
    assert [tally.add(loaded) for _ in range(3)] == [None, None, loaded]
    assert tally.is_empty


def test_a_token_request_hashes_prefixes_however_its_tokens_came():
    whole, grown = TokenRequest("a", PROMPT, INSTANCE), TokenRequest("b", PROMPT[:20], INSTANCE)
    assert grown.block_hashes(0) == whole.block_hashes(0)[:1]
    assert (grown.digest(20), grown.digest(21)) == (whole.digest(20), None)
    assert grown.prefix_digests([4, 20, 21]) == [whole.digest(4), whole.digest(20)]
    grown.extend(PROMPT[20:])
    assert grown.block_hashes(1) == whole.block_hashes(0)[1:]
    other = TokenRequest("c", [0, *PROMPT[1:]], INSTANCE)
    assert len({*whole.block_hashes(0), *other.block_hashes(0)}) == 8
    with pytest.raises(kvferry.InvalidRequestError, match="token id"):
        grown.extend([-1])


def test_a_recurrent_instance_withholds_the_last_token():
    instance = Instance([kvferry.Group([], 16), kvferry.Group([], 64, recurrent=True)])
    assert instance.hash_tokens == 16
    with Stack().scheduler(instance) as scheduler:
        assert scheduler.arrived(TokenRequest("r", PROMPT, instance), OFFER) == 1


def test_what_a_requests_method_raises_reaches_the_host(host):
    one = host({"connectors": [store()]})
    request = one.arrive("r", PROMPT)
    request.block_hashes = lambda first: 1 / 0
    with pytest.raises(ZeroDivisionError):
        one.scheduler.lookup(request)


def test_a_request_whose_facets_raise_is_not_taken_for_the_base_models(host):
    one = host({"connectors": [store()]})
    stored(one, PROMPT)
    request = TokenRequest("r", PROMPT, INSTANCE)
    request.facets = lambda: 1 / 0
    for call in (lambda: one.scheduler.arrived(request, {}), lambda: one.scheduler.lookup(request)):
        with contextlib.suppress(ZeroDivisionError):
            call()
    request.facets = lambda: None
    assert one.scheduler.lookup(request) == 0


@pytest.mark.parametrize(
    ("start", "complaint"),
    [
        (lambda: Stack({"connectors": [{"kind": "ofload"}]}), "offload"),
        (lambda: Stack({"connectors": [{"kind": "offload"}]}), "size"),
        (lambda: Stack("/no/such.toml"), "/no/such.toml"),
        (lambda: Stack().scheduler(Instance([])), "no cache groups"),
        (lambda: Stack().scheduler(Instance(INSTANCE.groups, ranks=-1)), "ranks is -1"),
        (lambda: Stack().worker(INSTANCE, 1), "rank 1 is not one of 1"),
    ],
)
def test_a_wrong_config_or_instance_is_named(start, complaint):
    with pytest.raises(kvferry.ConfigError, match=complaint):
        start()


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda side, request: side.lookup(request, [-1]), "a hit is -1"),
        (lambda side, request: side.allocated(request, [[-1]], 0), "a block id is -1"),
        (lambda side, request: side.computed(request, 5, 4, [[0]]), "past the end"),
        (lambda side, request: side.finished(request, [[0]], -1), "settled_tokens is -1"),
        (lambda side, request: side.completed(Completion("r", "done")), "outcome"),
        (lambda side, request: side.absorb(b"nonsense"), "other side"),
    ],
)
def test_a_wrong_call_is_named(host, call, complaint):
    one = host()
    with pytest.raises(kvferry.InvalidRequestError, match=complaint):
        call(one.scheduler, one.arrive("r", PROMPT))


def test_a_rank_refuses_a_cache_that_does_not_say_which_heads_it_has():
    worker = Stack({"role": "consumer"}).worker(Instance(INSTANCE.groups, ranks=2), 1)
    with worker, pytest.raises(kvferry.ConfigError, match="tp_rank"):
        worker.register(cache_of(random(4, 2, 16, 4), tp_size=2))
    with pytest.raises(kvferry.EngineStoppedError):
        worker.poll()
