"""Describes a cache's arrays. The arithmetic on them is in Rust."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar


@dataclass(frozen=True, eq=False)
class Layer:
    """The base of `Attention` and `State`."""

    kind: ClassVar[str]

    name: str
    """The same on every rank that holds some of this layer."""
    array: Any = field(repr=False)
    """A torch tensor, or anything with the buffer protocol, DLPack or the CUDA array interface.

    It is not copied, and must not be resized.
    """
    _: KW_ONLY
    replicas: int = 1
    """How many consecutive ranks hold the same heads or channels: `tp_size` for MLA."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Layer):
    """A layer's KV, as a view `[blocks, heads, tokens, content]` in any stride order.

    If the token axis is shorter than the group's block, consecutive entries make up one block.
    They may also have an axis of their own: `[blocks, entries, heads, tokens, content]`.
    """

    kind = "attention"

    dtype: str | None = None
    """What the two sides compare, where the array's own type does not say it (fp8 as uint8)."""
    tokens_per_cell: int = 1
    """How many tokens one entry of the token axis stands for, in a compressed cache."""
    opaque: str | None = None
    """Names the packing of a page that its shape does not state. It moves whole, between equals."""
    columns: Sequence[int] = ()
    """How an opaque page lies: for each of these widths in turn, so many bytes of every token.

    With them, its tokens can also come from ranks that have another `Slice`.
    """


@dataclass(frozen=True, eq=False, kw_only=True)
class State(Layer):
    """A recurrent state, as a view `[blocks, channels, ...]`. Ranks divide the channels.

    Give each separately sharded projection of a conv state as a `State` of its own.
    """

    kind = "state"

    dtype: str | None = None
    """What the two sides compare, where the array's own type does not say it all."""


@dataclass(frozen=True)
class Slice:
    """A rank's tokens under context parallelism, which it keeps in order and without gaps.

    Position `p` belongs to rank `p // interleave % ranks`.
    """

    rank: int
    ranks: int
    interleave: int = 1


@dataclass(frozen=True, eq=False)
class Group:
    """Layers that share a block table."""

    layers: Sequence[Layer]
    tokens_per_block: int
    """The request's tokens under one entry of the table, over all the ranks that share them."""
    _: KW_ONLY
    window: int | None = None
    """How many trailing tokens the next step reads, if not all."""
    recurrent: bool = False
    """Whether the group keeps one state, in the block of the last token that it has absorbed."""
    chunked: bool = False
    """Whether the window reaches back only to a multiple of `window + 1`, its chunk's start."""
    rebuilt: bool = False
    """Whether the host does without this window or state after a prefix hit. No store keeps it."""
    null_block: int | None = None
    """The id that stands for "no block" in a table."""
    slice: Slice | None = None
    """Which tokens this rank holds, if not all. Its arrays have room for only those."""


@dataclass(frozen=True)
class Wanted:
    """What a pull wants of one group, and where it goes."""

    tokens: range
    blocks: Sequence[int]
    """The request's block table, from token 0 on."""
