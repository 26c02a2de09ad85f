"""Moves a language model's KV cache from prefill workers to decode workers."""

from kvferry import _native
from kvferry._engine import Engine
from kvferry._errors import (
    CancelledError,
    ConfigError,
    DeviceError,
    DigestMismatchError,
    EngineStoppedError,
    Error,
    ExpiredError,
    ForeignTicketError,
    IncompatibleError,
    InvalidRequestError,
    MalformedTicketError,
    OverloadedError,
    PeerLostError,
    Remedy,
    SpentTicketError,
    StaleTicketError,
    TicketError,
    TransportError,
    UntrustedError,
    WithdrawnError,
)
from kvferry._events import Claimed, ClaimFailed, EngineFailed, Event, Failed, Pulled, Released
from kvferry._layout import Attention, Group, Layer, State, Wanted
from kvferry._native import Cache, Claim, CudaEvent, Ticket, checkpoint_digest, digest

__version__ = _native.VERSION

__all__ = [
    "Attention",
    "Cache",
    "CancelledError",
    "Claim",
    "ClaimFailed",
    "Claimed",
    "ConfigError",
    "CudaEvent",
    "DeviceError",
    "DigestMismatchError",
    "Engine",
    "EngineFailed",
    "EngineStoppedError",
    "Error",
    "Event",
    "ExpiredError",
    "Failed",
    "ForeignTicketError",
    "Group",
    "IncompatibleError",
    "InvalidRequestError",
    "Layer",
    "MalformedTicketError",
    "OverloadedError",
    "PeerLostError",
    "Pulled",
    "Released",
    "Remedy",
    "SpentTicketError",
    "StaleTicketError",
    "State",
    "Ticket",
    "TicketError",
    "TransportError",
    "UntrustedError",
    "Wanted",
    "WithdrawnError",
    "checkpoint_digest",
    "digest",
]
