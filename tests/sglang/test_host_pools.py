"""HiCache's storage class on SGLang's own host pools, in forms that a CPU server cannot fill."""

import json

import pytest
import torch
from servers import MODELS, eventually
from sglang.srt import runtime_context
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import (
    _build_mha_mla_host_pool,
    _mha_host_inputs,
)
from sglang.srt.mem_cache.pool_host import dsa
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

import kvferry
from kvferry.sglang.hicache import KvFerryStorage

PAGE, LAYERS, HEADS = 4, 4, 4
KEYS = ["a", "b", "c"]
WRITTEN, READ = [5, 1, 3], [2, 6, 0]
LAYOUTS = ["layer_first", "page_first", "page_first_direct", "page_head"]
POOL = {"size": 8 * PAGE, "page_size": PAGE, "device": "cpu", "enable_memory_saver": False}


def server(*flags):
    """The settings of a scheduler, while the result is entered."""
    load_plugins()
    arguments = ["--model-path", str(MODELS / "llama"), "--device", "cpu", "--dtype", "float32"]
    arguments += ["--attention-backend", "torch_native", *flags]
    ranks = runtime_context.SpawnRanks(world_rank=0)
    options = prepare_server_args(arguments)
    options.resolve_once()
    context = runtime_context.create_context(options, role="scheduler", ranks=ranks)
    return runtime_context.use_context(context)


CACHING = ("--enable-hierarchical-cache", "--hicache-storage-backend", "dynamic")


@pytest.fixture
def attach(tmp_path, monkeypatch):
    """Attaches pools to a storage object as SGLang does. All share one folder."""
    store = {"kind": "offload", "size": "16MiB", "load_timeout": "1m"}
    store["disk"] = {"path": str(tmp_path / "kv"), "size": "64MiB"}
    (tmp_path / "config.json").write_text(json.dumps({"connectors": [store]}))
    monkeypatch.setenv("KVFERRY_CONFIG", str(tmp_path / "config.json"))
    attached = []

    def attach(kv, tp=(0, 1), pp=(0, 1), cp=1, is_mla=False, interface_v1=1, **others):
        extra = {"interface_v1": interface_v1}
        config = HiCacheStorageConfig(
            *tp, *pp, 0, cp, is_mla, False, False, "m", extra_config=extra
        )
        attached.append(storage := KvFerryStorage(config, {}))
        storage.register_mem_pool_host(kv)
        for name, pool in {"kv": kv, **others}.items():
            storage.register_mem_host_pool_v2(pool, PoolName(name))
        storage.on_host_pools_registered()
        return storage

    with server(*CACHING):
        yield attach
    for storage in attached:
        storage.close()


def on_host(pool, layout):
    options = {"host_to_device_ratio": 2, "allocator_type": "default", "pool_label": "kv"}
    return _build_mha_mla_host_pool(pool=pool, page_size=pool.page_size, layout=layout, **options)


def mha(layout, heads=HEADS, layers=range(LAYERS), dtype=torch.float32, **options):
    shape = {"head_num": heads, "head_dim": 8, "layer_num": len(layers), "dtype": dtype}
    stage = {"start_layer": layers.start, "end_layer": layers.stop}
    return on_host(memory_pool.MHATokenToKVPool(**POOL, **shape, **stage, **options), layout)


LATENT = {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "layer_num": LAYERS, "dtype": torch.float32}


def mla(layout):
    return on_host(memory_pool.MLATokenToKVPool(**POOL, **LATENT), layout)


def slots(pages, size=PAGE):
    return torch.tensor([page * size + token for page in pages for token in range(size)])


def cell(pool, buffer, layer, slot):
    """One token's heads, where SGLang's copy kernels put them."""
    page, token = divmod(slot, PAGE)
    return {
        "layer_first": lambda: buffer[layer, slot],
        "page_first": lambda: buffer[slot, layer],
        "page_first_direct": lambda: buffer[page, layer, token],
        "page_head": lambda: buffer[page, :, token, layer],
    }[pool.layout]()


