"""The mock model's rarer layers. vLLM's own modules describe the rings and the compressed caches.

Those are imported only when a test asks for them, which takes seconds.
"""

import importlib
from dataclasses import replace
from types import SimpleNamespace

import torch
from vllm.config import set_current_vllm_config
from vllm.v1.attention.backends.mla import indexer
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, HiddenStateCacheSpec
from vllm.v1.worker.utils import AttentionGroup, customize_attention_spec, select_common_block_size

HEADS, HEAD_SIZE, WINDOW = 2, 4, 32
# A ring has the rows of a pool of so many tokens until the last of them comes.
POOL = 4
STEP5_ROW_BYTES = 1024
# Most tests have blocks that are smaller than a sparse kernel would take.
SMALLEST_PAGE_TOKENS = 64


def _of_model(module):
    return importlib.import_module(f"vllm.models.{module}")


def _dense(config, head_size=HEAD_SIZE):
    return AttentionSpec(
        block_size=config.cache_config.block_size,
        num_kv_heads=max(1, HEADS // config.parallel_config.tensor_parallel_size),
        head_size=head_size,
        dtype=torch.float32,
    )


def _deepseek_ring(config, name):
    _of_model("deepseek_v41.compressor").CompressorStateCache(HEAD_SIZE, torch.float32, name)


def _glm_ring(config, name):
    _of_model("glm5next.common.attention").Glm5NextTailCache(
        head_dim=HEAD_SIZE,
        dtype=torch.bfloat16,
        prefix=name,
        cache_config=config.cache_config,
        index_kpool=POOL,
    )


def _hy_ring(config, name):
    cache = _of_model("hy_v4_flash.common.indexpool_cache").IndexPoolCache
    cache(name, config.cache_config, POOL, tail=True)


def _qwen_cache(class_name):
    return lambda config, name: getattr(_of_model("qwen4_exp.common.qsa_indexer"), class_name)(
        head_size=HEAD_SIZE,
        dtype=torch.bfloat16,
        cache_config=config.cache_config,
        prefix=name,
        vllm_config=config,
        compress_ratio=POOL,
    )


def _step5_ring(config, name):
    """It is as large as a page of its attention layer, which has 512 bytes a head and token."""
    layers = config.compilation_config.static_forward_context
    main = managers.FullAttentionManager.layer_config(_dense(config, head_size=64))
    layers[f"{name}.main"] = SimpleNamespace(get_kv_cache_config=lambda _: main)
    _of_model("step5.common.csa_tail_ring").Step5CSATailRing(
        prefix=name,
        main_layer_name=f"{name}.main",
        num_speculative_tokens=config.num_speculative_tokens,
        static_forward_context=layers,
    )


def _kimi_indexer(config, name):
    _of_model("kimi_k3.common.dsa_cache").KimiK3IndexerCache(
        head_dim=132, dtype=torch.uint8, prefix=name, cache_config=config.cache_config
    )


def _deepseek_v4(class_name, ratio, cache_dtype, backend=None, **fields):
    """The class's own spec and binding, without the weights and kernels that it would build."""

    def add(config, name):
        real = getattr(_of_model("deepseek_v4.attention"), class_name)
        cache = SimpleNamespace(block_size=config.cache_config.block_size, cache_dtype=cache_dtype)
        layer = SimpleNamespace(
            cache_config=cache,
            compress_ratio=ratio,
            kv_cache_dtype=cache_dtype,
            backend_cls=_of_model("deepseek_v4.sparse_mla").DeepseekV4FlashMLABackend,
            **fields,
        )
        layer.get_kv_cache_config = lambda _: real.get_kv_cache_config(layer, layer)
        layer.get_attn_backend = lambda: backend or real.get_attn_backend(layer)
        layer.bind_kv_cache = lambda pages: real.bind_kv_cache(layer, pages)
        config.compilation_config.static_forward_context[name] = layer

    return add


def _v4_indexer(*args):
    return _deepseek_v4("DeepseekV4IndexerCache", *args, head_dim=132, dtype=torch.uint8)


# Each puts its layer into the config's forward context.
_MODULES = {
    "deepseek_ring": _deepseek_ring,
    "glm_ring": _glm_ring,
    "hy_ring": _hy_ring,
    "qwen_ring": _qwen_cache("QSARawKeyCache"),
    "qwen_pools": _qwen_cache("QSACompressedKeyCache"),
    "step5_ring": _step5_ring,
    "kimi_indexer": _kimi_indexer,
    "v4_c4": _deepseek_v4("DeepseekV4Attention", 4, "fp8_ds_mla", head_dim=512),
    "v4_c128": _deepseek_v4("DeepseekV4Attention", 128, "fp8_ds_mla", head_dim=512),
    "v4_indexer": _v4_indexer(4, "fp8_ds_mla"),
    "v4_unpadded_indexer": _v4_indexer(4, "auto"),
    "v41_indexer": _v4_indexer(2, "auto", indexer.DeepseekV41IndexerBackend),
}
_POLICIES = {
    "sinks": (managers.SinkFullAttentionManager, {"sink_len": 32}),
    "rswa": (managers.RSWAManager, {"rswa_window": WINDOW}),
    "dflash": (managers.DFlashSlidingWindowManager, {"sliding_window": WINDOW}),
    "replayed": (managers.SlidingWindowManager, {"sliding_window": WINDOW, "bounded_replay": True}),
    "rebuilt": (managers.SlidingWindowManager, {"sliding_window": 8, "rebuilt_by_replay": True}),
}


def _is_mappable(spec):
    return spec.tokens_per_state > 1 or not spec.uses_slot_mapping


def bind_pages(modules, cache_config, tensors):
    """Shows layers their kernels' pages, as vLLM does. Returns how, where a block has several."""
    views = {}
    for index, group in enumerate(cache_config.kv_cache_groups):
        for name, spec in group.kv_cache_specs.items():
            if _is_mappable(spec) and hasattr(modules[name], "bind_kv_cache"):
                backend, tokens = modules[name].get_attn_backend(), spec.block_size
                if tokens > SMALLEST_PAGE_TOKENS:
                    tokens = select_common_block_size(tokens, [backend], [spec], [[name]])
                mapping = AttentionGroup(backend, [name], spec, index, tokens)
                pages = mapping.map_kv_cache_to_kernel_blocks(tensors[name])
                modules[name].bind_kv_cache(pages)
                if tokens < spec.block_size:
                    views[name] = (pages, mapping.kernel_block_stride)
    return views


def layer_config(config, name, kind):
    """`None` for a kind that is not one of these."""
    if kind in _MODULES:
        layers = config.compilation_config.static_forward_context
        if name not in layers:
            with set_current_vllm_config(config):
                _MODULES[kind](config, name)
        layer = layers[name].get_kv_cache_config(config)
        if _is_mappable(layer.spec):
            spec = customize_attention_spec(layers[name].get_attn_backend(), layer.spec, name)
            return replace(layer, spec=spec)
        return layer
    if kind in _POLICIES:
        manager, params = _POLICIES[kind]
        return manager.layer_config(_dense(config), **params)
    if kind == "wide_rebuilt":
        manager, params = _POLICIES["rebuilt"]
        wide = replace(_dense(config), block_size=2 * config.cache_config.block_size)
        return manager.layer_config(wide, **params)
    if kind == "hidden":
        states = HiddenStateCacheSpec(
            block_size=config.cache_config.block_size,
            num_kv_heads=3,
            head_size=HEAD_SIZE,
            dtype=torch.float32,
        )
        return managers.FullAttentionManager.layer_config(states)
    return None


def _cells(values, heads, row_bytes):
    """Bytes `[heads, tokens, row]`, since a bfloat16 could not hold a value."""
    byte = torch.arange(row_bytes)
    rows = values.long()[:, None] // 256 ** (byte % 3) + byte
    return (rows + 7 * heads[:, None, None]).to(torch.uint8)


def turn_ring(page, layer, own_heads, values, start):
    """Checks the rows of the pool that is open at `start`, and writes those of the step."""
    rows, heads = page.view(torch.uint8), torch.arange(len(page))
    if layer.get_attn_backend().get_name() == "STEP5_CSA_TAIL_RING":
        rows, heads = rows.view(1, -1, STEP5_ROW_BYTES), own_heads[:1]
    capacity, cells = rows.shape[1], _cells(values, heads, rows.shape[2])
    read = torch.arange(start - start % POOL, start)
    assert torch.equal(rows[:, read % capacity], cells[:, read])
    written = torch.arange(max(start, len(values) - capacity), len(values))
    rows[:, written % capacity] = cells[:, written]


def pool(cache, values, table, start):
    """A row for each whole pool, which its last token writes."""
    rows, ends = cache.view(torch.uint8), torch.arange(len(values) // POOL)
    blocks, slots = torch.tensor(table)[ends // rows.shape[2]], ends % rows.shape[2]
    cells = _cells(values[POOL - 1 :: POOL], torch.arange(1), rows.shape[3])[0]
    old = start // POOL
    assert torch.equal(rows[blocks[:old], 0, slots[:old]], cells[:old])
    rows[blocks[old:], 0, slots[old:]] = cells[old:]
