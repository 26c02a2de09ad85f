"""How each kind of recurrent layer is divided between ranks, and which packed pages move."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from instances import make_config
from vllm.models.nemotron_shortcut.nvidia import gdp
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MambaSpec

import kvferry
from kvferry.vllm import layers
from kvferry.vllm.layers import Mamba

DIGEST = kvferry.digest(b"prompt")


def cache(pages, mixer, shapes, rank=0, ranks=1, channels_first=True, one_group=False):
    layer = Mamba(
        "layer",
        pages.view(np.int8)[:, None, None],
        mixer=mixer,
        states=[("int32", 4, shape) for shape in shapes],
        alignment_bytes=64,
        conv_channels_first=channels_first,
        one_group=one_group,
    )
    group = kvferry.Group([layer], 16, recurrent=True)
    return kvferry.Cache("m", [group], tp_rank=rank, tp_size=ranks)


def pull(mixer, whole_shapes, my_shapes, rank, ranks, **options):
    """One rank's page, from a lone producer whose every element holds its own index."""
    source = np.arange(50_000, dtype=np.int32)[None]
    target = np.full_like(source, -1)
    with (
        kvferry.Engine() as producer,
        kvferry.Engine(role="scheduler", ranks=ranks) as scheduler,
        kvferry.Engine(role="rank", rank=rank, ranks=ranks) as consumer,
    ):
        producer.register(cache(source, mixer, whole_shapes, **options))
        consumer.register(cache(target, mixer, my_shapes, rank, ranks, **options))
        claim = scheduler.claim("d", producer.offer("p", 5, DIGEST, [[0]]), DIGEST)
        consumer.pull(claim, [kvferry.Wanted(range(5), [0])])
        event = consumer.wait(120)
    return event.error if isinstance(event, kvferry.Failed) else target[0].tolist()


def page(*stretches):
    elements = [element for stretch in stretches for element in stretch]
    return elements + [-1] * (50_000 - len(elements))


def test_gated_delta_net_shards_each_projection_of_its_conv_state():
    found = pull("GDN_ATTN", [(8192, 1), (32, 128, 2)], [(2048, 1), (8, 128, 2)], rank=1, ranks=4)
    conv = range(512, 1024), range(2560, 3072), range(5120, 6144)
    assert found == page(*conv, range(8192 + 2048, 8192 + 4096))


def test_mamba2_with_one_group_gives_every_rank_all_of_b_and_c():
    found = pull("MAMBA2", [(12, 1), (4, 2, 2)], [(8, 1), (2, 2, 2)], 1, 2, one_group=True)
    padding = [-1] * 8
    assert found == page(range(4, 8), range(8, 12), padding, range(24, 32))


def test_a_conv_state_stored_by_rows_takes_a_piece_of_each():
    found = pull("SHORT_CONV", [(2, 8)], [(2, 4)], rank=1, ranks=2, channels_first=False)
    assert found == page(range(4, 8), range(12, 16))


def test_linear_attention_shards_its_heads():
    assert pull("LINEAR", [(4, 2, 2)], [(1, 2, 2)], rank=2, ranks=4) == page(range(8, 12))


def test_states_that_are_not_understood_move_whole_or_not_at_all():
    assert pull("NOVEL", [(4, 4), (3,)], [(4, 4), (3,)], rank=0, ranks=1) == page(range(19))
    assert isinstance(pull("NOVEL", [(4, 4)], [(2, 4)], 0, 2), kvferry.IncompatibleError)


def hand_over(source, target, rank=0, ranks=1):
    """Pulls a lone producer's layer into one rank's, and returns the error, if there is one."""
    recurrent = isinstance(source, Mamba)
    source, target = ([kvferry.Group([it], 16, recurrent=recurrent)] for it in (source, target))
    with (
        kvferry.Engine() as producer,
        kvferry.Engine(role="scheduler", ranks=ranks) as scheduler,
        kvferry.Engine(role="rank", rank=rank, ranks=ranks) as consumer,
    ):
        producer.register(kvferry.Cache("m", source))
        consumer.register(kvferry.Cache("m", target, tp_rank=rank, tp_size=ranks))
        claim = scheduler.claim("d", producer.offer("p", 16, DIGEST, [[0]]), DIGEST)
        consumer.pull(claim, [kvferry.Wanted(range(16), [0])])
        event = consumer.wait(120)
    return event.error if isinstance(event, kvferry.Failed) else None