def buffers(pool):
    return [pool.k_buffer, pool.v_buffer] if hasattr(pool, "head_num") else [pool.kv_buffer]


def contents(pool, pages):
    """For K and V, or the latent, `[layer, token, head, dim]`."""

    def of_layer(buffer, layer):
        return torch.stack([cell(pool, buffer, layer, slot) for slot in slots(pages).tolist()])

    layers = range(pool.layer_num)
    return [torch.stack([of_layer(it, layer) for layer in layers]) for it in buffers(pool)]


def randomise(*tensors):
    for seed, tensor in enumerate(tensors):
        generator = torch.Generator().manual_seed(seed)
        tensor.copy_(torch.randint(1, 250, tensor.shape, generator=generator))


def await_disk(storage, blocks):
    def saved():
        stats = storage.store.stats()
        return sum(it.value for it in stats if it.name.endswith("disk_saved_blocks_total"))

    eventually(saved, blocks)


def written(storage):
    pool = storage.pools["kv"]
    randomise(*buffers(pool))
    assert storage.batch_set_v1(KEYS, slots(WRITTEN)) == [True] * 3
    await_disk(storage, 3)
    return contents(pool, WRITTEN)


def assert_reads(storage, expected):
    pool = storage.pools["kv"]
    for buffer in buffers(pool):
        buffer.zero_()
    assert storage.batch_exists([*KEYS, "d"]) == 3
    assert storage.batch_get_v1([*KEYS, "d"], slots([*READ, 7])) == [True] * 3 + [False]
    for found, wanted, buffer in zip(contents(pool, READ), expected, buffers(pool), strict=True):
        assert torch.equal(found, wanted)
        assert buffer.count_nonzero() == wanted.numel()


def assert_misses(storage):
    assert storage.batch_exists(KEYS) == 0
    assert storage.batch_get_v1(KEYS, slots(READ)) == [False] * 3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pages_of_any_layout_serve_every_layout_and_every_finer_split(attach, layout):
    whole = written(attach(mha(layout)))
    for other in LAYOUTS:
        assert_reads(attach(mha(other)), whole)
        part = mha(other, heads=2, layers=range(2, 4))
        assert_reads(attach(part, tp=(1, 2), pp=(1, 2)), [it[2:, :, 2:] for it in whole])


def test_a_rank_never_gets_the_heads_or_layers_of_another(attach):
    quarter = {"heads": 2, "layers": range(2)}
    own = written(attach(mha("page_first", **quarter), tp=(0, 2), pp=(0, 2)))
    assert_reads(attach(mha("page_first", **quarter), tp=(0, 2), pp=(0, 2)), own)
    assert_misses(attach(mha("page_first", **quarter), tp=(1, 2), pp=(0, 2)))
    assert_misses(attach(mha("page_first", heads=2, layers=range(2, 4)), tp=(0, 2), pp=(1, 2)))
    # A hybrid model's pool does not say which of its stage's layers it has.
    assert_misses(attach(mha("page_first", heads=2, layers=range(1)), tp=(0, 2), pp=(1, 2)))
    assert_misses(attach(mha("page_first")))


def test_an_fp8_cache_gets_only_its_own_pages(attach):
    written(attach(mha("page_first", dtype=torch.bfloat16)))
    eights = attach(mha("page_first", dtype=torch.float8_e4m3fn))
    assert_misses(eights)
    assert_reads(attach(mha("layer_first", dtype=torch.float8_e4m3fn)), written(eights))


def test_values_may_be_narrower_than_keys(attach):
    whole = written(attach(mha("page_first", v_head_dim=4)))
    assert_reads(attach(mha("page_first_direct", v_head_dim=4)), whole)


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_latents_serve_every_layout_and_tp_size(attach, layout):
    whole = written(attach(mla(layout), tp=(0, 2), is_mla=True))
    for other, tp in zip(LAYOUTS[:3], [(0, 1), (1, 2), (3, 4)], strict=True):
        assert_reads(attach(mla(other), tp=tp, is_mla=True), whole)


