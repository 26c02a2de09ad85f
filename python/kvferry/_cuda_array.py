"""Reads the CUDA array interface, which is a dictionary, for Rust."""

import ctypes
import math
import re
from dataclasses import dataclass
from typing import Any

_NUMBERS = re.compile(r"([<>|=])([biufcV])([1-9][0-9]?)")
_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
# Of `CUpointer_attribute` and `CUmemorytype`.
_MEMORY_TYPE, _DEVICE_ORDINAL, _DEVICE_MEMORY = 2, 9, 2


@dataclass(frozen=True)
class CudaArray:
    address: int
    is_read_only: bool
    dtype: str
    item_bytes: int
    shape: list[int]
    strides: list[int]
    """In bytes."""
    stream: int | None
    """The stream that may still have work on it."""


def describe(array: Any) -> CudaArray:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ValueError("it has a mask")
    if interface.get("stream") == 0:
        raise ValueError("its stream is 0, which could mean either default stream")
    dtype, item_bytes = _element(array, interface["typestr"])
    shape, strides = list(interface["shape"]), interface.get("strides")
    if strides is None:
        strides = [item_bytes * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if len(strides) != len(shape):
        raise ValueError(f"it has {len(shape)} axes and {len(strides)} strides")
    address, is_read_only = interface["data"]
    stream = interface.get("stream")
    return CudaArray(address, bool(is_read_only), dtype, item_bytes, shape, list(strides), stream)


def _element(array: Any, typestr: str) -> tuple[str, int]:
    """Its size, and the name that numpy and torch have for it."""
    if not (parts := _NUMBERS.fullmatch(typestr)):
        raise ValueError(f"its type is {typestr!r}; it must hold numbers")
    order, kind, size = parts[1], parts[2], int(parts[3])
    if kind == "b":
        return "bool", size
    # The interface has no names for bfloat16 and fp8. They pose as raw bytes, or as a float of one.
    if kind == "V" or (kind, size) == ("f", 1) or (order == ">" and size > 1):
        return str(getattr(array, "dtype", typestr)).removeprefix("torch."), size
    return f"{_KINDS[kind]}{size * 8}", size


def device_of(first: int, last: int) -> int:
    """The GPU that has these two addresses. The interface does not say, so the driver is asked."""
    driver = ctypes.CDLL("libcuda.so.1")

    def ask(attribute: int, address: int) -> int | None:
        value = ctypes.c_uint()
        status = driver.cuPointerGetAttribute(
            ctypes.byref(value), attribute, ctypes.c_uint64(address)
        )
        return None if status else value.value

    if status := driver.cuInit(0):
        raise OSError(f"cuInit fails with error {status}")
    ordinal = ask(_DEVICE_ORDINAL, first)
    if ordinal is None or ask(_MEMORY_TYPE, first) != _DEVICE_MEMORY:
        raise ValueError(f"{first:#x} is not an address in a GPU's memory")
    if ask(_DEVICE_ORDINAL, last) != ordinal:
        raise ValueError("it reaches past the end of its memory")
    return ordinal
