"""What every host needs to turn a model into the facets of a fingerprint."""

import dataclasses
import functools
import json
import os
import secrets
from collections.abc import Iterator
from typing import Any

from kvferry._logs import logger
from kvferry._native import checkpoint_digest

# Keys of a Hugging Face config, at any depth, that say nothing of KV. Nor do those that start
# with `_`.
BOOKKEEPING = {
    "auto_map",
    "id2label",
    "initializer_range",
    "label2id",
    "name_or_path",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "transformers_version",
    "use_cache",
    # vLLM rewrites these by what the hub answers, by `max_model_len`, and by the GPU.
    "tie_word_embeddings",
    "rotary_kwargs",
    "unlimited_ocr2_attention_backend",
}
# A fingerprint has room for 1,024 facets, which a model and its drafter share.
_CONFIG_FACETS = 400
_CONFIG_DEPTH = 4


def of_config(config: dict[str, Any], ignored: set[str]) -> dict[str, Any]:
    """The facets of a Hugging Face config."""
    return _flattened("config", without(config, ignored))


def of_weights(name: str, source: str, revision: str | None, cache_dir: str | None) -> str:
    """The digest of a checkpoint's file or folder, or of what has been downloaded of a hub's id."""
    from huggingface_hub import snapshot_download

    try:
        if not os.path.exists(source):
            where = {"revision": revision, "cache_dir": cache_dir, "local_files_only": True}
            source = snapshot_download(source, **where, ignore_patterns="*")
        return checkpoint_digest(source)
    except (OSError, ValueError) as cause:
        return unread(name, f"they cannot be read ({cause})")


def as_text(facets: dict[str, Any]) -> dict[str, str]:
    return {name: text(value) for name, value in facets.items() if value is not None}


def unknown() -> str:
    """A value that no other instance has."""
    return f"unknown ({secrets.token_hex(8)})"


def is_unread(digest: str) -> bool:
    """Whether it stands for a name, and says nothing of the files."""
    return digest.startswith("unread: ")


def without(value: Any, keys: set[str]) -> Any:
    if not isinstance(value, dict):
        return value
    # The type that a model was saved in gives way to the facet `dtype`. A quantizer's does not.
    dropped = keys | {"dtype", "torch_dtype"} if "model_type" in value else keys
    return {
        key: without(item, keys)
        for key, item in value.items()
        if key not in dropped and not str(key).startswith("_") and item is not None
    }


def _flattened(name: str, config: dict[str, Any]) -> dict[str, Any]:
    """A facet for each key, as deep as there is room. Quantizers can list every layer."""

    def leaves(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if depth and isinstance(value, dict):
            for key, item in value.items():
                yield from leaves(f"{name}.{key}", item, depth - 1)
        else:
            yield name, value

    levels = (dict(leaves(name, config, depth)) for depth in range(_CONFIG_DEPTH, -1, -1))
    return next(facets for facets in levels if len(facets) <= _CONFIG_FACETS)


def text(value: Any) -> str:
    plain = _plain(value)
    return plain if isinstance(plain, str) else json.dumps(plain, sort_keys=True)


def _plain(value: Any) -> Any:
    """As JSON, in one spelling: the same in any process, and `10000` for `10000.0`."""
    match value:
        case float() if value.is_integer():
            return int(value)
        case None | str() | int() | float():
            return value
        case dict():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case set() | frozenset():
            return sorted(map(text, value))
        case _ if hasattr(value, "to_dict"):
            return _plain(without(value.to_dict(), BOOKKEEPING))
        case _ if dataclasses.is_dataclass(value):
            return {it.name: _plain(getattr(value, it.name)) for it in dataclasses.fields(value)}
    return str(value).removeprefix("torch.")


def unread(name: str, cause: str) -> str:
    warn_once(
        f"the weights of {name} are known by that name alone, since {cause}; other weights "
        "under the same name would exchange KV with them"
    )
    return f"unread: {name}"


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)
