"""What computes this instance's KV, as the facets of a fingerprint.

A facet that is missing serves another model's KV. One that differs between equal models turns
every transfer off. So none depends on a path, a role, the parallel split or the cache's layout.
"""

import dataclasses
import hashlib
import os
import weakref
from typing import Any

from vllm import envs
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.model_executor.model_loader import (
    DefaultModelLoader,
    ShardedStateLoader,
    get_model_loader_cls,
)
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope
from vllm.transformers_utils.repo_utils import hf_api

from kvferry import _facets
from kvferry._facets import BOOKKEEPING, text, unread, warn_once, without
from kvferry._native import checkpoint_digest
from kvferry.vllm.settings import Settings, config_error

# vLLM rewrites these in a drafter's config, by `max_model_len` and by how it is to draft.
_DRAFTING = {
    "dspark_draft_topk",
    "index_share_for_mtp_iteration",
    "max_position_embeddings",
    "n_predict",
    "num_lookahead_tokens",
    "xpress_topc",
}
# Where the few models that name their own files keep them.
_UNUSUAL_FILES = ["*/*.safetensors", "*.gguf"]
# In vLLM's order of preference.
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")

_remembered: dict[int, dict[str, str]] = {}


def remember(config: VllmConfig) -> None:
    """Reads the config for `of_config`. Call it before the model is built.

    Many models rewrite their config as they are built. The scheduler sees that if its only rank
    shares its process, and does not if it has several.
    """
    if id(config) not in _remembered:
        _remembered[id(config)] = _configured(config)
        weakref.finalize(config, _remembered.pop, id(config))


def of_config(config: VllmConfig, settings: Settings) -> dict[str, str]:
    """Every facet but the model's weights. Those of a drafter are named `draft.*`."""
    facets = dict(_remembered.get(id(config)) or _configured(config))
    if (draft := _drafter(config)) and "draft.weights" not in facets:
        load = config.speculative_config.draft_load_config or config.load_config
        facets["draft.weights"] = _weights(draft, load, settings)
    if settings.model_name:
        facets["model_name"] = settings.model_name
    return facets


def of_weights(config: VllmConfig, settings: Settings, path: str | None = None) -> str:
    """The digest of the files that the ranks loaded at start-up, or have reloaded from `path`."""
    return _weights(config.model_config, config.load_config, settings, path)


def of_adapter(request: LoRARequest, settings: Settings) -> str:
    """An adapter is small beside its model, so all of it is hashed, whatever `settings` say."""
    folder = get_adapter_absolute_path(request.lora_path)
    files = (os.path.join(folder, name) for name in _ADAPTER_FILES)
    if not (weights := next(filter(os.path.isfile, files), None)):
        return unread(f"{request.lora_name} at {request.lora_path}", "this host has no such files")
    try:
        applied = dataclasses.asdict(PEFTHelper.from_local_dir(folder, None))
    except (OSError, TypeError, ValueError, AttributeError) as cause:
        raise config_error(f"cannot read {folder}/adapter_config.json: {cause}") from cause
    # PEFT saves sets, in any order.
    for key in ("target_modules", "modules_to_save"):
        if isinstance(applied[key], list):
            applied[key] = sorted(applied[key])
    # The first pattern that matches a module counts.
    for key in ("rank_pattern", "alpha_pattern"):
        applied[key] = list((applied[key] or {}).items())
    options = hashlib.sha256(text([applied, request.is_3d_lora_weight]).encode())
    return f"{checkpoint_digest(weights, full=True)} config:{options.hexdigest()[:32]}"


def _configured(config: VllmConfig) -> dict[str, str]:
    model, cache = config.model_config, config.cache_config
    conv_dtype = _cache_dtype(cache.mamba_cache_dtype, model.dtype)
    ssm_dtype = _cache_dtype(cache.mamba_ssm_cache_dtype, conv_dtype)
    facets = {
        **_of_model(model, cache.cache_dtype, BOOKKEEPING),
        "cache.unquantized_layers": sorted(cache.kv_cache_dtype_skip_layers) or None,
        "cache.indexer_dtype": _unless(config.attention_config.indexer_kv_dtype, "auto"),
        **_of_media(model),
    }
    if model.is_hybrid or model.is_attention_free:
        facets |= {"cache.mamba_dtype": conv_dtype, "cache.mamba_ssm_dtype": ssm_dtype}
    # Only what is unusual shows, so that an instance with LoRA is the peer of one without.
    if lora := config.lora_config:
        facets |= {
            "lora.dtype": _unless(lora.lora_dtype, model.dtype),
            "lora.target_modules": lora.target_modules and sorted(lora.target_modules),
            "lora.embeddings": lora.enable_embedding_modules or None,
            "lora.towers": lora.enable_tower_connector_lora or None,
        }
    if draft := _drafter(config):
        dtype = config.speculative_config.kv_cache_dtype or cache.cache_dtype
        drafts = _of_model(draft, dtype, BOOKKEEPING | _DRAFTING)
        drafts["weights"] = "the model's" if draft.model == model.model else None
        facets |= {f"draft.{name}": value for name, value in drafts.items()}
    return _facets.as_text(facets)


