"""Says what vLLM's cache groups and layers are. Their tensors' strides are read in Rust."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import resolve_none_hash_seed
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    KVQuantMode,
    MambaSpec,
    MLAAttentionSpec,
)

from kvferry import Attention, Cache, Group, Layer, connectors
from kvferry.vllm.settings import Settings, config_error

_NULL_BLOCK = 0
# Cache types whose pages are what their shape says, and so move between any two layouts.
_PLAIN_TYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")


@dataclass(frozen=True, eq=False, kw_only=True)
class Mamba(Layer):
    """A layer's states, packed one after another into pages `[blocks, 1, 1, bytes]`."""

    kind = "packed"

    mixer: str
    """The name of vLLM's back end for the layer."""
    states: list[tuple[str, int, tuple[int, ...]]]
    """Each state's element type, element size and shape."""
    alignment_bytes: int
    conv_channels_first: bool
    one_group: bool
    """Whether Mamba2's B and C have one group, which every rank then holds whole."""
    householders: int | None = None
    """The steps that a gated delta product takes for each token. Its mixer says `GDN_ATTN`."""

    @property
    def projections(self) -> list[tuple[str, int, bool]] | None:
        """What lies side by side in this rank's conv state, or `None` if it is not understood.

        Each has a label, its channels, and whether every rank holds all of them.
        """
        axis = 0 if self.conv_channels_first else 1
        match self.mixer, [tuple(shape) for _, _, shape in self.states]:
            case "LINEAR", [(_, _, _)]:
                return []
            case "SHORT_CONV", [(_, _) as conv]:
                return [("conv", conv[axis], False)]
            case "GDN_ATTN", [(_, _) as conv, (heads, head_size, _)] if self.householders:
                return _delta_product(conv[axis], heads * head_size, self.householders)
            case "MAMBA2" | "GDN_ATTN", [(_, _) as conv, (heads, head_size, _)]:
                values = heads * head_size
                half, odd = divmod(conv[axis] - values, 2)
                if half < 0 or odd:
                    return None
                if self.mixer == "GDN_ATTN":
                    return [
                        ("conv.q", half, False),
                        ("conv.k", half, False),
                        ("conv.v", values, False),
                    ]
                shared = self.one_group
                return [
                    ("conv.x", values, False),
                    ("conv.b", half, shared),
                    ("conv.c", half, shared),
                ]
        return None


def _delta_product(channels: int, values: int, steps: int) -> list[tuple[str, int, bool]] | None:
    """A value for each step, a key for each step and one query, each sharded by itself."""
    keys, rest = divmod(channels - steps * values, steps + 1)
    if keys <= 0 or rest:
        return None
    # Released peers take it for a delta net. They cut equal thirds rightly, under these labels.
    if steps == 1 and keys == values:
        return [(label, keys, False) for label in ("conv.q", "conv.k", "conv.v")]
    return [
        *((f"conv.v{step}", values, False) for step in range(steps)),
        *((f"conv.k{step}", keys, False) for step in range(steps)),
        ("conv.q", keys, False),
    ]


class Instance(connectors.Instance):
    """What the scheduler and the ranks alike know of vLLM's cache."""

    def __init__(self, config: VllmConfig, cache: KVCacheConfig, settings: Settings) -> None:
        parallel = config.parallel_config
        for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
            if getattr(parallel, name) > 1:
                raise config_error(f"context parallelism is not supported yet; set {name} to 1")
        self.ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        self.groups = [_group(group) for group in cache.transfer_groups]
        self.hash_tokens = cache.hash_block_size or config.cache_config.block_size
        self.hashing = _hashing(config)
        self.elastic = settings.elastic
        # vLLM zeroes new blocks, and copies partial hits into them, before a step's first hook.
        copies = any(group.tokens_per_block > self.hash_tokens for group in self.groups)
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


def _group(group: KVCacheGroup) -> Group:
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


