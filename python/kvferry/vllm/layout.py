"""Says what vLLM's cache is as a whole, to the scheduler and to each rank."""

import os
import re
from dataclasses import replace
from pathlib import PurePath

import torch
from vllm.config import VllmConfig
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import resolve_none_hash_seed
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvferry import Cache, Slice, connectors
from kvferry.vllm.groups import tells_answer_from_prompt, translate_group
from kvferry.vllm.layers import translate_layers
from kvferry.vllm.parallel import Coordinates, count_ranks
from kvferry.vllm.settings import Settings

# Cache types whose pages are what their shape says, and so move between any two layouts.
_PLAIN_TYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")


class Instance(connectors.Instance):
    """What the scheduler and the ranks alike know of vLLM's cache."""

    def __init__(self, config: VllmConfig, cache: KVCacheConfig, settings: Settings) -> None:
        parallel = config.parallel_config
        self.ranks = count_ranks(parallel)
        self.groups = [translate_group(config, group) for group in cache.transfer_groups]
        self.hash_tokens = cache.hash_block_size or config.cache_config.block_size
        self.hashing = _hashing(config)
        self.elastic = settings.elastic
        # vLLM zeroes new blocks, and copies partial hits into them, before a step's first hook.
        cached = [group for group in self.groups if not group.rebuilt]
        hit_tokens = cache.cache_hit_alignment_tokens or self.hash_tokens
        copies = any(hit_tokens % group.tokens_per_block for group in cached)
        self.zeroes_before_step = cache.needs_kv_cache_zeroing or copies
        # Decode reruns the prompt's last token. A state that has absorbed it cannot, and a window
        # that has moved past it has freed the oldest token that it attends to.
        self.stops_short = any(group.recurrent or group.window is not None for group in self.groups)
        # A drafter that looks further ahead rewrites the KV of the last few tokens.
        self.withhold_tokens = max(int(self.stops_short), config.num_reprefillable_tokens)
        # After decoding, a state may lie in the block of an accepted draft, or lag behind a ring of
        # inputs. A window cannot be offered without the tokens that a drafter will rewrite.
        moves_state = config.speculative_config is not None or config.cache_config.use_replayssm
        # A stage other than the last learns only steps later which drafts were accepted.
        self.settles_states_late: bool = moves_state and parallel.pipeline_parallel_size > 1
        self.can_offer_decoded = not (
            (moves_state and any(group.recurrent for group in self.groups))
            or (self.stops_short and config.num_reprefillable_tokens)
            or tells_answer_from_prompt(cache)
        )


def _hashing(config: VllmConfig) -> str:
    """Stores share blocks only where this is equal. Users' disks have it, so it must stay."""
    settings = {
        "--prefix-caching-hash-algo": config.cache_config.prefix_caching_hash_algo,
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED"),
        "lookahead": config.num_hash_lookahead_tokens or None,
    }
    return " ".join(f"{name}={value}" for name, value in settings.items() if value is not None)


def has_random_hashes(config: VllmConfig) -> bool:
    function = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
    return bool(resolve_none_hash_seed(function) != resolve_none_hash_seed(function))


def preferred(config: VllmConfig) -> str | None:
    """Head-major pages, which unequal TP cuts at every head rather than at every token.

    MLA has one head. Packed pages move only between equal layouts, so theirs is left as it is.
    """
    if config.model_config is None or config.model_config.use_mla:
        return None
    return "LBHNC" if config.cache_config.cache_dtype in _PLAIN_TYPES else None


def describe(
    config: VllmConfig,
    cache: KVCacheConfig,
    settings: Settings,
    tensors: dict[str, torch.Tensor],
    coordinates: Coordinates,
) -> Cache:
    parallel = config.parallel_config
    own_tokens = Slice(
        coordinates.dcp_rank,
        parallel.decode_context_parallel_size,
        parallel.cp_kv_cache_interleave_size,
    )
    groups = [
        replace(
            translate_group(config, group),
            layers=translate_layers(config, group, tensors),
            slice=own_tokens if group.dcp_sharded and own_tokens.ranks > 1 else None,
        )
        for group in cache.transfer_groups
    ]
    return Cache(
        settings.model_name or _model_name(config.model_config.model),
        groups,
        tp_rank=coordinates.tp_rank,
        tp_size=parallel.tensor_parallel_size,
        elastic=settings.unpinned,
    )


def _model_name(source: str) -> str:
    """The same for a model on the hub, in the hub's cache, and in a folder of its name."""
    cached = re.search(r"/models--(?:[^/]+?--)?([^/]+)/snapshots/", source)
    return cached[1] if cached else PurePath(source).name
