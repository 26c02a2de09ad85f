"""How each kind of recurrent layer is divided between ranks."""

import numpy as np

import kvferry
from kvferry.vllm.layout import Mamba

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