def test_a_sparse_models_pages_hit_only_with_their_indexers_keys(attach):
    def sparse(layout):
        shape = {"size": 512, "page_size": 64, "index_head_dim": 128, "kv_cache_dim": 24}
        pool = memory_pool.DSATokenToKVPool(**POOL | shape, **LATENT)
        kv = on_host(pool, layout)
        indexer = dsa.DSAIndexerPoolHost(dsa.make_dsa_indexer_pool_decl(pool), kv)
        return attach(kv, is_mla=True, indexer=indexer), indexer.index_k_with_scale_buffer

    def order(pages):
        return [PoolTransfer(PoolName.INDEXER, slots(pages, 64), keys=KEYS[:2])]

    (writer, source), (reader, target) = sparse("page_first"), sparse("layer_first")
    randomise(source)
    assert all(writer.batch_set_v1(KEYS, slots(WRITTEN, 64)))
    assert writer.batch_set_v2(order(WRITTEN[:2])) == {"indexer": [True, True]}
    await_disk(writer, 5)
    assert reader.batch_exists_v2(KEYS, order(READ[:2])).kv_hit_pages == 2
    assert reader.batch_get_v2(order(READ[:2])) == {"indexer": [True, True]}
    assert torch.equal(target[:, READ[:2]], source[WRITTEN[:2], :, 0].transpose(0, 1))


def test_a_drafters_layer_in_the_models_pool_is_stored_with_it(attach):
    def packed(layout):
        shape = {"head_num": HEADS, "head_dim": 8, "dtype": torch.float32}
        pools = [memory_pool.MHATokenToKVPool(**POOL, **shape, layer_num=n) for n in (LAYERS, 1)]
        kind, buffer_info, options = _mha_host_inputs(pools[0], pools[1:])
        return attach(kind(buffer_info, 2, 0, PAGE, layout, **options))

    whole = written(packed("page_first"))
    assert len(whole[0]) == LAYERS + 1
    assert_reads(packed("layer_first"), whole)


def test_a_drafters_own_pool_may_come_late_and_is_then_part_of_every_hit(attach):
    (writer, source), (reader, target) = [
        (attach(mha(layout)), mha(layout, heads=2, layers=range(1))) for layout in LAYOUTS[:2]
    ]
    writer.register_mem_host_pool_v2(source, PoolName.DRAFT)
    reader.register_mem_host_pool_v2(target, PoolName.DRAFT)
    whole = written(writer)
    assert reader.batch_exists(KEYS) == 0
    randomise(*buffers(source))
    writer.batch_set_v2([PoolTransfer(PoolName.DRAFT, slots(WRITTEN), keys=KEYS)])
    await_disk(writer, 6)
    eventually(lambda: reader.batch_exists(KEYS), 3)
    assert_reads(reader, whole)
    reader.batch_get_v2([PoolTransfer(PoolName.DRAFT, slots(READ), keys=KEYS)])
    assert all(map(torch.equal, contents(target, READ), contents(source, WRITTEN)))


def test_what_cannot_be_stored_is_refused_by_name(attach, monkeypatch):
    def refused(cause, *pools, **options):
        with pytest.raises(kvferry.ConfigError, match=cause):
            attach(*pools, **options)

    plain = mha("page_first")
    refused("interface_v1", plain, interface_v1=0)
    refused("context parallelism", plain, cp=2)
    refused("`auxiliary_swa`", plain, auxiliary_swa=mha("page_first"))
    refused("`draft`", mla("page_first"), draft=plain, is_mla=True, tp=(0, 2))
    refused("page_unified", mha("page_unified"))
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", "1")
    refused("`kv`", mha("page_first"))
    with server():
        refused("from the start", plain)
    with server(*CACHING, "--enable-lora", "--max-lora-rank", "8", "--lora-target-modules", "all"):
        refused("--enable-lora", plain)
