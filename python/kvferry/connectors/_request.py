"""A request, as a host shows it to a stack."""

import hashlib
import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvferry._errors import InvalidRequestError
from kvferry.connectors._instance import Instance


class Place(NamedTuple):
    """One sequence of a client's call, which may have several prompts and several samples."""

    call: str
    """The call's name. A router that sends it to prefill and decode at once gives both the same."""
    prompt: int = 0
    sample: int = 0


class Request(ABC):
    """The host's view of a request. A stack asks only for what it needs, during a call about it."""

    id: str
    """Its name, which no other live request has."""
    is_offerable: bool = True
    """False if the host could not cut its prompt as `SchedulerSide.arrived` asked."""

    @property
    @abstractmethod
    def tokens(self) -> int:
        """How many tokens it has: those of its prompt, and those generated so far."""

    @abstractmethod
    def digest(self, tokens: int) -> bytes | None:
        """32 bytes that cover all that determines the KV of its first `tokens`, if it has them."""

    @abstractmethod
    def block_hashes(self, first: int) -> Sequence[bytes]:
        """Its hashes from index `first` on, one for each whole `Instance.hash_tokens`.

        Each has up to 32 bytes, and covers all that determines the KV up to its end. A request with
        none is never stored.
        """

    def prefix_digests(self, ends: list[int]) -> Sequence[bytes]:
        """A digest of its first `end` tokens, generated ones too, for each of the rising `ends`.

        It stops at the first that it does not reach. They are compared only with those that another
        instance gives for the same `ends`, so a host may make them in one pass.
        """
        return list(filter(None, itertools.takewhile(bool, map(self.digest, ends))))

    def family(self) -> str | None:
        """A name that it shares with the other samples of one prompt, and with no other request."""
        return None

    def facets(self) -> dict[str, str] | None:
        """What it adds to its instance's fingerprint, such as the digest of its adapter."""
        return None

    @property
    def place(self) -> Place | None:
        """Where it stands in its client's call, if the host can tell."""
        return None


class TokenRequest(Request):
    """A request whose KV depends on its token ids and on `salt`, such as a tenant or an adapter."""

    def __init__(
        self, id: str, token_ids: Iterable[int], instance: Instance, *, salt: bytes = b""
    ) -> None:
        self.id = id
        self._block_bytes = instance.hash_tokens * 4
        self._seed = hashlib.sha256(salt).digest()
        self._ids = bytearray()
        self._hashes: list[bytes] = []
        self.extend(token_ids)

    def extend(self, token_ids: Iterable[int]) -> None:
        """Appends tokens that have been generated."""
        ids = tuple(token_ids)
        try:
            self._ids += struct.pack(f"<{len(ids)}I", *ids)
        except struct.error as cause:
            raise InvalidRequestError(
                f"a token id must be an integer of 32 bits: {cause}"
            ) from None

    @property
    def tokens(self) -> int:
        return len(self._ids) // 4

    def digest(self, tokens: int) -> bytes | None:
        if tokens > self.tokens:
            return None
        return hashlib.sha256(self._seed + self._ids[: tokens * 4]).digest()

    def block_hashes(self, first: int) -> list[bytes]:
        size, hashes = self._block_bytes, self._hashes
        for end in range((len(hashes) + 1) * size, len(self._ids) + 1, size):
            # A seed is the hash of any bytes, so the tag keeps a salt from posing as a prefix.
            before = b"\1" + hashes[-1] if hashes else b"\0" + self._seed
            hashes.append(hashlib.sha256(before + self._ids[end - size : end]).digest())
        return hashes[first:]
