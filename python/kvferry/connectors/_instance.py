"""What both sides know of the cache without seeing it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvferry._layout import Group


@dataclass(init=False)
class Instance:
    """A scheduler and its ranks. Every side of a stack is started with an equal one."""

    groups: Sequence[Group]
    """The cache's groups, in the order of the block tables. Their layers are left out."""
    ranks: int
    """How many ranks, over tensor, context and pipeline parallelism."""
    hash_tokens: int
    """Tokens under one block hash. By default those of the smallest block."""
    hashing: str
    """Names how block hashes are computed. Stores share blocks only where this is equal."""
    withhold_tokens: int
    """Tokens at a prompt's end whose KV is never handed over or loaded.

    A host reruns the last token, which it cannot do on a state that has absorbed it. So this is 1
    by default if a group is recurrent, and otherwise 0.
    """
    elastic: bool
    """Whether freed blocks may be unmapped. They are then read only while their request is held."""
    zeroes_before_step: bool
    """Whether a step may write reused blocks before `WorkerSide.begin_step`."""

    def __init__(
        self,
        groups: Sequence[Group],
        *,
        ranks: int = 1,
        hash_tokens: int | None = None,
        hashing: str = "",
        withhold_tokens: int | None = None,
        elastic: bool = False,
        zeroes_before_step: bool = False,
    ) -> None:
        if hash_tokens is None:
            hash_tokens = min((group.tokens_per_block for group in groups), default=1)
        if withhold_tokens is None:
            withhold_tokens = int(any(group.recurrent for group in groups))
        self.groups = [replace(group, layers=()) for group in groups]
        self.ranks = ranks
        self.hash_tokens = hash_tokens
        self.hashing = hashing
        self.withhold_tokens = withhold_tokens
        self.elastic = elastic
        self.zeroes_before_step = zeroes_before_step
