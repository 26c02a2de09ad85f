"""What computes this process's KV, as the facets of a fingerprint, also while weights change."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_model, get_server_args, get_serving, get_spec

import kvferry
from kvferry import _facets
from kvferry.sglang.settings import config_error

Facets = dict[str, str]

HOOKS: set[str] = set()
"""SGLang only logs a hook that it cannot apply, and none of these can be spared."""

_UPDATE = "weight_update"
# SGLang writes these into a config, by the server's own flags.
_IGNORED = _facets.BOOKKEEPING | {"context_len", "encoder_only", "language_only"}
_WITHOUT_FILES = {"dummy", "remote", "remote_instance"}
_watchers: list[Callable[[Facets], None]] = []


@functools.cache
def facets() -> Facets:
    if not HOOKS or not HookRegistry._patched >= HOOKS:
        raise config_error("SGLang has not applied kvferry's plugin; its log says why")
    options, model = get_model(), model_config()
    found = _of_model(model, options.kv_cache_dtype, options.load_format)
    if path := options.quantization_param_path:
        found["cache.scales"] = kvferry.checkpoint_digest(path, full=True)
    if draft := model_config(of_drafter=True):
        spec = get_spec()
        dtype = spec.speculative_draft_kv_cache_dtype or options.kv_cache_dtype
        drafts = _of_model(draft, dtype, spec.speculative_draft_load_format or options.load_format)
        found |= {f"draft.{name}": value for name, value in drafts.items()}
    return _facets.as_text(found)


def watch(callback: Callable[[Facets], None]) -> None:
    """Has `callback` called with the new facets whenever the weights change."""
    _watchers.append(callback)


@functools.cache
def model_config(of_drafter: bool = False) -> Any:
    """As the files have it: a model may rewrite SGLang's own copy, by the parallel split."""
    if not of_drafter:
        return ModelConfig.from_server_args(get_server_args())
    spec = get_spec()
    path, revision = spec.speculative_draft_model_path, spec.speculative_draft_model_revision
    if not (spec.speculative_algorithm and path):
        return None
    return ModelConfig.from_server_args(get_server_args(), path, revision, is_draft_model=True)


def weights_change(*_: Any, **__: Any) -> None:
    _change({_UPDATE: f"{_facets.unknown()}, after an update that failed or had no version"})


def weights_named(_result: None, _scheduler: Any, new_version: str | None) -> None:
    """A version of weights that are still those in the files adds nothing."""
    if new_version is not None and _watchers and _UPDATE in facets():
        _change({_UPDATE: f"version {new_version}"})


def weights_reload(reload: Callable[..., Any], updater: Any, order: Any) -> Any:
    """A drafter is reloaded from the same files. Only the message says how far a failure came."""
    before, outcome = dict(facets()) if _watchers else {}, reload(updater, order)
    if before and (outcome.success or outcome.message.startswith("Weights were updated")):
        digest = _weights(order.model_path, None, order.load_format or get_model().load_format)
        loaded = dict.fromkeys({"weights", "draft.weights"} & before.keys(), digest)
        _change(loaded | {_UPDATE: None})
    elif outcome.message.startswith("Failed to get weights") and "draft.weights" not in before:
        _change({_UPDATE: before.get(_UPDATE)})
    return outcome


def _change(changes: Mapping[str, str | None]) -> None:
    for callback in _watchers:
        changed = _facets.as_text({**facets(), **changes})
        facets().clear()
        facets().update(changed)
        callback(changed)


def _of_model(model: Any, cache_dtype: str, load_format: str) -> dict[str, Any]:
    ignored = _IGNORED | ({"max_position_embeddings"} if model.is_draft_model else set())
    return {
        **_facets.of_config(model.hf_config.to_dict(), ignored),
        "dtype": model.dtype,
        "quantization": model.quantization,
        "cache.dtype": {"auto": model.dtype, "bf16": "bfloat16"}.get(cache_dtype, cache_dtype),
        "weights": _weights(model.model_path, model.revision, load_format),
    }


def _weights(source: str, revision: str | None, load_format: str) -> str:
    name = f"{get_serving().served_model_name} from {source}"
    if load_format in _WITHOUT_FILES:
        return _facets.unread(f"{name} ({load_format})", "SGLang does not load them from files")
    return _facets.of_weights(name, source, revision, get_model().download_dir)
