"""Says which tokens each of vLLM's cache groups keeps, by its spec and its manager."""

from dataclasses import replace

from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import resolve_dcp_kv_block_size
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from kvferry import Group
from kvferry.vllm.settings import config_error

_NULL_BLOCK = 0
# No sequence is longer, so a ring's one block is always the first of its table.
_RING_TOKENS = 2**31
# A subclass may mean anything by its page, so only these very classes are known. They go by name,
# since importing a model's module loads its kernels.
_SPECS = {
    "vllm.v1.kv_cache_interface.AttentionSpec",
    "vllm.v1.kv_cache_interface.MLAAttentionSpec",
    "vllm.v1.kv_cache_interface.HiddenStateCacheSpec",
    "vllm.v1.kv_cache_interface.MambaSpec",
    "vllm.models.kimi_k3.common.dsa_cache.SelfAddressedMLASpec",
}


def translate_group(config: VllmConfig, group: KVCacheGroup) -> Group:
    """It has no layers yet."""
    for spec in group.distinct_specs:
        if f"{type(spec).__module__}.{type(spec).__qualname__}" not in _SPECS:
            raise config_error(f"the cache spec {type(spec).__name__} is not supported")
        if not isinstance(spec.tokens_per_state, int):
            raise config_error("a cache with several states for each token is not supported")
    # vLLM's block size counts one rank's tokens, and a table's entry is a block on every rank.
    tokens = resolve_dcp_kv_block_size(group, config.parallel_config.decode_context_parallel_size)
    full = Group([], tokens, null_block=_NULL_BLOCK)
    match group.manager_cls:
        # Sinks come from the weights and are in no table. R-SWA frees only generated tokens.
        case (
            managers.FullAttentionManager | managers.SinkFullAttentionManager | managers.RSWAManager
        ):
            return full
        case managers.SlidingWindowManager | managers.DFlashSlidingWindowManager:
            window = max(1, group.sliding_window_reach)
            return replace(full, window=window, rebuilt=not group.prefix_cacheable)
        case managers.ChunkedLocalAttentionManager:
            chunk = group.manager_config.params.attention_chunk_size
            return replace(full, window=chunk - 1, chunked=True)
        case managers.MambaManager:
            return replace(full, recurrent=True)
        case managers.CircularBufferManager:
            return replace(full, tokens_per_block=_RING_TOKENS, recurrent=True, rebuilt=True)
    raise config_error(f"the cache manager {group.manager_cls.__name__} is not supported")


def tells_answer_from_prompt(cache: KVCacheConfig) -> bool:
    """Whether a generated token's KV is other than it would be as part of a later prompt."""
    return any(group.manager_cls is managers.RSWAManager for group in cache.transfer_groups)


def check_offloadable(config: VllmConfig, cache: KVCacheConfig) -> None:
    """Offload counts on a step's blocks being written by its end, and known by their tokens."""
    has_stages = config.parallel_config.pipeline_parallel_size > 1
    if config.use_replayssm_trackers and (has_stages or not config.speculative_config):
        raise config_error("this form of --use-replayssm writes its states too late to offload")
    if tells_answer_from_prompt(cache):
        raise config_error(
            "a model with R-SWA cannot offload, since an answer's KV is not that of a prompt with "
            "the same tokens"
        )
