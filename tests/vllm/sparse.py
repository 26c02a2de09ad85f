"""The mock model's packed layers, whose pages lie as those of vLLM's sparse MLA models do.

A "pooled" layer is an indexer with a row for every four tokens. An "unknown" one has the rows of
DeepSeek-V4, of which the adapter says nothing.
"""

from types import SimpleNamespace

import torch
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import (
    DS_MLA_STATE_CONTENT_BYTES,
    MLAAttentionSpec,
    SparseCacheRole,
)


def _latent(cache_dtype, **spec):
    row = {"state_content_bytes": DS_MLA_STATE_CONTENT_BYTES[cache_dtype]}
    return {"head_size": 576, "cache_dtype_str": cache_dtype} | row | spec


def _indexer(row_bytes, **spec):
    return {"head_size": row_bytes, "cache_role": SparseCacheRole.INDEXER} | spec


KINDS = {
    "fp8_latent": _latent("fp8_ds_mla"),
    "fp4_latent": _latent("nvfp4_ds_mla"),
    "unknown": _latent("fp8_ds_mla", state_content_bytes=584, model_version="deepseek_v4"),
    "fp8_indexer": _indexer(132),
    "fp4_indexer": _indexer(68),
    "pooled": _indexer(132, tokens_per_state=4),
}
# By the bytes in a row: those of them that lie at the page's end.
SCALE_BYTES = {656: 0, 352: 0, 584: 8, 132: 4, 68: 4}


def layer_config(kind, **spec):
    latent = {"num_kv_heads": 1, "max_tp_shards": 1, "dtype": torch.uint8}
    return FullAttentionManager.layer_config(MLAAttentionSpec(**latent | KINDS[kind] | spec))


def name_back_ends(config, layers):
    for index, kind in enumerate(layers):
        if kind in KINDS:
            is_indexer = "cache_role" in KINDS[kind]
            backend = DeepseekV32IndexerBackend if is_indexer else FlashMLASparseBackend
            layer = SimpleNamespace(get_attn_backend=lambda backend=backend: backend)
            config.compilation_config.static_forward_context[f"layers.{index}.mixer"] = layer


def attend(cache, spec, values, blocks, slots, is_new):
    """Has an entry for each of the rank's own tokens. The last one of a row writes it."""
    _, _, rows, row_bytes = cache.shape
    ends_row = (slots + 1) % spec.tokens_per_state == 0
    values, blocks, slots, is_new = (each[ends_row] for each in (values, blocks, slots, is_new))
    row, byte = slots[:, None] // spec.tokens_per_state, torch.arange(row_bytes)
    scale_bytes = SCALE_BYTES[row_bytes]
    key_bytes = row_bytes - scale_bytes
    in_scales = rows * key_bytes + row * scale_bytes + byte - key_bytes
    offsets = torch.where(byte < key_bytes, row * key_bytes + byte, in_scales)
    cells = (values.long()[:, None] // 256 ** (byte % 3) + byte).to(torch.uint8)
    pages = cache[:, 0].view(len(cache), -1)
    assert torch.equal(pages[blocks[~is_new, None], offsets[~is_new]], cells[~is_new])
    pages[blocks[is_new, None], offsets[is_new]] = cells[is_new]
