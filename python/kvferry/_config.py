"""Turns a config that was built in Python into the values that a file could hold."""

import json
import math
import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from kvferry._errors import ConfigError

# Far more than a config needs. One that contains itself would otherwise exhaust the stack.
_DEEPEST = 64

Config = Mapping[str, Any] | str | os.PathLike[str]


def source(config: Config | None) -> str | Path:
    """Called from Rust, which reads the JSON or the file."""
    if isinstance(config, str | os.PathLike):
        return Path(config)
    return json.dumps(plain(dict(config or {})))


def plain(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _plain(value, key, 0) for key, value in config.items()}


def _plain(value: object, key: str, depth: int) -> object:
    if depth > _DEEPEST:
        raise ConfigError(f"`{key}` lies deeper than {_DEEPEST} levels")
    match value:
        case float() if not math.isfinite(value):
            raise ConfigError(f"`{key}` is {value}; it must be finite")
        case None | str() | int() | float():
            return value
        case timedelta():
            if value < timedelta():
                raise ConfigError(f"`{key}` is {value.total_seconds()}s; it must not be negative")
            return f"{value // timedelta(microseconds=1)}us"
        case os.PathLike():
            return os.fsdecode(value)
        case Mapping():
            return {str(name): _plain(it, f"{key}.{name}", depth + 1) for name, it in value.items()}
        case list() | tuple():
            return [_plain(it, f"{key}[{index}]", depth + 1) for index, it in enumerate(value)]
    # numpy's and torch's scalars and arrays. One that Python has no type for gives itself back.
    if hasattr(value, "tolist") and type(native := value.tolist()) is not type(value):
        return _plain(native, key, depth)
    raise ConfigError(
        f"`{key}` is of the type {type(value).__name__}; it must be a string, a number, a bool, "
        "a timedelta, a path, a list or a mapping"
    )
