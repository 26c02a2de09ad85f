"""Llama 4's attention within chunks of 32 tokens, on servers."""

import pytest
from servers import (
    PORTS,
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
