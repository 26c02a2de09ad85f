"""The store that blocks, and knows blocks by keys."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from handoffs import eventually
from stack_host import free_address

import kvferry
from kvferry import Attention, Cache, Group, State
from kvferry.connectors import KeyedStore

WEIGHTS = {"weights": "first"}
BLOCK_BYTES = 2 * 4 * 8 * 4


def pool(seed=None):
    shape = (64, 2, 4, 8)
    if seed is None:
        return np.zeros(shape, np.uint32)
    return np.random.default_rng(seed).integers(1, 2**32, shape, np.uint32)


def dense(array):
    return Cache("m", [Group([Attention("layer", array)], 4)])


def hybrid(full, window, states):
    groups = [Group([Attention("full", full)], 4), Group([Attention("near", window)], 4, window=8)]
    return Cache("m", [*groups, Group([State("state", states)], 4, recurrent=True)])


def config(folder=None, blocks=256, peers=(), **top):
    store = {"kind": "offload", "size": blocks * BLOCK_BYTES, "peers": list(peers)}
    store |= {"ask_timeout": "1m", "load_timeout": "1m"}
    store |= {"disk": {"path": folder, "size": "64MiB"}} if folder else {}
    return {"connectors": [store], **top}


def keys(blocks, name="text"):
    return [f"{name} {block}" for block in blocks]


def stat(store, name, **labels):
    stats = [it for it in store.stats() if it.name == f"kvferry_connector_{name}"]
    return sum(it.value for it in stats if labels.items() <= it.labels.items())


def await_stat(store, name, value):
    eventually(lambda: stat(store, name) == value)


def test_a_run_of_blocks_is_found_wherever_a_call_starts_and_up_to_its_first_gap():
    array = pool(0)
    with KeyedStore(config(), dense(array), WEIGHTS) as store:
        assert store.put(keys(range(3)), [0, 1, 2]) == 3
        assert store.put(keys([3, 4]), [3, 4]) == 2
        assert [store.find(keys(run)) for run in ([], range(7), [2, 3], [1, 9, 2])] == [0, 5, 2, 1]
        untouched = array[[12, 13]]
        assert store.get(keys([2, 3, 9, 4]), [11, 10, 12, 13]) == 2
        assert (array[[11, 10]] == array[[2, 3]]).all()
        assert (array[[12, 13]] == untouched).all()


def test_a_full_store_takes_the_first_blocks_of_a_call():
    with KeyedStore(config(blocks=8), dense(pool(0)), WEIGHTS) as store:
        assert store.put(keys(range(10)), range(10)) == 8
        assert store.find(keys(range(10))) == 8


def test_a_later_and_smaller_store_loads_from_the_disk_more_than_it_could_hold(tmp_path):
    source, target = pool(0), pool()
    with KeyedStore(config(tmp_path), dense(source), WEIGHTS) as store:
        store.put(keys(range(40)), range(40))
        await_stat(store, "disk_saved_blocks_total", 40)
    with KeyedStore(config(tmp_path, blocks=8), dense(target), WEIGHTS) as store:
        assert store.find(keys(range(5, 50))) == 35
        assert store.get(keys(range(5, 50)), range(45)) == 35
        assert (target[:35] == source[5:40]).all()
        assert stat(store, "fetched_tokens_total", tier="disk") == 35 * 4
        assert store.get(keys(range(5, 50)), range(45)) == 35, "though memory has only their end"
        await_stat(store, "pinned_blocks", 0)


@pytest.mark.parametrize("has_disk", [False, True])
def test_other_weights_get_nothing(tmp_path, has_disk):
    with KeyedStore(config(has_disk and tmp_path), dense(pool(0)), WEIGHTS) as store:
        store.put(keys([0]), [0])
        await_stat(store, "disk_saved_blocks_total", int(has_disk))
        store.identify(WEIGHTS)
        assert store.find(keys([0])) == 1
        store.identify({"weights": "second"})
        assert (store.find(keys([0])), store.get(keys([0]), [1])) == (0, 0)
        store.identify(WEIGHTS)
        assert store.find(keys([0])) == has_disk


def test_a_peer_gives_a_hybrid_hit_that_ends_at_a_state_with_its_window():
    address = free_address()
    sources, targets = [pool(seed) for seed in range(3)], [pool() for _ in range(3)]
    with (
        KeyedStore(config(listen=address), hybrid(*sources), WEIGHTS) as holder,
        KeyedStore(config(peers=[address]), hybrid(*targets), WEIGHTS) as asker,
    ):
        for group, blocks in enumerate([range(10), [4, 5, 8], [2, 5, 8]]):
            holder.put(keys(blocks), blocks, group=group)
        await_stat(asker, "usable_peers", 1)
        assert asker.find(keys(range(1, 10))) == 5
        for group, blocks in enumerate([[1, 2, 3, 4, 5], [4, 5], [5]]):
            assert asker.get(keys(blocks), blocks, group=group) == len(blocks)
            assert (targets[group][blocks] == sources[group][blocks]).all()
        assert stat(asker, "fetched_tokens_total", tier="peer") == 5 * 4


def test_threads_that_evict_each_others_blocks_get_right_bytes_or_a_miss(tmp_path):
    array, texts = pool(), pool(0)

    def work(thread):
        own, generator, hits = np.arange(4) + 4 * thread, np.random.default_rng(thread), 0
        for first in generator.integers(0, 60, 50):
            run = range(first, first + 4)
            array[own] = 0
            store.find(keys(run))
            found = store.get(keys(run), own.tolist())
            assert (array[own[:found]] == texts[run][:found]).all()
            assert not array[own[found:]].any()
            array[own] = texts[run]
            store.put(keys(run), own.tolist())
            hits += found
        return hits

    with KeyedStore(config(tmp_path, blocks=12), dense(array), WEIGHTS) as store:
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(work, range(4)))
        await_stat(store, "pinned_blocks", 0)


def test_a_wrong_call_names_its_cause():
    with KeyedStore(config(), dense(pool(0)), WEIGHTS) as store:
        for cause, blocks, group in [
            ("no block 64 among 64", [64], 0),
            ("a block id is -1", [-1], 0),
            ("1 keys need as many blocks, not 2", [0, 1], 0),
            ("no group 1 among 1", [0], 1),
        ]:
            for call in (store.get, store.put):
                with pytest.raises(kvferry.Error, match=cause):
                    call(keys([0]), blocks, group=group)
    with pytest.raises(kvferry.Error, match="has shut down"):
        store.find(keys([0]))
    unequal = [Group([Attention("a", pool(0))], 4), Group([Attention("b", pool(1))], 8)]
    with pytest.raises(kvferry.ConfigError, match="one `tokens_per_block`"):
        KeyedStore(config(), Cache("m", unequal), WEIGHTS)
