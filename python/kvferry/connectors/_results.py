"""What a stack's sides answer. Rust passes the fields in their order here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kvferry._errors import Error

Tier = Literal["memory", "disk", "peer"]
Outcome = Literal["loaded", "load_failed", "saved"]


@dataclass(frozen=True, slots=True)
class Supply:
    """What a stack can load of a request."""

    tokens: int
    """Those beyond the host's own hit."""
    needs_rebuild: bool
    """Whether the load leaves out the groups that are `rebuilt`, as one from a store does."""


@dataclass(frozen=True, slots=True)
class Source:
    """One connector's share of a load."""

    connector: str
    tokens: int
    tier: Tier | None
    """Where an offload store had them. A transfer has none."""


@dataclass(frozen=True, slots=True)
class Finished:
    """The answer to the end of a request."""

    blocks: Literal["free", "after_load", "after_save"]
    """When its blocks may be freed: now, or with the completion of its load or of its save."""
    params: dict[str, Any]
    """What to return to the client, and to pass on to `SchedulerSide.arrived` on decode."""


@dataclass(frozen=True, slots=True)
class Completion:
    """The end of a request's load or save."""

    request: str
    outcome: Outcome
    """After `load_failed`, the blocks are undefined and no longer written."""
    error: Error | None = None
    """Why a load failed. A host need not carry it to the scheduler, since reports do."""


@dataclass(frozen=True, slots=True)
class Output:
    """What a rank has to tell. It can be pickled."""

    completions: Sequence[Completion]
    """For the host, which acts on one once every rank has given it. See `Tally`."""
    report: bytes
    """For `SchedulerSide.absorb`, before the completions. An empty one need not be delivered."""


@dataclass(frozen=True, slots=True)
class PinChange:
    """A change in the blocks that the host must keep as they are, even if their request ends."""

    request: str
    pinned: bool
    """Whether each block gets one more pin, or loses one."""
    blocks: list[list[int]]
    """A list for each group."""


@dataclass(frozen=True, slots=True)
class Stored:
    """A tier has these blocks of a request that has just finished, or is writing them."""

    request: str
    tier: Tier
    group: int
    positions: range
    """Their places in that group's table."""


@dataclass(frozen=True, slots=True)
class Removed:
    """A tier does not have these blocks, which were announced."""

    tier: Tier
    group: int
    hashes: list[bytes]
    """For each, the block hash that covers its last token, padded with zeros to 32 bytes."""


StoreEvent = Stored | Removed


@dataclass(frozen=True, slots=True)
class Stat:
    """One number of one connector."""

    connector: str
    name: str
    labels: dict[str, str]
    value: int
    kind: Literal["counter", "gauge"]
