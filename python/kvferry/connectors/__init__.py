"""The stack of connectors, for any serving engine (the host) to load and save KV through.

Every process builds the same `Stack`. The scheduler starts its `SchedulerSide`, each rank starts a
`WorkerSide`, and the host carries bytes between them with each step.
"""

from kvferry._native import KeyedStore, SchedulerSide, Stack, WorkerSide
from kvferry.connectors._instance import Instance
from kvferry.connectors._request import Place, Request, TokenRequest
from kvferry.connectors._results import (
    Completion,
    Finished,
    Outcome,
    Output,
    PinChange,
    Removed,
    Source,
    Stat,
    Stored,
    StoreEvent,
    Supply,
    Tier,
)
from kvferry.connectors._tally import Tally

__all__ = [
    "Completion",
    "Finished",
    "Instance",
    "KeyedStore",
    "Outcome",
    "Output",
    "PinChange",
    "Place",
    "Removed",
    "Request",
    "SchedulerSide",
    "Source",
    "Stack",
    "Stat",
    "StoreEvent",
    "Stored",
    "Supply",
    "Tally",
    "Tier",
    "TokenRequest",
    "WorkerSide",
]