def describe(
    config: VllmConfig,
    cache: KVCacheConfig,
    settings: Settings,
    tensors: dict[str, torch.Tensor],
    tp_rank: int,
) -> Cache:
    groups = []
    for group in cache.transfer_groups:
        layers: dict[int, Layer] = {}
        for name, spec in group.kv_cache_specs.items():
            layer = _mamba if isinstance(spec, MambaSpec) else _attention
            # A layer that shares another's KV has the same tensor, which moves once.
            layers.setdefault(tensors[name].data_ptr(), layer(config, name, spec, tensors[name]))
        groups.append(replace(_group(group), layers=list(layers.values())))
    return Cache(
        settings.model_name or _model_name(config.model_config.model),
        groups,
        tp_rank=tp_rank,
        tp_size=config.parallel_config.tensor_parallel_size,
        elastic=settings.unpinned,
    )


def _model_name(source: str) -> str:
    """The same for a model on the hub, in the hub's cache, and in a folder of its name."""
    cached = re.search(r"/models--(?:[^/]+?--)?([^/]+)/snapshots/", source)
    return cached[1] if cached else PurePath(source).name


def _attention(config: VllmConfig, name: str, spec: AttentionSpec, tensor: torch.Tensor) -> Layer:
    tp_size = config.parallel_config.tensor_parallel_size
    shards = spec.max_tp_shards or (spec.num_kv_heads == 1 and _kv_heads(config)) or tp_size
    dtype = str(spec.dtype).removeprefix("torch.")
    if spec.kv_quant_mode != KVQuantMode.NONE:
        dtype = re.sub("^fp8$", "fp8_e4m3", config.cache_config.cache_dtype)
    return Attention(
        name,
        tensor,
        replicas=max(1, tp_size // shards),
        dtype=dtype,
        tokens_per_cell=spec.tokens_per_state,
        opaque=_packing(config, name, spec, tensor),
    )


def _kv_heads(config: VllmConfig) -> int | None:
    """The KV heads over all ranks, if every layer is known to have the same number.

    Otherwise no rank is taken for another's replica, which at worst refuses an unequal peer.
    """
    draft = getattr(config.speculative_config, "draft_model_config", None)
    counts: set[Any] = set()
    for model in filter(None, (config.model_config, draft)):
        counts.add(model.get_total_num_kv_heads())
        for key, value in vars(model.hf_text_config).items():
            per_layer = re.search("(key_value|kv)_heads|block_configs|per_layer_config", key)
            if per_layer and value:
                counts.add(value if isinstance(value, int) else None)
    return counts.pop() if len(counts) == 1 else None


def _packing(
    config: VllmConfig, name: str, spec: AttentionSpec, tensor: torch.Tensor
) -> str | None:
    """Names the kernel, if it may keep a token's bytes elsewhere than the page's shape says."""
    latent = isinstance(spec, MLAAttentionSpec)
    if tensor.is_cpu and not latent and hasattr(torch.ops._C, "cpu_attn_reshape_and_cache"):
        amx = torch.cpu._is_amx_tile_supported()
        return f"CPU_ATTN {torch.backends.cpu.get_cpu_capability()}{' AMX' if amx else ''}"
    # An indexer's bytes, for one, have their scales at the page's end.
    raw_bytes = spec.dtype == torch.uint8 and spec.kv_quant_mode == KVQuantMode.NONE
    if raw_bytes or spec.num_head_slots or spec.state_content_bytes or spec.cache_role == "indexer":
        layer = config.compilation_config.static_forward_context.get(name)
        if not layer:
            return type(spec).__name__
        backend = str(layer.get_attn_backend().get_name())
        # FlashInfer swizzles NVFP4's V scales on SM100 alone. Those pages keep the released name.
        if spec.kv_quant_mode.is_nvfp4 and not getattr(layer.impl, "nvfp4_trtllm", True):
            return f"{backend} with linear V scales"
        return backend
    return None


def _mamba(config: VllmConfig, name: str, spec: MambaSpec, tensor: torch.Tensor) -> Layer:
    model = config.model_config.hf_text_config
    return Mamba(
        name,
        tensor,
        replicas=config.parallel_config.tensor_parallel_size if spec.tp_replicated else 1,
        mixer=spec.mamba_type.name,
        states=[
            (str(dtype).removeprefix("torch."), dtype.itemsize, shape)
            for dtype, shape in zip(spec.dtypes, spec.shapes, strict=True)
        ],
        alignment_bytes=spec.state_alignment,
        conv_channels_first=is_conv_state_dim_first(),
        one_group=getattr(model, "mamba_n_groups", getattr(model, "n_groups", None)) == 1,
        householders=getattr(model, "gdp_num_householder", None),
    )