def _drafter(config: VllmConfig) -> ModelConfig | None:
    """Methods that draft without a model, and so without a cache, name the target's config."""
    if (speculative := config.speculative_config) is None:
        return None
    draft = speculative.draft_model_config
    return None if draft is speculative.target_model_config else draft


def _of_model(model: ModelConfig, cache_dtype: str, ignored: set[str]) -> dict[str, Any]:
    return {
        **_facets.of_config(model.hf_config.to_dict(), ignored),
        "dtype": model.dtype,
        "quantization": model.quantization,
        "quantization_config": model.quantization_config,
        "disable_sliding_window": model.disable_sliding_window or None,
        "long_rope": _uses_long_factors(model),
        "cache.dtype": _cache_dtype(cache_dtype, model.dtype),
    }


def _of_media(model: ModelConfig) -> dict[str, Any]:
    """A media item's identifier covers its request's options, but not these."""
    if (media := model.multimodal_config) is None:
        return {}
    return {
        "media.processor": without(model.hf_image_processor_config, BOOKKEEPING) or None,
        "media.processor_kwargs": without(media.mm_processor_kwargs, {"device"}) or None,
        "media.video_pruning": media.get_video_pruning_spec(),
        "media.encoder_dtype": media.mm_encoder_attn_dtype,
    }


def _uses_long_factors(model: ModelConfig) -> bool | None:
    """LongRoPE rotates every position otherwise once `max_model_len` passes the trained length."""
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    # The parameters can be given once, or for each type of layer.
    for each in (rope, *rope.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            return bool(model.max_model_len > each["original_max_position_embeddings"])
    return None


def _cache_dtype(name: str, automatic: object) -> str:
    return text({"auto": automatic, "fp8": "fp8_e4m3"}.get(name, name))


def _unless(value: object, usual: object) -> object:
    return None if value == usual else value


def _weights(
    model: ModelConfig, load: LoadConfig, settings: Settings, path: str | None = None
) -> str:
    loader = get_model_loader_cls(load)
    if path is None:
        # The default loader alone ignores `model_weights`.
        source = (loader is not DefaultModelLoader and model.model_weights) or model.model
        revision, name = model.revision, settings.model_name or source
    else:
        source, revision, name = path, None, path
    if revision:
        name += f"@{getattr(revision, 'resolved', revision)}"
    # A reload from a path is possible only once the ranks have left the dummy loader.
    if load.load_format == "dummy" and path is None:
        return unread(f"{name} (dummy)", "they are made up")
    if load.load_format == "tensorizer":
        uri = load.model_loader_extra_config["tensorizer_config"].get("tensorizer_uri")
        return unread(f"{name} ({uri or 'tensorizer'})", "tensorizer reads them")
    if not (files := _files(source, revision, load)):
        return unread(name, "this host has no such files")
    digest = checkpoint_digest(*files, full=settings.hash_all_weights)
    if loader is ShardedStateLoader:
        warn_once(f"{source} was saved by rank, so KV moves only between copies of those files")
        return f"{digest} (saved by rank)"
    return digest


def _files(source: str, revision: str | None, load: LoadConfig) -> list[str]:
    """Given a folder, vLLM's loader picks its files without asking the hub."""
    if os.path.isfile(source):
        return [source]
    if not (folder := _folder(source, revision, load)):
        return []
    usual = get_model_loader_cls(load) is DefaultModelLoader
    loader = DefaultModelLoader(LoadConfig(load_format=load.load_format if usual else "auto"))
    for patterns in (None, _UNUSUAL_FILES):
        try:
            return list(loader._prepare_weights(folder, None, None, True, patterns)[1])
        except (RuntimeError, FileNotFoundError):  # It has no weights, or only some of them.
            continue
    return []


def _folder(source: str, revision: str | None, load: LoadConfig) -> str | None:
    if os.path.isdir(source):
        return source
    if envs.VLLM_USE_MODELSCOPE and "://" not in source:
        return str(maybe_download_from_modelscope(source, revision))
    try:
        snapshot = hf_api().snapshot_download(
            source,
            revision=revision,
            cache_dir=load.download_dir,
            local_files_only=True,
            ignore_patterns="*",  # The loader fetched only some of the repository.
        )
    except (FileNotFoundError, ValueError):  # It is not in the cache, or is not a hub's id.
        return None
    return str(snapshot)