@pytest.fixture
def config():
    return make_config("kv_both", {})


def delta_product(config, steps, key_size, ranks):
    """A layer with 4 heads of values and of keys, in vLLM's shapes, and its conv state."""
    shapes = gdp.gdp_state_shape(ranks, 4, 4, key_size, 8, 4, steps)
    spec = MambaSpec(
        block_size=16,
        shapes=shapes,
        dtypes=(torch.float32,) * 2,
        mamba_type=MambaAttentionBackendEnum.GDN_ATTN,
    )
    pages = torch.zeros(1, 1, 1, spec.page_size_bytes, dtype=torch.int8)
    conv = pages.view(torch.float32).flatten()[: np.prod(shapes[0])].view(shapes[0])
    layer = layers._mamba(config, "layer", spec, pages)
    return layer, conv if layer.conv_channels_first else conv.T


@pytest.mark.parametrize(("steps", "key_size"), [(1, 8), (1, 4), (2, 8), (3, 4)])
def test_a_gated_delta_product_is_sharded_as_vllm_shards_its_conv_weights(config, steps, key_size):
    config.model_config.hf_text_config.gdp_num_householder = steps
    source, whole = delta_product(config, steps, key_size, ranks=1)
    whole.copy_(torch.rand(whole.shape))
    blocks = [(steps * 4 * 8, steps), (steps * 4 * key_size, steps), (4 * key_size, 1)]
    for rank in range(2):
        target, mine = delta_product(config, steps, key_size, ranks=2)
        expected = torch.empty(mine.shape)
        gdp._make_gdp_sharded_weight_loader(blocks, 2, rank)(expected, whole)
        assert hand_over(source, target, rank, ranks=2) is None
        assert torch.equal(mine, expected)


@pytest.mark.parametrize(("steps", "cut_rightly"), [(1, True), (3, False)])
def test_a_peer_that_takes_a_delta_product_for_a_delta_net_is_refused_if_it_cuts_wrongly(
    config, steps, cut_rightly
):
    released, _ = delta_product(config, steps, 8, ranks=1)
    config.model_config.hf_text_config.gdp_num_householder = steps
    ours, _ = delta_product(config, steps, 8, ranks=1)
    for error in (hand_over(released, ours), hand_over(ours, released)):
        assert error is None if cut_rightly else isinstance(error, kvferry.IncompatibleError)


def test_nvfp4_pages_move_only_between_gpus_that_order_their_scales_alike(config, monkeypatch):
    monkeypatch.setattr(torch.ops, "_C", SimpleNamespace())  # As on a GPU, no kernel for the CPU.
    config.cache_config.cache_dtype = "nvfp4"
    spec = AttentionSpec(
        block_size=16,
        num_kv_heads=2,
        head_size=64,
        dtype=torch.uint8,
        kv_quant_mode=KVQuantMode.NVFP4,
        num_head_slots=4,
        state_content_bytes=36,
    )

    def layer(swizzled):
        config.compilation_config.static_forward_context["layer"] = SimpleNamespace(
            get_attn_backend=lambda: SimpleNamespace(get_name=lambda: "FLASHINFER"),
            impl=SimpleNamespace(nvfp4_trtllm=swizzled),
        )
        return layers._attention(config, "layer", spec, torch.zeros(1, 4, 16, 36).byte())

    assert layer(swizzled=True).opaque == "FLASHINFER"  # As released peers name it.
    for swizzled in (True, False):
        assert hand_over(layer(swizzled), layer(swizzled)) is None
        error = hand_over(layer(swizzled), layer(not swizzled))
        assert isinstance(error, kvferry.IncompatibleError)
        assert "linear V scales" in str(error)
