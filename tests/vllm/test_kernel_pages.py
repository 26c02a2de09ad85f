"""Blocks that a kernel sees as several pages, under vLLM's own mapping: see `instances`.

The mock model reads every byte of every row through the kernel's view.
"""

from unittest import mock

import pytest
from instances import drain, flush
from servers import new_prompt, store
from vllm.v1.attention.backends.mla.indexer import DeepseekV41IndexerBackend

from kvferry.vllm import layers

V4 = ("v4_c4", "v4_c128", "v4_indexer")
# vLLM splits unpadded blocks only if all layers together fill a whole number of aligned pages.
UNPADDED_V4, UNPADDED_V41 = ("v4_unpadded_indexer",) * 17, ("v41_indexer",) * 51
TOKENS = 600


@pytest.fixture
def serve(start):
    def serve(model, block_size, **flags):
        flags |= {"layout": "BLHNC", "max_model_len": 640, "blocks": 8}
        return start("kv_both", model, block_size=block_size, **flags)

    return serve


def as_released():
    """The first release describes a layer by the view that vLLM gives a connector."""
    return mock.patch.object(layers, "_in_kernel_pages", lambda *arguments: arguments[-1])


def computed(prefill, decode):
    prompt = new_prompt(TOKENS)
    count = decode.decode(prompt, prefill.prefill(prompt))
    drain(prefill, decode)
    return count


def refusals(decode):
    return decode.stat("kvferry_connector_unusable_tickets_total", "reason=incompatible")


@pytest.mark.parametrize("other_size", [512, 256])
def test_pages_that_are_spread_over_a_padded_block_arrive_whole(serve, other_size):
    one, other = serve(V4, 512), serve(V4, other_size)
    assert len(one.ranks[0].kernel_pages) == len(V4)
    assert computed(one, other) == computed(other, one) == 1


def test_such_pages_come_whole_from_a_disk(serve, tmp_path):
    options, prompt = {"connectors": [store(tmp_path)]}, new_prompt(TOKENS)
    writer = serve(V4, 512, options=options)
    writer.decode(prompt)
    flush(writer)
    assert serve(V4, 512, options=options).decode(prompt) == TOKENS - 512


@pytest.mark.parametrize(("model", "size"), [(V4, 256), (UNPADDED_V4, 512)])
def test_a_released_peer_works_where_its_view_has_all_of_the_pages(serve, model, size):
    with as_released():
        old = serve(model, size)
    new = serve(model, size)
    assert computed(old, new) == computed(new, old) == 1


def test_a_released_peer_is_refused_where_its_view_lacks_their_ends(serve):
    with as_released():
        old = serve(V4, 512)
    new = serve(V4, 512)
    assert computed(old, new) == computed(new, old) == TOKENS
    assert refusals(old) == refusals(new) == 1


def test_equal_blocks_are_refused_if_the_gpus_split_them_into_unequal_pages(serve):
    def with_pages_of(tokens):
        sizes = "get_supported_kernel_block_sizes"
        with mock.patch.object(DeepseekV41IndexerBackend, sizes, lambda *_: [tokens]):
            return serve(UNPADDED_V41, 256)

    decode = with_pages_of(64)
    assert computed(with_pages_of(64), decode) == 1
    assert computed(with_pages_of(128), decode) == TOKENS
    assert refusals(decode) == 1
