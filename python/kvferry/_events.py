"""What an engine tells its host."""

import builtins
from dataclasses import dataclass

from kvferry._errors import Error
from kvferry._native import Claim, Ticket


@dataclass(frozen=True, kw_only=True)
class Released:
    """An offer has ended. On the engine that made it, its blocks may now be reused."""

    request: str
    hold: str
    cause: str
    """Such as `read`, `given_up`, `sibling`, `expired` or `withdrawn`."""


@dataclass(frozen=True, kw_only=True)
class Demanded:
    """A consumer has begun to pull an offer in lockstep. Each rank gets this once."""

    request: str
    ticket: Ticket


@dataclass(frozen=True, kw_only=True)
class Found:
    """A claim by key has found its offer, and goes on as any claim."""

    request: str
    claim: Claim


@dataclass(frozen=True, kw_only=True)
class Claimed:
    """Every producer rank keeps the hold for this claim."""

    request: str
    claim: str


@dataclass(frozen=True, kw_only=True)
class ClaimFailed:
    """The claim was refused, or its hold was lost. Once a pull is issued, its own event decides."""

    request: str
    claim: str
    error: Error


@dataclass(frozen=True, kw_only=True)
class Pulled:
    """A pull's blocks hold exactly the bytes that were offered."""

    request: str
    pull: int
    bytes: int
    transport: str
    path: str | None
    """The way that the bytes took, where a transport has several: UCX's lanes, or staging."""
    elapsed: float
    """In seconds."""
    attachment: builtins.bytes | None = None
    """The bytes that the producer attached to its offer."""


@dataclass(frozen=True, kw_only=True)
class Failed:
    """A pull failed. Its blocks are undefined, and nothing writes them any more."""

    request: str
    pull: int
    error: Error


@dataclass(frozen=True, kw_only=True)
class EngineFailed:
    """The engine cannot go on. The blocks of a pull that gets no event must not be reused."""

    error: Error


Event = Released | Demanded | Found | Claimed | ClaimFailed | Pulled | Failed | EngineFailed
