"""Plain-torch stand-ins for the CUDA calls on the paths of disaggregation and HiCache.

The scheduler, the radix cache, the memory pools and the back ends stay stock.
"""

from unittest.mock import patch


def copy_rows(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for src, dst in zip(src_layers, dst_layers, strict=True):
        dst[dst_indices] = src[src_indices]


def load_layer(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for host, device in zip(src_ptrs, dst_ptrs, strict=True):  # host: [pages, layers, tokens, ...]
        device[dst_indices] = host[src_indices // page_size, layer_id, src_indices % page_size]


def store_layers(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    layers = len(src_ptrs) // len(dst_ptrs)  # every layer's K, then every layer's V
    for index, device in enumerate(src_ptrs):
        host = dst_ptrs[index // layers]
        host[dst_indices // page_size, index % layers, dst_indices % page_size] = device[
            src_indices
        ]


def read_window_pool(attend, backend, query, output, keys, values, slots, *args, **kwargs):
    """Stock torch attention writes a window layer at its pool's slots, but reads it at others."""
    if backend.use_sliding_window_kv_pool and kwargs["sliding_window_size"] is not None:
        slots = backend.token_to_kv_pool.translate_loc_from_full_to_swa(slots)
    return attend(backend, query, output, keys, values, slots, *args, **kwargs)


def extend_by_drafts(backend, batch):
    """Stock torch attention knows no drafts. A chain of them is an ordinary extension."""
    if batch.forward_mode.is_target_verify():
        batch.extend_prefix_lens = batch.seq_lens
        batch.extend_seq_lens = batch.seq_lens * 0 + batch.spec_info.draft_token_num


def attend_to_drafts(attend, backend, query, output, keys, values, slots, rows, _, *args, **kwargs):
    prefixes, extensions, *_ = args
    lengths = prefixes + extensions
    return attend(backend, query, output, keys, values, slots, rows, lengths, *args, **kwargs)


def register():
    import torch
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.mem_cache.pool_host import base, common, mha, mla
    from sglang.srt.mem_cache.pool_host import mamba as states
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from sglang_cpu_kernels import mamba

    def without_cuda(send, *args, **kwargs):
        empty = torch.empty
        with (
            patch("torch.empty", lambda *a, pin_memory=False, **k: empty(*a, **k)),
            patch.multiple(
                "torch.cuda", Event=torch.cpu.Event, current_stream=torch.cpu.current_stream
            ),
        ):
            return send(*args, **kwargs)

    prefill = "sglang.srt.disaggregation.prefill.SchedulerDisaggregationPrefillMixin"
    attention = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
    for name in ("_send_kv_chunk", "maybe_send_cached_prefix_chunk"):
        HookRegistry.register(f"{prefill}.{name}", without_cuda, HookType.AROUND)
    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        HookRegistry.register(f"{attention}.{name}", read_window_pool, HookType.AROUND)
    HookRegistry.register(f"{attention}.init_forward_metadata", extend_by_drafts, HookType.BEFORE)
    HookRegistry.register(
        f"{attention}._run_sdpa_forward_extend", attend_to_drafts, HookType.AROUND
    )
    # With none, a draft model keeps the attention that it has.
    drafts = "sglang.srt.speculative.draft_utils.DraftBackendFactory.create_draft_extend_backend"
    HookRegistry.register(drafts, lambda factory: None, HookType.REPLACE)
    mamba.register()
    # Data-parallel attention pads a rank's batch with requests of this length.
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda backend: 1

    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # Otherwise a host pool needs 10 GiB to stay free.
    common._cuda_host_register = lambda *args, **kwargs: None
    for pool in (mha, mla, states):
        pool.transfer_kv_direct = copy_rows
        pool.transfer_kv_per_layer_direct_pf_lf = load_layer
        pool.transfer_kv_all_layer_direct_lf_pf = store_layers
