"""Says what lies in the pages of vLLM's layers. Their tensors' strides are read in Rust."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    HiddenStateCacheSpec,
    KVCacheGroup,
    KVQuantMode,
    MambaSpec,
    MLAAttentionSpec,
)

from kvferry import Attention, Layer, State
from kvferry.vllm.settings import config_error

# The back ends of indexers that every rank computes whole, though their specs do not say so.
_REPLICATED = ("KPOOL_TAIL", "HYV4_FLASH_INDEXPOOL_TAIL", "QWEN4_EXP_QSA_INDEXER")
# These have pages of 256 tokens on every GPU, and released peers name their blocks as one page.
_DEEPSEEK_V4 = ("DEEPSEEK_V4_INDEXER", "FLASHMLA_SPARSE_DSV4", "FLASHINFER_MLA_SPARSE_DSV4")
_STEP5_ROW_BYTES = 1024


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


def translate_layers(
    config: VllmConfig, group: KVCacheGroup, tensors: dict[str, torch.Tensor]
) -> list[Layer]:
    layers: dict[int, Layer] = {}
    is_ring = group.manager_cls is CircularBufferManager
    for name, spec in group.kv_cache_specs.items():
        layer = _ring if is_ring else _mamba if isinstance(spec, MambaSpec) else _attention
        # A layer that shares another's KV has the same tensor, which moves once.
        layers.setdefault(tensors[name].data_ptr(), layer(config, name, spec, tensors[name]))
    return list(layers.values())


def _attention(config: VllmConfig, name: str, spec: AttentionSpec, tensor: torch.Tensor) -> Layer:
    dtype = str(spec.dtype).removeprefix("torch.")
    if spec.kv_quant_mode != KVQuantMode.NONE:
        dtype = re.sub("^fp8$", "fp8_e4m3", config.cache_config.cache_dtype)
    packing = _packing(config, name, spec, tensor)
    return Attention(
        name,
        _in_kernel_pages(config, name, spec, packing, tensor),
        replicas=_replicas(config, name, spec),
        dtype=dtype,
        tokens_per_cell=spec.tokens_per_state,
        opaque=packing,
        columns=_columns(packing, spec),
    )


def _ring(config: VllmConfig, name: str, spec: AttentionSpec, tensor: torch.Tensor) -> Layer:
    """A position's row depends on the capacity, so that is part of what the two sides compare."""
    if tensor.shape[2] != spec.block_size:
        raise config_error(f"the ring `{name}` is split into kernel blocks, which is not supported")
    capacity = spec.block_size
    if _back_end(config, name) == "STEP5_CSA_TAIL_RING":
        capacity = spec.unpadded_page_size_bytes // _STEP5_ROW_BYTES
    dtype = f"{str(spec.dtype).removeprefix('torch.')} in a ring of capacity {capacity}"
    return State(name, tensor, replicas=_replicas(config, name, spec), dtype=dtype)


def _replicas(config: VllmConfig, name: str, spec: AttentionSpec) -> int:
    tp_size: int = config.parallel_config.tensor_parallel_size
    if isinstance(spec, HiddenStateCacheSpec) or _back_end(config, name) in _REPLICATED:
        return tp_size
    shards: int = spec.max_tp_shards or (spec.num_kv_heads == 1 and _kv_heads(config)) or tp_size
    return max(1, tp_size // shards)


def _back_end(config: VllmConfig, name: str) -> str | None:
    layer = config.compilation_config.static_forward_context.get(name)
    return str(layer.get_attn_backend().get_name()) if layer else None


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
        if not (backend := _back_end(config, name)):
            return type(spec).__name__
        layer = config.compilation_config.static_forward_context[name]
        # FlashInfer swizzles NVFP4's V scales on SM100 alone. Those pages keep the released name.
        if spec.kv_quant_mode.is_nvfp4 and not getattr(layer.impl, "nvfp4_trtllm", True):
            return f"{backend} with linear V scales"
        return backend
    return None


def _columns(packing: str | None, spec: AttentionSpec) -> list[int]:
    """How the pages of the sparse MLA models lie. Nothing is said of any other packing."""
    # DeepSeek-V4 has other pages under the names of these cache types.
    if not isinstance(spec, MLAAttentionSpec) or spec.model_version or spec.dtype != torch.uint8:
        return []
    match packing, spec.cache_dtype_str, spec.state_content_size_bytes:
        case (str(), "fp8_ds_mla", 656 as row) | (str(), "nvfp4_ds_mla", 352 as row):
            return [row]
        # Every row's key, of 128 values in fp8 or in fp4, and then every row's scales.
        case "DEEPSEEK_V32_INDEXER" | "HYV4_FLASH_INDEXPOOL", _, (132 | 68) as row:
            return [row - 4, 4]
    return []


def _in_kernel_pages(
    config: VllmConfig, name: str, spec: AttentionSpec, packing: str | None, tensor: torch.Tensor
) -> torch.Tensor:
    """Where layers share a block, vLLM shows a connector the block, and a kernel smaller pages.

    Each of those is packed by itself, and the block's padding is spread between them.
    """
    blocks, heads, block_rows, row = tensor.shape
    # vLLM maps no other cache in this way.
    if heads != 1 or (spec.tokens_per_state <= 1 and spec.uses_slot_mapping):
        return tensor
    layer = config.compilation_config.static_forward_context.get(name)
    pages = getattr(layer, "kv_cache", tensor)
    # Layers drop or move the axis of heads, so the rows have no fixed axis.
    rows = pages[0].numel() // row if pages.numel() else block_rows
    is_gapless = pages.stride(0) == rows * tensor.stride(2)
    if rows == block_rows or (is_gapless and packing in (None, *_DEEPSEEK_V4)):
        return tensor
    strides = (tensor.stride(0), pages.stride(0), *tensor.stride()[1:])
    return tensor.as_strided((blocks, block_rows // rows, heads, rows, row), strides)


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
