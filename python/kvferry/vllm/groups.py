"""Says which tokens each of vLLM's cache groups keeps, by its spec and its manager."""

from dataclasses import replace

from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    MambaSpec,
    MLAAttentionSpec,
)

from kvferry import Group
from kvferry.vllm.settings import config_error

_NULL_BLOCK = 0


def check_offloadable(config: VllmConfig, cache: KVCacheConfig) -> None:
    """Offload counts on a step's blocks being written by its end, and then freed one by one."""
    has_stages = config.parallel_config.pipeline_parallel_size > 1
    if config.use_replayssm_trackers and (has_stages or not config.speculative_config):
        raise config_error("this form of --use-replayssm writes its states too late to offload")
    for group in cache.transfer_groups:
        if group.prefix_replay_tokens:
            raise config_error("a model that replays its window cannot offload yet")
        if group.manager_cls is managers.ChunkedLocalAttentionManager:
            raise config_error("a model with chunked local attention cannot offload yet")


def translate_group(group: KVCacheGroup) -> Group:
    for spec in group.distinct_specs:
        # A subclass may mean anything by its page, so only these very classes are known.
        if type(spec) not in (AttentionSpec, MLAAttentionSpec, MambaSpec):
            raise config_error(f"the cache spec {type(spec).__name__} is not supported")
        if not isinstance(spec.tokens_per_state, int):
            raise config_error("a cache with several states for each token is not supported")
    full = Group([], group.block_size, null_block=_NULL_BLOCK)
    match group.manager_cls:
        case managers.FullAttentionManager:
            return full
        case managers.SlidingWindowManager | managers.DFlashSlidingWindowManager:
            return replace(full, window=max(1, group.sliding_window_reach))
        case managers.ChunkedLocalAttentionManager:
            return replace(full, window=group.manager_config.params.attention_chunk_size - 1)
        case managers.MambaManager:
            return replace(full, recurrent=True)
    raise config_error(f"the cache manager {group.manager_cls.__name__} is not supported")
