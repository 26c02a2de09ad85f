"""What routers hear of the stores, under vLLM's scheduler and the mock model: see `instances`."""

import hashlib
import pickle
from unittest import mock

import pytest
import torch
from checkpoints import write_adapter
from clients import TIERS, Listener
from instances import flush, run, update
from servers import new_prompt, store
from vllm.config import KVEventsConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.kv_cache_utils import get_request_block_hasher


@pytest.fixture
def listen(start, tmp_path):
    def listen(*args, is_on=True, size="1MiB", **flags):
        events = KVEventsConfig(enable_kv_cache_events=is_on, publisher="null")
        options = {"connectors": [store(tmp_path / "kv", size=size), {"kind": "transfer"}]}
        return Listener(start("kv_both", *args, options=options, kv_events_config=events, **flags))

    return listen


def short_hash(value):
    """As long as xxHash's."""
    return hashlib.sha256(pickle.dumps(value)).digest()[:16]


@pytest.mark.parametrize("as_numbers", "01")
@pytest.mark.parametrize("case", ["plain", "salt", "lora", "embeddings", "short", "unread"])
def test_each_tier_tells_of_a_block_as_vllm_does_and_takes_it_back(
    listen, monkeypatch, tmp_path, case, as_numbers
):
    monkeypatch.setenv("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", as_numbers)
    router, prompt = listen(load_format="dummy" if case == "unread" else "auto"), new_prompt(100)
    fields = {
        "salt": {"cache_salt": "ours"},
        "lora": {"lora_request": LoRARequest("a", 3, write_adapter(tmp_path / "a", seed=1))},
        "embeddings": {"prompt_embeds": torch.rand(100, 4)},
    }.get(case, {})
    if case == "short":
        router.instance.hasher = get_request_block_hasher(16, short_hash)
    for tokens in (40, 100):
        router.serve(prompt[:tokens] if case != "embeddings" else prompt, **fields)
    assert len(router.blocks["GPU"]) == 6
    assert [router.blocks[tier] for tier in TIERS] == [router.blocks["GPU"]] * 2
    update(router.instance)
    router.instance.step()
    assert [router.blocks[tier] for tier in TIERS] == [{}, {}]


def test_media_and_a_drafters_lookahead_are_told_as_vllm_does(listen):
    router = listen()
    scheduler, prompt = router.instance.scheduler, new_prompt(100)
    scheduler.kv_cache_manager.block_pool.num_hash_lookahead_tokens = 1
    router.instance.hasher = get_request_block_hasher(16, short_hash, 1)
    media = [
        MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset, 20))
        for name, offset in [("cat", 4), ("dog", 50)]
    ]
    # The mock model has no encoder.
    with mock.patch("vllm.v1.request.Request.has_encoder_inputs", False):
        for tokens in (75, 100):
            router.serve(prompt[:tokens], mm_features=media)
    assert [("dog", -14)] in [list(it.extra_keys[0] or ()) for it in router.blocks["GPU"].values()]
    assert all(block.lookahead_token_ids for block in router.blocks["GPU"].values())
    assert [router.blocks[tier] for tier in TIERS] == [router.blocks["GPU"]] * 2


@pytest.mark.parametrize("kind", ["mamba", "window"])
def test_a_hybrids_groups_are_told_apart(listen, kind):
    router = listen((kind, "full"), max_num_batched_tokens=16)
    router.serve(new_prompt(65), max_tokens=1)
    for tier in TIERS:
        both = router.blocks[tier].keys() & router.blocks["GPU"].keys()
        assert {group for group, _ in both} == {0, 1}
        assert all(router.blocks[tier][block] == router.blocks["GPU"][block] for block in both)


def test_memory_takes_back_what_it_evicts_and_the_disk_still_has(listen):
    router = listen(size="8KiB")
    router.serve(new_prompt(65))
    first = set(router.blocks["CPU"])
    for _ in range(3):
        router.serve(new_prompt(65))
    assert len(first) == 4
    assert not first & router.blocks["CPU"].keys()
    assert first < router.blocks["STORAGE"].keys()


def test_what_an_aborted_request_stored_is_told_too(listen):
    router = listen(max_num_batched_tokens=16)
    request = router.instance.add(new_prompt(100))
    run([router.instance], lambda: router.instance.stat("kvferry_connector_saved_blocks_total"))
    router.instance.abort(request)
    flush(router.instance)
    assert router.blocks["CPU"]
    assert router.blocks["CPU"].items() <= router.blocks["GPU"].items()


def test_nothing_is_told_unless_events_are_on(listen):
    router = listen(is_on=False)
    router.serve(new_prompt(65))
    assert not any(router.blocks.values())
