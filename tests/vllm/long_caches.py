"""The rarer caches that a CPU can serve: Llama 4's chunks, here of 32 tokens, and hidden states."""

import json

import pytest
from servers import (
    PORTS,
    TOKEN_BYTES,
    Server,
    assert_nothing_held,
    ferry,
    hand_over,
    new_prompt,
    reuses,
    running,
    store,
)

LAYER_BYTES = 2 * 2 * 32 * 4  # For a token: heads, K and V, head size, float32.


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """The first has a disk. The second has two ranks, and the first as its peer."""
    port, transfer = next(PORTS), {"kind": "transfer"}
    with_disk = [store(tmp_path_factory.mktemp("kv")), transfer]
    one = Server("chunked", ferry("kv_both", listen=f"127.0.0.1:{port}", connectors=with_disk))
    with_peer = ferry("kv_both", connectors=[store(peers=[port]), transfer])
    two = Server("chunked", with_peer, "--tensor-parallel-size", 2)
    with running(one, two):
        two.wait_for_peers(1)
        yield one, two


@pytest.mark.parametrize("tokens", [20, 64, 75])
def test_only_the_last_chunk_of_a_chunked_layer_is_pulled(servers, tokens):
    one, two = servers
    hand_over(two, one, new_prompt(tokens + 1), tokens, 2 * (tokens + tokens % 32) * LAYER_BYTES)


@pytest.mark.parametrize("shared", [64, 80])
def test_a_prefix_comes_from_each_tier(servers, shared):
    one, two = servers
    stem = new_prompt(130)
    reuses(one, stem)
    one.forget_local_prefixes()
    reuses(one, stem[:shared] + new_prompt(5), "host", shared)
    one.forget_host_memory_too()
    reuses(one, stem[:shared] + new_prompt(5), "disk", shared)
    reuses(two, stem[:shared] + new_prompt(5), "p2p", shared)
    assert_nothing_held(one, two)


def test_hidden_states_cross_from_two_ranks_to_one():
    layers = {"hf_config": {"eagle_aux_hidden_state_layer_ids": [1]}}
    method = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
    flags = ["--speculative-config", json.dumps(method | {"draft_model_config": layers})]
    prefill = Server("llama", ferry("kv_producer"), *flags, "--tensor-parallel-size", 2)
    with running(prefill, Server("llama", ferry("kv_consumer"), *flags)) as pair:
        hand_over(*pair, new_prompt(40), 40, 40 * (TOKEN_BYTES + 128 * 4))
